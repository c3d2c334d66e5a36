"""prefixgate beside other servers: the same model, tokens and cores, taking turns.

Start each peer with 16-bit weights of --model: llama-server with at least 8 slots of 2,304 tokens
and --slot-save-path, OpenVINO GenAI through openvino_server.py, and vLLM with
--enable-prompt-tokens-details. Give a peer's option once for each of its settings worth trying;
every row takes the best of all peers.
"""

import argparse
import contextlib
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx

from benchmarks.lib.harness import (
    NEW_TOKENS,
    SHARED_TOKENS,
    Ask,
    Targets,
    Timing,
    fresh_tokens,
    serving,
)
from benchmarks.lib.turns import turns
from benchmarks.peers import chats
from benchmarks.peers.clients import LlamaServer, OpenVino, Peer, Prefixgate, Side, Vllm
from benchmarks.peers.report import Row, speed_up, write
from prefixgate import Client
from prefixgate.internal.config.models import DEFAULT_BLOCK_SIZE
from prefixgate.internal.settings.fields import DEFAULT_MODEL

_CONCURRENT = 8
_TIMEOUT_SECONDS = 1800  # A large model's cold prompt takes minutes.
# Twice a prompt, or every tenant's longest chat at once. Unbounded pools would not fit together.
_POOL_TOKENS, _POOL_TOKENS_WITH_CHATS = 4608, 8192
_PEERS: dict[str, type[Peer]] = {"llama": LlamaServer, "openvino": OpenVino, "vllm": Vllm}

_COLD = "cold first token"
_WARM = "warm first token"
_ONE_STREAM = "one warm stream of 64 tokens"
_STREAMS = "8 warm requests of 32 tokens"
_DEFAULT_MODEL_TARGETS = {_COLD: 1.2, _WARM: 1.35, _ONE_STREAM: 1.45, _STREAMS: 2.0}
_TARGET_KV_DTYPE = "float16"  # as the peers' KV


def cold_row(sides: dict[str, Side], prompts: list[list[int]]) -> Row:
    for side in sides.values():  # A server's first request pays for what it sets up lazily.
        side.ask(fresh_tokens(NEW_TOKENS), 2, 0)
    row: Row = defaultdict(list)
    for number, prompt in enumerate(prompts):
        for name in turns(sides, number):
            timing = sides[name].ask(prompt, 1, 0)
            assert timing.cached_tokens <= 1, f"a cold request hit in {name}"
            row[name].append(timing.first_token)
    return row


def warm_rows(sides: dict[str, Side], prefix: list[int], cold: Row, rounds: int) -> dict[str, Row]:
    """Every side must have just computed `prefix`, for caller 0."""
    rows: dict[str, Row] = {row: defaultdict(list) for row in (_WARM, _ONE_STREAM, _STREAMS)}

    def hit(name: str, new: list[int], max_tokens: int, caller: int = 0) -> Timing:
        timing = sides[name].ask(prefix + new, max_tokens, caller)
        if sides[name].reports_cached_tokens:
            assert timing.cached_tokens >= len(prefix), f"a warm request missed in {name}"
        else:
            assert timing.first_token < median(cold[name]) / 2, f"{name} was too slow for a hit"
        return timing

    def hit_at_once(name: str, tails: list[list[int]], max_tokens: int) -> float:
        started = time.perf_counter()
        calls = [threads.submit(hit, name, tail, max_tokens, n) for n, tail in enumerate(tails)]
        for call in calls:
            call.result()
        return time.perf_counter() - started

    with ThreadPoolExecutor(_CONCURRENT) as threads:
        for name in turns(sides, 0):  # Untimed: it opens each caller's connection.
            sides[name].share(prefix, _CONCURRENT)
            hit_at_once(name, [fresh_tokens(2) for _ in range(_CONCURRENT)], 2)
        for number in range(rounds):
            first_tokens: Row = defaultdict(list)
            for repeat in range(4):
                new = fresh_tokens(NEW_TOKENS)
                for name in turns(sides, number + repeat):
                    first_tokens[name].append(hit(name, new, 1).first_token)
            for name, seconds in first_tokens.items():
                rows[_WARM][name].append(median(seconds))
            new = fresh_tokens(NEW_TOKENS)
            for name in turns(sides, number):
                rows[_ONE_STREAM][name].append(hit(name, new, 64).whole)
            tails = [fresh_tokens(NEW_TOKENS) for _ in range(_CONCURRENT)]
            for name in turns(sides, number):
                rows[_STREAMS][name].append(hit_at_once(name, tails, 32))
    return rows


