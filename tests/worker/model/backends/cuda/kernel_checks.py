"""Checks of the Triton path that run both on a GPU and, in a process of their own, interpreted."""

import contextlib
import os
from unittest import mock

import torch

from prefixgate_worker.model import windows
from prefixgate_worker.model.backends import check, pick
from prefixgate_worker.model.backends.cuda import inputs
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.runner import Chunk
from tests.worker.model.backends import recurrence_checks
from tests.worker.model.driver import (
    Request,
    check_overflow_is_contained,
    poisoned_runner,
    random_tokens,
    run,
    varieties,
)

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


def backend_of(dtype, device, **options):
    # Imported here because Triton picks its mode when it is imported.
    from prefixgate_worker.model.backends.cuda.backend import CudaBackend

    return CudaBackend(dtype, torch.device(device), **options)


@contextlib.contextmanager
def launches():
    """Yields a list that gains the shape of each wave which is laid out."""
    from prefixgate_worker.model.backends.cuda import attention, graphs

    shapes = []

    def pack(batch, rows, plan, tiling):
        shapes.append(plan.shape)
        return inputs.pack(batch, rows, plan, tiling)

    with mock.patch.object(attention, "pack", pack), mock.patch.object(graphs, "pack", pack):
        yield shapes


def check_attention(shape, dtype, device, steps=STEPS, exact=False, kv_dtype=None):
    backend, layer = (
        backend_of(dtype, device, exact=exact),
        AttentionLayer.plain(0, Heads(*shape[:3])),
    )
    check.check_attention(backend, layer, shape[3], steps, kv_dtype=kv_dtype)


def check_recurrence(kind, dtype, device, shape=recurrence_checks.AWKWARD):
    backend, layer = backend_of(dtype, device), recurrence_checks.layer_of(kind, device, shape)
    check.check_recurrence(backend, layer)
    recurrence_checks.check_bits(backend, layer)


def check_varieties(shape, dtype, device, steps=STEPS, exact=False, which=slice(None)):
    """Returns the shapes that it launched."""
    backend = backend_of(dtype, device, exact=exact)
    with launches() as shapes:
        for layer in varieties(Heads(*shape[:3]), device)[which]:
            check.check_attention(backend, layer, shape[3], steps, rotates=False)
    return shapes


def check_overflow(device):
    check_overflow_is_contained(backend_of(torch.float32, device, exact=True))


def check_dense(dtype, device):
    check.check_dense(backend_of(dtype, device, exact=True))


def interpreted_reads(exact, rows):
    """The positions whose KV the kernels load, for four chunks on a prefix of 64."""
    from triton.runtime.interpreter import InterpreterBuilder

    layer = AttentionLayer.plain(0, Heads(1, 1, 16))
    memory = KVMemory([layer], 8, 16, torch.float32, torch.device("cpu"))
    first, load, numbers = memory.tensors[0].data_ptr(), InterpreterBuilder.create_masked_load, []

    def counting(builder, pointers, mask, *args, **options):
        in_memory = (pointers.data >= first) & (pointers.data < first + memory.num_bytes)
        numbers.append(int((in_memory & mask.data).sum()))
        return load(builder, pointers, mask, *args, **options)

    batch = Batch.of([Chunk([0] * rows, 64, [0, 1, 2, 3, 4 + i], None) for i in range(4)], 16)
    attention = backend_of(torch.float32, "cpu", exact=exact).attention(memory, batch)
    with mock.patch.object(InterpreterBuilder, "create_masked_load", counting):
        attention(layer, torch.ones(4 * rows, 3, 16), None)
    return sum(numbers) / (2 * 16)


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
def _on_triton(graphs=False):
    backend = backend_of(torch.float32, "cpu", graphs=graphs)
    with (
        mock.patch.object(pick, "CpuBackend", lambda *_, **__: backend),
        mock.patch.dict(pick._TRIAL_STEPS, cpu=[[(20, 2)]]),  # The interpreter is slow.
    ):
        yield


def answers_past_a_shift(folder):
    """The windows move by 32 positions here, since the interpreter is slow."""
    with _on_triton():
        runner = poisoned_runner(folder)
    assert runner.backend.name == "triton" and runner.state_shape.window_pages
    with mock.patch.object(windows, "SHIFT_TOKENS", 32):
        return run(runner, Request(random_tokens(70), range(5), max_tokens=2), chunk_tokens=25)


def replayed_answers(folder):
    """Requests that share a prefix, through the whole forward pass, padded for graphs."""
    with _on_triton(graphs=True):
        runner = poisoned_runner(folder)
    assert runner.backend.name == "triton"
    prefix = random_tokens(32)
    cold = run(runner, Request(prefix, [0, 9], max_tokens=1), chunk_tokens=20)
    warm = [Request([*prefix, *[7] * i], [0, 9, i], cached=32, max_tokens=2) for i in (1, 3)]
    with launches() as shapes:
        return [*cold, *run(runner, *warm)], shapes
