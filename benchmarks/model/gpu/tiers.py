"""Times a decode step alone, and beside the most KV that such a step copies for each tier."""

from functools import partial

from benchmarks.lib.harness import Targets
from benchmarks.model.gpu.sizes import BLOCK_SIZE, DTYPE, Size
from benchmarks.model.gpu.steps import DEVICE, bytes_of_a_block, new_runner
from benchmarks.model.gpu.timing import median_seconds, ms, print_markdown
from prefixgate.internal.cache.runs import run_blocks
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.engine.model_step import ModelStep, execute
from prefixgate_worker.model.backends.cuda.backend import CudaBackend
from prefixgate_worker.policy.protocols import Transfer
from prefixgate_worker.runner import MAX_COPIED_BYTES, Chunk, Swaps
from prefixgate_worker.store.buffers import new_buffer

_SAVING, _LOADING = "Saving to the store's buffers", "Loading from the store's buffers"
_TARGET_RATIO = 1.25


def report(size: Size, targets: Targets) -> None:
    per_block, run = bytes_of_a_block(size.stepped), run_blocks(BLOCK_SIZE)
    num_copied = min(MAX_COPIED_BYTES // per_block, 2 * size.prefix // BLOCK_SIZE) // run * run
    shared, count = range(size.prefix // BLOCK_SIZE), size.batches[-2]
    chunks = [Chunk([5], size.prefix, [*shared, len(shared) + i], Sampling()) for i in range(count)]
    copied = range(len(shared) + count, len(shared) + count + num_copied)
    runner = new_runner(size.stepped, CudaBackend(DTYPE, DEVICE), copied.stop, num_copied)
    on_host = range(copied.stop, copied.stop + num_copied)
    runs = [
        Transfer(copied[i : i + run], new_buffer(run * per_block))
        for i in range(0, num_copied, run)
    ]
    runner.register_buffers([each.buffer for each in runs])

    alone = ModelStep([], [], Swaps([], []), [], chunks)
    steps = {
        "Nothing": alone,
        _SAVING: alone._replace(saves=runs),
        _LOADING: alone._replace(loads=runs),
        "Moving to host memory": alone._replace(
            swaps=Swaps([*zip(copied, on_host, strict=True)], [])
        ),
        "Moving from host memory": alone._replace(
            swaps=Swaps([], [*zip(on_host, copied, strict=True)])
        ),
    }
    seconds = {}
    for name, step in steps.items():
        for outcome in execute(runner, step):
            if isinstance(outcome, Exception):
                raise outcome
        seconds[name] = median_seconds(partial(execute, runner, step), size.seconds)
    ratios = {name: each / seconds["Nothing"] for name, each in seconds.items()}
    print_markdown(
        [
            f"A decode step of {count}, beside {num_copied * per_block / 2**20:.0f} MiB",
            "ms",
            "Ratio",
        ],
        ([name, ms(seconds[name]), f"{ratios[name]:.2f}"] for name in steps),
    )
    for name in (_SAVING, _LOADING):
        targets.at_most(f"{name} / a step alone", ratios[name], _TARGET_RATIO)
