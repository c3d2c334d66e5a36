"""The Triton kernels without a GPU: in Triton's interpreter, and through its compiler."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from prefixgate_worker.model.layers import Heads
from tests.support.reference import Reference
from tests.worker.model.backends.cuda import kernel_checks
from tests.worker.model.driver import assert_answers_match, largest_error

triton = pytest.importorskip("triton")

pytestmark = pytest.mark.slow

# Ampere cards other than the A100 have the least shared memory of those supported.
SHARED_MEMORY_BYTES = {80: 99 * 1024, 90: 227 * 1024}


@pytest.fixture(scope="module")
def interpreted():
    """Calls a function in another process, because Triton picks its mode when it is imported."""
    if triton.__version__.startswith("3.6.") and np.lib.NumpyVersion(np.__version__) >= "2.4.0":
        pytest.skip("the interpreter of Triton 3.6 cannot run loops on NumPy 2.4 or later")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, kernel_checks.use_interpreter) as process:
        yield lambda function, *args: process.submit(function, *args).result()


@pytest.mark.parametrize("shape", kernel_checks.SHAPES, ids=str)
def test_interpreted_attention_matches_sdpa(interpreted, shape):
    interpreted(kernel_checks.check_attention, shape, torch.float32, "cpu")


def test_interpreted_attention_in_half_precision(interpreted):
    interpreted(kernel_checks.check_attention, (4, 1, 64, 16), torch.float16, "cpu")


def test_interpreted_windows_caps_and_sinks_match_torch(interpreted):
    interpreted(kernel_checks.check_varieties, (4, 2, 24, 16), torch.float32, "cpu")


@pytest.mark.parametrize("family", ["gemma4_text", "gpt_oss"])
def test_the_transformers_decoder_runs_on_them(interpreted, tiny_of, family):
    requests = interpreted(kernel_checks.interpreted_answers, tiny_of(family))
    assert largest_error(Reference(tiny_of(family)), requests) <= 1e-3


def test_a_padded_forward_pass_matches_transformers(interpreted, folder_of):
    requests = interpreted(kernel_checks.padded_answers, folder_of("qwen3"))
    assert_answers_match(Reference(folder_of("qwen3")), requests)


@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
def test_the_kernels_compile(capability):
    from triton.backends.compiler import GPUTarget

    from prefixgate_worker.model.backends.cuda import attention, kernels

    def compile_kernel(kernel, types, settings):
        constants = {name: value for name, value in settings.items() if name.isupper()}
        options = {name: value for name, value in settings.items() if name.islower()}
        types = types.split()
        absent = [name for name, kind in zip(kernel.arg_names, types, strict=False) if kind == "-"]
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        signature |= dict.fromkeys(absent, "constexpr")
        constants |= dict.fromkeys(absent)
        aligned = {
            (i,): [["tt.divisibility", 16]]
            for i, name in enumerate(kernel.arg_names[: len(types)])
            if types[i].startswith("*") or name == "kv_head_stride"
        }
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY_BYTES[capability]
        return compiled.asm["ptx"]

    # Llama 3.1 8B's attention, and then with every option: Gemma 2 9B's heads and Gemma 4's widest.
    for heads, options in [
        (Heads(32, 8, 128), "- - -"),
        (Heads(16, 8, 256), "i32 fp32 *fp32"),
        (Heads(32, 4, 512), "i32 fp32 *fp32"),
    ]:
        for rows in (1, attention.rows_per_tile(heads, attention.LONG_QUERIES)):
            tiling = attention.tiling(heads, 16, rows, torch.bfloat16) | {"SLIDES": rows > 1}
            types = f"*bf16 *bf16 i32 *i32 *i32 *bf16 *fp32 *fp32 i32 fp32 {options}"
            assert "mma" in compile_kernel(kernels.attend, types, tiling)
    for rotations in ("*fp32", "-"):
        compile_kernel(
            kernels.rotate_and_store,
            f"*bf16 {rotations} *i32 *bf16 i32",
            attention.head_sizes(Heads(32, 8, 128)) | {"HEADS_AT_ONCE": 8},
        )
    compile_kernel(
        kernels.merge_splits,
        "*fp32 *fp32 *bf16 i32",
        {"HEAD_SIZE": 128, "HEAD_PAD": 128, "SPLITS_PAD": 32},
    )
    compile_kernel(kernels.silu_gate, "*bf16 *bf16", {"SIZE": 14336, "AT_ONCE": 1024})
