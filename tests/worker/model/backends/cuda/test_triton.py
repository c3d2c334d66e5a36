"""The Triton kernels without a GPU: in Triton's interpreter, and through its compiler."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from prefixgate_worker.model.backends.cuda.tiling import Shape
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads, Window
from prefixgate_worker.model.recurrent_layers import ConvLayer, ScanShape
from prefixgate_worker.runner import Chunk, Stop
from tests.support.reference import Reference
from tests.worker.model.backends.cuda import exact_checks, kernel_checks
from tests.worker.model.backends.cuda.stand_ins import in_miniature
from tests.worker.model.backends.recurrence_checks import (
    KINDS,
    apply,
    chunk_of,
    layer_of,
    poisoned_memory,
)
from tests.worker.model.driver import assert_answers_match, largest_error

triton = pytest.importorskip("triton")

both_modes = pytest.mark.parametrize("exact", [False, True], ids=["default", "exact"])

# Ampere cards other than the A100 have the least shared memory of those supported.
SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}
SHAPES = [
    pytest.param(shape, marks=[] if shape == (9, 3, 64, 5) else pytest.mark.long)
    for shape in kernel_checks.SHAPES
]


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function in another process, because Triton picks its mode when it is imported."""
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("the interpreter of Triton 3.6 cannot run loops on NumPy 2.4 or later")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, kernel_checks.use_interpreter) as process:
        yield lambda function, *args: process.submit(function, *args).result()


@pytest.mark.slow
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_interpreted_attention_matches_sdpa(interpreted, shape):
    interpreted(kernel_checks.check_attention, shape, torch.float32, "cpu")


@pytest.mark.long
def test_interpreted_attention_in_half_precision(interpreted):
    interpreted(kernel_checks.check_attention, (4, 1, 64, 16), torch.float16, "cpu")


@pytest.mark.long
def test_interpreted_windows_caps_and_sinks_match_torch(interpreted):
    interpreted(kernel_checks.check_varieties, (4, 2, 24, 16), torch.float32, "cpu")


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss", "qwen3_5_text", "jamba"])
def test_the_transformers_decoder_runs_on_them(interpreted, tiny_of, family):
    requests = interpreted(kernel_checks.interpreted_answers, tiny_of(family))
    assert largest_error(Reference(tiny_of(family)), requests) <= 1e-3


@pytest.mark.long
def test_windows_in_pages_run_on_them(interpreted, tiny_of):
    requests = interpreted(kernel_checks.answers_past_a_shift, tiny_of("gemma3_text"))
    assert largest_error(Reference(tiny_of("gemma3_text")), requests) <= 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_interpreted_convolutions_and_scans_match_torch_however_cut(interpreted, kind):
    interpreted(kernel_checks.check_recurrence, kind, torch.float32, "cpu")


@pytest.mark.long
def test_replayed_steps_that_share_match_transformers(interpreted, folder_of):
    requests, shapes = interpreted(in_miniature, kernel_checks.replayed_answers, folder_of("qwen3"))
    assert_answers_match(Reference(folder_of("qwen3")), requests)
    assert shapes == [Shape(12, 6, 8, shares=True), Shape(2, 2, 1, shares=True)]


@pytest.mark.long
@both_modes
def test_shared_prefixes_with_windows_caps_and_sinks_match_torch(interpreted, exact):
    # The trial's chunks have their first 160 positions in common, or as many as they have.
    steps = [[(40, 1), (100, 3), (103, 1), (5, 1)]]
    arguments = (2, 1, 8, 5), torch.float32, "cpu", steps, exact, slice(4, None, 3)
    shapes = interpreted(in_miniature, kernel_checks.check_varieties, *arguments)
    assert all(shape.shares for shape in shapes)


@pytest.mark.slow
@both_modes
@pytest.mark.parametrize("rows", [1, 3])
def test_a_shared_prefix_is_loaded_once(interpreted, exact, rows):
    assert interpreted(in_miniature, kernel_checks.interpreted_reads, exact, rows) == 64 + 4 * rows


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_kv_may_have_another_type(interpreted, dtype):
    arguments = (2, 1, 32, 16), dtype, "cpu", [[(70, 2), (9, 1)]], False, torch.float16
    interpreted(kernel_checks.check_attention, *arguments)


@pytest.mark.long
def test_an_overflow_does_not_reach_the_rows_before_it(interpreted):
    interpreted(kernel_checks.check_overflow, "cpu")


