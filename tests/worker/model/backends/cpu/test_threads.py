"""The C kernels' threads: right under any timing, asleep when idle, and gone with their backend."""

import gc
import random
import time

import psutil
import torch

from prefixgate_worker.model.backends.cpu.backend import CpuBackend
from tests.worker.model.driver import using_threads


def with_threads(count):
    """Returns a backend, and the ids of the threads that it has started."""
    CpuBackend()  # Anything that starts threads once has then done so.
    with using_threads(count):
        before, backend = thread_seconds(), CpuBackend()
    return backend, thread_seconds().keys() - before.keys()


def thread_seconds():
    return {each.id: each.user_time + each.system_time for each in psutil.Process().threads()}


def test_each_task_is_done_once_by_more_threads_than_cores():
    backend, _ = with_threads(4 * psutil.cpu_count())
    linears = [backend.linear(torch.ones(size, 2), None) for size in (70, 200, 5000)]
    sums, counts = [torch.zeros(1, size) for size in (70, 200, 5000)], [0, 0, 0]
    rng, x = random.Random(0), torch.full((1, 2), 0.5)
    for _ in range(5000):
        counts[which := rng.randrange(3)] += 1
        linears[which](x, add_to=sums[which])
        if rng.random() < 0.02:
            time.sleep(0.002)  # They fall asleep, and wake in the middle of a later product.
    assert [each.unique().tolist() for each in sums] == [[count] for count in counts]


def test_idle_threads_sleep_and_end_with_the_backend():
    backend, helpers = with_threads(3)
    assert len(helpers) == 2
    backend.linear(torch.ones(500, 2), None)(torch.ones(1, 2))
    time.sleep(0.5)
    assert sum(thread_seconds()[each] for each in helpers) < 0.05
    del backend
    gc.collect()
    time.sleep(0.05)  # The system lists a thread for a moment after it has been joined.
    assert helpers.isdisjoint(thread_seconds())
