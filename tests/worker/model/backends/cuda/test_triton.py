"""The Triton kernels without a GPU: in Triton's interpreter, and through its compiler."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from prefixgate_worker.model.layers import Heads
from tests.support.reference import Reference
from tests.worker.model.backends.cuda import kernel_checks
from tests.worker.model.driver import assert_answers_match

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
        signature = dict(zip(kernel.arg_names, types + ["constexpr"] * len(constants), strict=True))
        aligned = {
            (i,): [["tt.divisibility", 16]]
            for i, name in enumerate(kernel.arg_names[: len(types)])
            if name != "num_splits"
        }
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", capability, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_MEMORY_BYTES[capability]
        return compiled.asm["ptx"]

    heads = Heads(32, 8, 128)
    for queries in (attention.DECODE_QUERIES, attention.LONG_QUERIES):
        tiling = attention.tiling(heads, 16, queries // heads.group_size, torch.bfloat16)
        types = "*bf16 *bf16 i32 *i32 *i32 *bf16 *fp32 *fp32 i32"
        assert "mma" in compile_kernel(kernels.attend, types, tiling)
    compile_kernel(
        kernels.rotate_and_store,
        "*bf16 *fp32 *i32 *bf16 i32",
        attention.head_sizes(heads) | {"HEADS_AT_ONCE": 8},
    )
    compile_kernel(
        kernels.merge_splits,
        "*fp32 *fp32 *bf16 i32",
        {"HEAD_SIZE": 128, "HEAD_PAD": 128, "SPLITS_PAD": 32},
    )
    compile_kernel(kernels.silu_gate, "*bf16 *bf16", {"SIZE": 14336, "AT_ONCE": 1024})
