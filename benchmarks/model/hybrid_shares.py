"""Times the part of a hybrid's steps that its convolutions and scans take, in this process."""

import statistics
import time
from collections.abc import Callable, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.lib.harness import NEW_TOKENS, SHARED_TOKENS, fresh_tokens
from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.model.transformers import mixers
from prefixgate_worker.runner import Chunk, StateTable, Stop

NUM_DECODES = 8
_BLOCK_SIZE = 16
_POOL_BLOCKS = 2400
_DECODE_STEPS = 15


class Share(NamedTuple):
    seconds: float  # of the whole steps
    fraction: float


class Shares(NamedTuple):
    prefill: Share
    decodes: Share  # the medians of the steps
    is_exact: bool


class _Stopwatch:
    """Times the whole of each replaced function of transformers, and not only its kernel."""

    def __init__(self) -> None:
        self.seconds = 0.0

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **named: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **named)
            self.seconds += time.perf_counter() - started
            return result

        return timed

    def share_of(self, step: Callable[..., object], steps: Sequence[list[Chunk]]) -> Share:
        self.seconds, started = 0, time.perf_counter()
        for chunks in steps:
            step(chunks)
        seconds = time.perf_counter() - started
        return Share(seconds, self.seconds / seconds)


def measure_shares(folder: Path) -> Shares:
    """Call it before anything else in the process has loaded a model of the family."""
    stopwatch = _Stopwatch()
    timed = {name: stopwatch.around(ours) for name, ours in mixers._REPLACEMENTS.items()}
    with mock.patch.dict(mixers._REPLACEMENTS, timed):
        checkpoint = Checkpoint(folder)
        runner = load_runner(
            checkpoint, block_size=_BLOCK_SIZE, num_blocks=_POOL_BLOCKS, device="cpu"
        )
    free, length = count(), SHARED_TOKENS + NEW_TOKENS
    prefix = [*islice(free, length // _BLOCK_SIZE)]
    first, *states = (
        [*islice(free, runner.state_shape.state_pages)] for _ in range(1 + NUM_DECODES)
    )
    tables = [[*prefix, *islice(free, 2)] for _ in states]

    def chunk(start: int, end: int, blocks: list[int], source: list[int], own: list[int]) -> Chunk:
        state = StateTable(source if start else (), [Stop(end, own)])
        sampling = Sampling() if end >= length else None
        return Chunk(fresh_tokens(end - start), start, blocks, sampling, state=state)

    def decodes(position: int) -> list[Chunk]:
        return [
            chunk(position, position + 1, blocks, first if position == length else own, own)
            for blocks, own in zip(tables, states, strict=True)
        ]

    starts = range(0, length, runner.step_tokens)
    prefill = [[chunk(at, min(at + starts.step, length), prefix, first, first)] for at in starts]
    prefill_share = stopwatch.share_of(runner.step, prefill)
    runner.step(decodes(length))  # The first use of a page is slow.
    steps = [decodes(length + 1 + n) for n in range(_DECODE_STEPS)]
    shares = [stopwatch.share_of(runner.step, [step]) for step in steps]
    medians = Share(*map(statistics.median, zip(*shares, strict=True)))
    return Shares(prefill_share, medians, runner.is_exact)
