"""Two hybrids on random weights: the first token, one stream, the scans' share, and peak memory.

Each is served by a gateway and timed at its client, in turns with transformers' `generate`.
The scans' share is timed in this process. Linux only.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.lib.harness import (
    NEW_TOKENS,
    SHARED_TOKENS,
    Targets,
    fresh_tokens,
    milliseconds,
    serving,
    timed,
)
from benchmarks.model.decoders import SETTLE_SECONDS, STREAM_TOKENS, Generate, paired_ratio
from benchmarks.model.hybrid_shapes import SHAPES, make_shaped
from benchmarks.model.hybrid_shares import NUM_DECODES, measure_shares
from benchmarks.model.memory import NUM_REQUESTS, judge_memory
from prefixgate import Client
from prefixgate_cli.common.output import print_table

_POOL_GB = 3.2  # Enough for the states of a full batch, so that its requests run at once.
_BLOCK_BYTES = {"qwen3.5-0.8b": 384 << 10, "granite-4-h-350m": 128 << 10}
_ANSWER_TOKENS = 16


def time_in_turns(client: Client, folder: Path, rounds: int) -> dict[str, list[float]]:
    prefix = fresh_tokens(SHARED_TOKENS)
    reference, samples = Generate(folder, prefix), defaultdict(list)
    client.warm(token_ids=prefix)
    for _ in range(rounds):
        prompt = prefix + fresh_tokens(NEW_TOKENS)
        time.sleep(SETTLE_SECONDS)
        warm = timed(client, prompt, STREAM_TOKENS)
        assert warm.cached_tokens == SHARED_TOKENS and len(warm.token_ids) == STREAM_TOKENS
        samples["warm"].append(warm.first_token)
        samples["token"].append((warm.whole - warm.first_token) / (STREAM_TOKENS - 1))
        time.sleep(SETTLE_SECONDS)
        seconds, answer = reference.token_seconds(prompt)
        assert answer[0] == warm.token_ids[0]  # Later, random weights have near ties.
        samples["generate token"].append(seconds)
        time.sleep(SETTLE_SECONDS)
        samples["cold"].append(timed(client, prompt, bypass_cache=True).first_token)
    return samples


def run_a_full_batch(client: Client) -> None:
    prefix = fresh_tokens(SHARED_TOKENS)
    client.warm(token_ids=prefix)
    prompts = [prefix + fresh_tokens(NEW_TOKENS) for _ in range(NUM_REQUESTS)]
    with ThreadPoolExecutor(NUM_REQUESTS) as threads:
        list(threads.map(lambda prompt: timed(client, prompt, _ANSWER_TOKENS), prompts))


def judge(name: str, folder: Path, rounds: int, targets: Targets) -> None:
    num_blocks = int(_POOL_GB * 1e9 / _BLOCK_BYTES[name])
    with (
        serving({"a": {}}, model=str(folder), device="cpu", kv_blocks=num_blocks) as system,
        Client(system.address, "a") as client,
    ):
        samples = time_in_turns(client, folder, rounds)
        for _ in range(2):  # Their snapshots fill the pool, which leaves none of it untouched.
            run_a_full_batch(client)
        targets.at_most(f"{name}: peak / (weights + pool + 1 GB)", judge_memory(system, folder), 1)
    prefill, decodes, is_exact = measure_shares(folder)
    assert is_exact
    medians = {what: statistics.median(each) for what, each in sorted(samples.items())}
    medians |= {"prefill": prefill.seconds, f"step of {NUM_DECODES} decodes": decodes.seconds}
    print_table((name, "median"), [(what, milliseconds(each)) for what, each in medians.items()])
    for above, below, bound in [("cold", "warm", 20), ("generate token", "token", 1.5)]:
        label, ratio = paired_ratio(samples, above, below)
        targets.at_least(f"{name}: {label}", ratio, bound)
    targets.at_most(f"{name}: scans and convolutions, % of prefill", 100 * prefill.fraction, 12)
    targets.at_most(f"{name}: the same, % of {NUM_DECODES} decodes", 100 * decodes.fraction, 25)


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="By default, both.")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--keep", type=Path, help="A folder that keeps the checkpoints for reuse.")
    options, targets = parser.parse_args(), Targets()
    with tempfile.TemporaryDirectory() as temporary:
        for name in options.shape or SHAPES:
            judge(name, make_shaped(options.keep or Path(temporary), name), options.rounds, targets)
    targets.conclude()


if __name__ == "__main__":
    main()