@pytest.mark.long
def test_exact_products_and_norms_match_torch(interpreted):
    interpreted(kernel_checks.check_dense, torch.float32, "cpu")


@pytest.mark.long
def test_exact_logits_have_the_same_bits_however_computed(interpreted):
    interpreted(in_miniature, exact_checks.check_model, exact_checks.TINY, torch.float32, "cpu")


@pytest.mark.slow
def test_exact_windows_caps_and_sinks_have_the_same_bits(interpreted):
    interpreted(in_miniature, exact_checks.check_attention, Heads(2, 1, 8), torch.float32, "cpu")


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_the_kernels_compile(capability):
    from tests.worker.model.backends.cuda.compiling import compiling

    # Llama 3.1 8B's attention, and then with every option: Gemma 2 9B's heads and Gemma 4's widest.
    llama = AttentionLayer.plain(0, Heads(32, 8, 128))
    gemma2 = AttentionLayer(0, Heads(16, 8, 256), 0.1, Window(99), 50.0, torch.zeros(16))
    gemma4 = AttentionLayer(0, Heads(32, 4, 512), 0.1, Window(99, False), 50.0, torch.zeros(32))
    half, single = torch.bfloat16, torch.float32
    with compiling(capability) as kernels:
        launch_attention(llama, half, half, [1, 4, 40, 600])
        launch_attention(gemma2, half, torch.float16, [600])
        launch_attention(gemma4, half, half, [600])
        for layer, dtype, kv_dtype in [(llama, half, half), (gemma4, single, torch.float16)]:
            before = len(kernels)
            launch_attention(layer, dtype, kv_dtype, [1, 4, 40, 600], exact=True)
            assert [kernel.name for kernel in kernels[before:]].count("attend") == 1
        for dtype, outputs in [(half, 4096), (half, 28_672), (single, 4096)]:
            launch_dense(dtype, outputs)
    assert [kernel.name for kernel in kernels].count("multiply") == 3
    for kernel in kernels:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= SHARED_MEMORY_BYTES[capability]
        if kernel.name in ("attend", "multiply") and "bf16" in kernel.asm["ttir"]:
            assert "mma" in kernel.asm["ptx"]


@pytest.mark.long
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_the_convolutions_and_scans_compile(capability):
    from tests.worker.model.backends.cuda.compiling import compiling

    backend = kernel_checks.backend_of(torch.bfloat16, "cpu")
    with compiling(capability) as kernels:
        for kind in KINDS:
            shape = ScanShape(1, 1, 16, 1536) if kind == "mamba1" else ScanShape(32, 16, 128, 128)
            for offset, rows in [(16, 1), (77, 40)]:
                launch_recurrence(
                    backend, replace(layer_of(kind, shape=shape), offset=offset), rows
                )
    assert len(kernels) == len(KINDS)  # No offset, step or pool needs a kernel of its own.
    for kernel in kernels:
        assert kernel.asm["cubin"] and kernel.metadata.shared <= SHARED_MEMORY_BYTES[capability]


def launch_recurrence(backend, layer, rows):
    memory, (pages,) = poisoned_memory(backend, layer, 1)
    shapes = [(rows, layer.channels)] if isinstance(layer, ConvLayer) else layer.input_shapes(rows)
    inputs = [torch.empty(shape, dtype=backend.dtype) for shape in shapes]
    apply(backend, memory, [chunk_of(0, rows, (), Stop(rows, pages))], layer, inputs)


def launch_attention(layer, dtype, kv_dtype, chunk_rows, exact=False):
    backend, heads = kernel_checks.backend_of(dtype, "cpu", exact=exact), layer.heads
    memory = KVMemory([layer], 64, 16, kv_dtype, backend.device)
    for rows in chunk_rows:
        attention = backend.attention(memory, Batch.of([Chunk([0] * rows, 0, range(64), None)], 16))
        rotations = None if layer.window else torch.empty(rows, heads.size)
        attention(layer, torch.empty(rows, heads.num_qkv, heads.size, dtype=dtype), rotations)


def launch_dense(dtype, outputs):
    backend = kernel_checks.backend_of(dtype, "cpu", exact=True)
    bias = torch.empty(outputs) if outputs == 4096 else None
    linear = backend.linear(torch.empty(outputs, 4096, dtype=dtype), bias)
    for rows in (1, 16, 19):
        x = torch.empty(rows, 4096, dtype=dtype)
        backend.gate(linear(backend.norm(torch.empty(4096), 1e-5)(x)))
        backend.head_norm(torch.empty(24, 128), 1e-5)(x.view(rows, 32, 128))
