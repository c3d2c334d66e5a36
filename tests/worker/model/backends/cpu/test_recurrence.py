"""The C kernels for convolutions and scans, against torch and against themselves."""

import os
import platform
from dataclasses import replace

import pytest
import torch

from prefixgate_worker.model.backends.check import check_recurrence
from prefixgate_worker.model.backends.cpu.backend import CpuBackend
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.recurrent_layers import ScanShape
from prefixgate_worker.runner import Chunk, Stop
from tests.worker.model.backends.recurrence_checks import (
    AWKWARD,
    KINDS,
    apply,
    check_bits,
    chunk_of,
    layer_of,
    poisoned_memory,
)
from tests.worker.model.driver import recompiled, using_threads

SHAPES = [AWKWARD, ScanShape(2, 1, 32, 64)]  # Only the second decodes in its pages.
TORCH = TorchBackend(torch.float32, torch.device("cpu"))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_they_match_torch_and_no_cut_changes_a_bit(kind, shape):
    layer = layer_of(kind, shape=shape)
    check_recurrence(CpuBackend(), layer)
    assert check_bits(CpuBackend(), layer).equal(check_bits(CpuBackend(), layer, torch.float16))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86's flags")
def test_no_width_of_vectors_and_no_number_of_threads_changes_a_bit():
    layers, results = [layer_of(kind, shape=shape) for kind in KINDS for shape in SHAPES], []
    for threads, flag in [(1, ""), (3, "-mno-avx512f"), (8, "-DLANES=4")]:
        compiler = f"{os.environ.get('CC', 'cc')} -Wall -Wextra -Werror {flag}"
        with recompiled(CC=compiler), using_threads(threads):
            backend = CpuBackend()
            results.append(torch.cat([check_bits(backend, layer).flatten() for layer in layers]))
    assert results[0].equal(results[1]) and results[0].equal(results[2])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it needs x86's flags")
def test_they_match_torch_without_a_multiply_add():
    with recompiled(CC=f"{os.environ.get('CC', 'cc')} -mno-avx"):
        for kind in KINDS:
            check_recurrence(CpuBackend(), layer_of(kind))


@pytest.mark.parametrize("backend", [CpuBackend, lambda: TORCH], ids=["cpu", "torch"])
def test_a_decay_near_one_does_not_drift(backend):
    """Multiplying by the decay, rounded to float32, would fail this."""
    layer, rows, log_decay = replace(layer_of("mamba2"), skip=None), 4096, -1.03e-6
    q, k, v, logs, beta = (torch.ones(shape) for shape in layer.input_shapes(rows))
    v = torch.randn(v.shape, generator=torch.Generator().manual_seed(0))
    memory, (pages,) = poisoned_memory(TORCH, layer, 1)
    chunks = [chunk_of(0, rows, (), Stop(rows, pages))]
    out = apply(backend(), memory, chunks, layer, [q, k, v, log_decay * logs, beta])
    weights = (log_decay * torch.arange(rows, dtype=torch.float64).flip(0)).exp()
    expected = layer.shape.key_size * (weights[:, None, None] * v).sum(0)
    assert (out[-1] - expected).norm() < 5e-6 * expected.norm()


def test_a_bad_table_is_refused_before_any_kernel_runs():
    layer = layer_of("conv")
    memory, (pages,) = poisoned_memory(TORCH, layer, 1)
    outside, inputs = [*pages[1:], memory.num_blocks], [torch.ones(2, layer.channels)]
    for chunk, reason in [
        (Chunk([0, 0], 0, [0], None), "a chunk has none"),
        (chunk_of(0, 2, (), Stop(2, outside)), "a page lies outside"),
        (chunk_of(1, 3, [*pages[1:], -1], Stop(3, pages)), "a page lies outside"),
        (chunk_of(1, 3, (), Stop(3, pages)), f"needs {len(pages)} pages, not 0"),
        (chunk_of(0, 2, (), Stop(1, pages)), "do not lead from 0 to 2"),
        (chunk_of(0, 2, (), Stop(3, pages), Stop(2, pages)), "do not lead from 0 to 2"),
    ]:
        with pytest.raises((ValueError, IndexError), match=reason):
            apply(CpuBackend(), memory, [chunk], layer, inputs)
    chunks = [chunk_of(0, 2, (), Stop(2, pages))]
    with pytest.raises(IndexError, match="a layer lies outside the state"):
        apply(CpuBackend(), memory, chunks, replace(layer, offset=1), inputs)
    assert memory.state_planes.isnan().all()
