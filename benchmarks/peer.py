"""prefixgate beside llama.cpp's llama-server: the same model, tokens and cores, taking turns.

Start the server with the F16 GGUF of the same model and at least 8 slots of 2,304 tokens. Give
--llama-url once for each of its settings worth trying; every row takes the best of them.
"""

import argparse
import contextlib
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
from matplotlib.figure import Figure

from benchmarks import chats
from benchmarks.harness import (
    NEW_TOKENS,
    SHARED_TOKENS,
    Ask,
    Targets,
    Timing,
    fresh_tokens,
    hardware,
    milliseconds,
    serving,
    timed,
)
from prefixgate import Client
from prefixgate_cli.output import print_table

_CONCURRENT = 8
_SETTLE_SECONDS = 0.1  # Each side's threads stop spinning before the other side starts.
_OURS = "prefixgate"
_TARGETS = {
    "cold first token": 1.8,
    "warm first token": 1.4,
    "8 warm requests of 32 tokens": 1.8,
    "one warm stream of 64 tokens": 0.9,
}


class Row(NamedTuple):
    ours: float
    theirs: float


def prefixgate(client_by_slot: list[Client]) -> Ask:
    return lambda token_ids, max_tokens, slot: timed(client_by_slot[slot], token_ids, max_tokens)


def llama_server(http: httpx.Client) -> Ask:
    def ask(token_ids: list[int], max_tokens: int, slot: int) -> Timing:
        body = {"prompt": token_ids, "n_predict": max_tokens, "id_slot": slot, "stream": True}
        body |= {"temperature": 0, "ignore_eos": True, "cache_prompt": True, "return_tokens": True}
        body |= {"top_k": 1, "samplers": ["top_k"]}  # its cheapest way to be greedy
        started, first_token, events = time.perf_counter(), 0.0, []
        with http.stream("POST", "/completion", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: "):
                    first_token = first_token or time.perf_counter() - started
                    events.append(json.loads(line.removeprefix("data: ")))
        whole, timings = time.perf_counter() - started, events[-1]["timings"]
        assert timings["predicted_n"] == max_tokens
        answer = [token for event in events for token in event["tokens"]]
        return Timing(first_token, whole, len(token_ids) - timings["prompt_n"], answer)

    return ask


def synthetic(sides: dict[str, Ask], rounds: int) -> dict[str, dict[str, list[float]]]:
    """Returns seconds, by row and side."""
    cold, warm, concurrent, stream = _TARGETS
    samples: dict[str, dict[str, list[float]]] = {row: defaultdict(list) for row in _TARGETS}
    prefix = fresh_tokens(SHARED_TOKENS)

    def turns() -> Iterator[tuple[str, Ask]]:
        for side in sides.items():
            time.sleep(_SETTLE_SECONDS)
            yield side

    def hit(ask: Ask, new: list[int], max_tokens: int, slot: int = 0) -> Timing:
        timing = ask(prefix + new, max_tokens, slot)
        assert timing.cached_tokens >= SHARED_TOKENS, "a warm request missed"
        return timing

    for _ in range(rounds):
        prompt = fresh_tokens(SHARED_TOKENS + NEW_TOKENS)
        for name, ask in turns():
            timing = ask(prompt, 1, 0)
            assert timing.cached_tokens <= 1, "a cold request hit"
            samples[cold][name].append(timing.first_token)
    for _, ask in turns():
        for slot in range(_CONCURRENT):  # Each of llama-server's slots needs its own copy.
            ask(prefix + fresh_tokens(1), 1, slot)
    with ThreadPoolExecutor(_CONCURRENT) as threads:
        for _ in range(rounds):
            for new in [fresh_tokens(NEW_TOKENS) for _ in range(4)]:
                for name, ask in turns():
                    samples[warm][name].append(hit(ask, new, 1).first_token)
            new = fresh_tokens(NEW_TOKENS)
            for name, ask in turns():
                samples[stream][name].append(hit(ask, new, 64).whole)
            tails = [fresh_tokens(NEW_TOKENS) for _ in range(_CONCURRENT)]
            for name, ask in turns():
                started = time.perf_counter()
                calls = [
                    threads.submit(hit, ask, tail, 32, slot) for slot, tail in enumerate(tails)
                ]
                for call in calls:
                    call.result()
                samples[concurrent][name].append(time.perf_counter() - started)
    return samples


def best(by_side: dict[str, list[float]]) -> Row:
    medians = {name: statistics.median(each) for name, each in by_side.items()}
    return Row(medians.pop(_OURS), min(medians.values()))


def write(rows: dict[str, Row], folder: Path) -> None:
    header = ("median", _OURS, "llama-server", "speed-up")
    cells = [(n, *map(milliseconds, r), f"{r.theirs / r.ours:.2f}x") for n, r in rows.items()]
    print_table(header, cells)
    folder.mkdir(parents=True, exist_ok=True)
    lines = [f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *cells)]
    (folder / "peer.md").write_text("".join(lines))

    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh([*rows], [r.theirs / r.ours for r in rows.values()]), fmt="%.2fx")
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.set(xlabel="prefixgate's speed over llama-server's", title=hardware())
    axes.margins(x=0.1)
    figure.savefig(folder / "peer.png", dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-url", action="append", required=True)
    parser.add_argument("--mt-bench", type=Path, help="question.jsonl; adds the chat workload")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    arguments = parser.parse_args()

    with contextlib.ExitStack() as stack:
        tenants = [f"t{n}" for n in range(chats.NUM_TENANTS)]
        system = stack.enter_context(serving({name: {} for name in tenants}, device="cpu"))
        clients = [stack.enter_context(Client(system.address, name)) for name in tenants]
        theirs = {
            url: llama_server(
                stack.enter_context(httpx.Client(base_url=url, timeout=600, trust_env=False))
            )
            for url in arguments.llama_url
        }
        samples = synthetic(
            {_OURS: prefixgate([clients[0]] * _CONCURRENT), **theirs}, arguments.rounds
        )
        if arguments.mt_bench:
            samples |= chats.measure({_OURS: prefixgate(clients), **theirs}, arguments.mt_bench)

    rows = {name: best(by_side) for name, by_side in samples.items()}
    write(rows, arguments.out)
    targets = Targets()
    for name, bound in _TARGETS.items():
        targets.at_least(name, rows[name].theirs / rows[name].ours, bound)
    targets.conclude()


if __name__ == "__main__":
    main()
