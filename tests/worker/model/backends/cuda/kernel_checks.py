"""Checks of the Triton path that run both on a GPU and, in a process of their own, interpreted."""

import contextlib
import os
from unittest import mock

import torch

from prefixgate_worker.model.backends import check, pick
from prefixgate_worker.model.layers import AttentionLayer, Heads
from tests.worker.model.driver import Request, poisoned_runner, random_tokens, run, varieties

# (heads, KV heads, head size, block size)
SHAPES = [(8, 2, 128, 16), (9, 3, 64, 5), (2, 2, 24, 1), (7, 1, 32, 48), (20, 1, 8, 256)]
STEPS = [
    [(0, 1)],
    [(700, 1)],
    [(63, 1), (64, 1), (0, 1), (200, 1)],
    [(120, 20)],
    [(0, 65), (190, 1), (170, 17)],
]


def use_interpreter():
    os.environ["TRITON_INTERPRET"] = "1"


def check_attention(shape, dtype, device, steps=STEPS):
    from prefixgate_worker.model.backends.cuda.backend import CudaBackend

    backend = CudaBackend(dtype, torch.device(device))
    check.check_attention(backend, AttentionLayer.plain(0, Heads(*shape[:3])), shape[3], steps)


def check_varieties(shape, dtype, device, steps=STEPS):
    from prefixgate_worker.model.backends.cuda.backend import CudaBackend

    backend = CudaBackend(dtype, torch.device(device))
    for layer in varieties(Heads(*shape[:3]), device):
        check.check_attention(backend, layer, shape[3], steps, rotates=False)


def interpreted_answers(folder):
    """Requests longer than the tiny window, through the transformers decoder."""
    with _on_triton():
        runner = poisoned_runner(folder, decoder="transformers")
    assert runner.backend.name == "triton"
    prefix = random_tokens(35)
    cold = run(runner, Request(prefix, [0, 9, 4], max_tokens=1), chunk_tokens=20)
    warm = Request([*prefix, 7], [0, 9, 5], cached=32, max_tokens=2)
    return [*cold, *run(runner, warm, Request([5, 6], [2], max_tokens=2))]


@contextlib.contextmanager
def _on_triton():
    from prefixgate_worker.model.backends.cuda.backend import CudaBackend

    eager = CudaBackend(torch.float32, torch.device("cpu"), graphs=False)
    with (
        mock.patch.object(pick, "CpuBackend", lambda: eager),
        mock.patch.dict(pick._TRIAL_STEPS, cpu=[[(20, 2)]]),  # The interpreter is slow.
    ):
        yield


def padded_answers(folder):
    """Runs requests through the whole forward pass, padded as it is for a graph."""
    from prefixgate_worker.model.backends.cuda import attention, plan

    def padded_shape(heads, batch, exact_shape=attention.exact_shape):
        shape = exact_shape(heads, batch)
        return plan.Shape(shape.rows + 3, shape.tiles + 2, shape.tile_rows)

    with _on_triton(), mock.patch.object(attention, "exact_shape", padded_shape):
        runner = poisoned_runner(folder)
        assert runner.backend.name == "triton"
        return run(
            runner,
            Request(random_tokens(35), [0, 9, 4], max_tokens=3),
            Request(random_tokens(2), [2], max_tokens=4),
            chunk_tokens=20,
        )
