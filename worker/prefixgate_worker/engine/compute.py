"""What the model's thread does in one step."""

from collections.abc import Sequence

from prefixgate_worker.runner import Chunk, DeviceLost, Runner, Sampled

Outcome = Sampled | Exception | None


def compute(runner: Runner, freed: Sequence[int], chunks: Sequence[Chunk]) -> Sequence[Outcome]:
    """Zeroes the freed blocks and runs the chunks. A chunk that fails does so alone.

    Raises if blocks cannot be zeroed or the device is lost, which ends the worker.
    """
    if freed:
        runner.zero(freed)
    return _run(runner, chunks) if chunks else []


def _run(runner: Runner, chunks: Sequence[Chunk]) -> Sequence[Outcome]:
    try:
        return runner.step(chunks)
    except DeviceLost:
        raise
    except Exception as error:
        if len(chunks) == 1:
            return [error]
    # Outside the handler, whose traceback would keep the failed step's tensors in memory.
    middle = len(chunks) // 2
    return [*_run(runner, chunks[:middle]), *_run(runner, chunks[middle:])]
