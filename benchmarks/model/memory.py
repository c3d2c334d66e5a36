"""A worker's peak memory, from its start through a full load of long prompts. Linux only."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.lib.harness import Targets, fresh_tokens, serving, timed
from prefixgate import Client
from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.settings.fields import DEFAULT_MODEL
from prefixgate_cli.common.output import print_table
from prefixgate_cli.local.system import LocalSystem

_PROMPT_TOKENS = 8000
_TAIL_TOKENS = 48
_ANSWER_TOKENS = 16
NUM_REQUESTS = 64  # a full batch
_POOL_BLOCKS = 1200  # The load fills it, so that none of it is an untouched allowance.
_GB = 1e9


def judge_memory(system: LocalSystem, folder: Path) -> float:
    """Prints the worker's sizes so far, and returns its peak as a part of what it may take."""
    worker = system.group.children["worker-1"]
    status = Path(f"/proc/{worker.process.pid}/status").read_text()
    peak = int(status.partition("VmHWM:")[2].split()[0]) * 1024
    loaded = next(json.loads(line) for line in worker.output if "pool_gib" in line)
    pool: float = loaded["pool_gib"] * 2**30
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    sizes = {"weights, as on disk": weights, "pool": pool, "peak resident": peak}
    print_table(("", "GB"), [(name, f"{size / _GB:.2f}") for name, size in sizes.items()])
    return peak / (weights + pool + _GB)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    model = parser.parse_args().model
    checkpoint = Checkpoint.find(model, weights=True)
    with (
        serving({"a": {}}, model=model, kv_blocks=_POOL_BLOCKS, device="cpu") as system,
        Client(system.address, "a") as client,
        ThreadPoolExecutor(NUM_REQUESTS) as threads,
    ):
        length = min(_PROMPT_TOKENS, client.models()[0].context_tokens - _ANSWER_TOKENS)
        prefixes = [
            fresh_tokens(length - _TAIL_TOKENS) for _ in range(2 * _PROMPT_TOKENS // length)
        ]
        prompts = [
            prefixes[n % len(prefixes)] + fresh_tokens(_TAIL_TOKENS) for n in range(NUM_REQUESTS)
        ]
        list(threads.map(lambda prompt: timed(client, prompt, _ANSWER_TOKENS), prompts))
        ratio = judge_memory(system, checkpoint.folder)
    targets = Targets()
    targets.at_most("peak / (weights + pool + 1 GB)", ratio, 1)
    targets.conclude()


if __name__ == "__main__":
    main()