def synthetic(sides: dict[str, Side], cold_rounds: int, rounds: int) -> dict[str, Row]:
    prompts = [fresh_tokens(SHARED_TOKENS + NEW_TOKENS) for _ in range(cold_rounds)]
    cold = cold_row(sides, prompts)
    return {_COLD: cold} | warm_rows(sides, prompts[-1][:SHARED_TOKENS], cold, rounds)


def column(kv_dtype: str) -> str:
    return f"prefixgate, {kv_dtype} KV"


def start_ours(
    stack: contextlib.ExitStack, model: str, kv_dtype: str, pool_tokens: int
) -> list[Client]:
    """Returns a client for each tenant."""
    tenants = [f"t{n}" for n in range(chats.NUM_TENANTS)]
    system = stack.enter_context(
        serving(
            {name: {} for name in tenants},
            model=model,
            device="cpu",
            kv_dtype=kv_dtype,
            kv_blocks=pool_tokens // DEFAULT_BLOCK_SIZE,
            speculative_tokens=0,  # The peers do not speculate.
        )
    )
    return [stack.enter_context(Client(system.address, name)) for name in tenants]


def connect_peers(stack: contextlib.ExitStack, arguments: argparse.Namespace) -> dict[str, Side]:
    peers: dict[str, Side] = {}
    for option, kind in _PEERS.items():
        urls = getattr(arguments, f"{option}_url")
        for number, url in enumerate(urls, 1):
            http = httpx.Client(base_url=url, timeout=_TIMEOUT_SECONDS, trust_env=False)
            name = f"{kind.name} {number}" if len(urls) > 1 else kind.name
            peers[name] = kind(stack.enter_context(http))
    return peers


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for option, kind in _PEERS.items():
        parser.add_argument(f"--{option}-url", action="append", default=[], help=f"of {kind.name}")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--kv-dtype", action="append", help="ours; by default float16 and auto")
    parser.add_argument("--mt-bench", type=Path, help="question.jsonl; adds the chat workload")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cold-rounds", type=int, help="by default, --rounds")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()
    arguments.kv_dtype = list(dict.fromkeys(arguments.kv_dtype or [_TARGET_KV_DTYPE, "auto"]))
    if arguments.cold_rounds is None:
        arguments.cold_rounds = arguments.rounds
    if min(arguments.rounds, arguments.cold_rounds) < 1:
        parser.error("--rounds and --cold-rounds must be at least 1")
    if not any(getattr(arguments, f"{option}_url") for option in _PEERS):
        parser.error("give the URL of at least one peer")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    model = arguments.model
    pool_tokens = _POOL_TOKENS_WITH_CHATS if arguments.mt_bench else _POOL_TOKENS
    with contextlib.ExitStack() as stack:
        peers = connect_peers(stack, arguments)
        ours = {
            column(kv_dtype): start_ours(stack, model, kv_dtype, pool_tokens)
            for kv_dtype in arguments.kv_dtype
        }
        one_tenant = {name: Prefixgate(each[:1] * _CONCURRENT) for name, each in ours.items()}
        rows = synthetic({**one_tenant, **peers}, arguments.cold_rounds, arguments.rounds)
        if arguments.mt_bench:
            sides = {**{name: Prefixgate(each) for name, each in ours.items()}, **peers}
            asks: dict[str, Ask] = {name: side.ask for name, side in sides.items()}
            rows |= chats.measure(asks, arguments.mt_bench, model)

    write(rows, list(ours), list(peers), model, arguments.out)
    if _TARGET_KV_DTYPE in arguments.kv_dtype:
        targets = Targets()
        for name, bound in _DEFAULT_MODEL_TARGETS.items():
            measured = speed_up(rows[name], column(_TARGET_KV_DTYPE), list(peers)).of_medians
            targets.at_least(name, measured, bound if model == DEFAULT_MODEL else 1.0)
        targets.conclude()


if __name__ == "__main__":
    main()
