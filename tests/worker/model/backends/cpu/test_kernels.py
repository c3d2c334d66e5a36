"""The C kernels against torch, on awkward shapes, for each vector width that can run here."""

import os
import platform
import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from prefixgate_worker.model.backends.cpu import dense
from prefixgate_worker.model.backends.cpu.attention import CpuAttention
from prefixgate_worker.model.backends.cpu.compiler import constant
from prefixgate_worker.model.backends.pick import check_against_sdpa
from prefixgate_worker.model.backends.torch.attention import SdpaAttention
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.rope import Rope
from prefixgate_worker.runner import Chunk
from tests.worker.model.driver import recompiled, using_threads

CPU = torch.device("cpu")
CONFIG = ModelConfig(10, 8, 8, 1, 6, 2, 16, 4096, 1e-5, 1e4)
NARROWER = [("-mno-avx512f", 8), ("-mno-avx", 4)] if platform.machine() == "x86_64" else []
WIDTHS = [("", 16), *(pytest.param(each, marks=pytest.mark.slow) for each in NARROWER)]


@pytest.fixture(scope="module", autouse=True, params=WIDTHS, ids=str)
def vector_width(request):
    flag, most_lanes = request.param
    with recompiled(CC=f"{os.environ.get('CC', 'cc')} -Wall -Wextra -Werror {flag}"):
        assert constant(dense._library(), "lanes") <= most_lanes
        torch.manual_seed(0)
        yield


def memory_of(config, num_blocks, block_size=16):
    return KVMemory(config, num_blocks, block_size, torch.float32, CPU)


def attend(kind, memory, chunks, qkv):
    batch = Batch.of(chunks, memory.block_size)
    rotations = Rope(CONFIG, CPU).rotations(torch.tensor(batch.positions))
    return kind(CONFIG, memory, batch, rotations)(0, qkv.clone())


@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(6, 2, 16), (3, 3, 10), (50, 1, 36)])
@pytest.mark.parametrize(("threads", "block_size"), [(1, 16), (3, 5), (8, 1)])
def test_attention_matches_sdpa(heads, kv_heads, head_size, threads, block_size):
    config = replace(CONFIG, num_heads=heads, num_kv_heads=kv_heads, head_size=head_size)
    rng = random.Random(threads)
    steps = [
        [(rng.choice([0, 31, 32, 700]), rng.choice([1, 1, 2, 7, 33])) for _ in range(count)]
        for count in (1, 1, 2, 3, 9)
    ]
    with using_threads(threads):
        check_against_sdpa(
            CpuAttention, config, memory_of(config, 1, block_size), [*steps, [(0, 300)]]
        )


def test_scores_far_apart_do_not_overflow():
    memory, chunks = memory_of(CONFIG, 40), [Chunk([0] * 20, 600, range(40), None)]
    memory.kv.normal_()
    qkv = torch.randn(20, 10, 16)
    qkv[:, :6] *= 100
    expected = attend(SdpaAttention, memory, chunks, qkv)
    torch.testing.assert_close(
        attend(CpuAttention, memory, chunks, qkv), expected, atol=1e-3, rtol=0
    )


def test_a_nan_reaches_only_the_row_that_has_it():
    memory = memory_of(CONFIG, 22)
    memory.kv.normal_()
    chunks = [Chunk([0], 325, [*range(20), own], None) for own in (20, 21)]
    qkv = torch.randn(2, 10, 16)
    before = attend(CpuAttention, memory, chunks, qkv)
    qkv[1] = torch.nan
    after = attend(CpuAttention, memory, chunks, qkv)
    assert torch.equal(after[0], before[0]) and after[1].isnan().all()


@pytest.mark.parametrize("block", [-1, 4])
def test_a_block_outside_the_kv_memory_is_refused(block):
    with pytest.raises(IndexError, match="outside the KV memory"):
        attend(CpuAttention, memory_of(CONFIG, 4), [Chunk([0], 0, [block], None)], torch.ones(1))


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 64), (65, 7), (203, 131)])
@pytest.mark.parametrize("add", [False, True])
def test_products_are_right_and_write_nothing_else(outputs, inputs, add):
    weight, bias = torch.randn(outputs, inputs).bfloat16(), torch.randn(outputs)
    linear = dense.PackedLinear(weight, bias)
    for rows in range(1, 14):
        x, out = torch.randn(rows, inputs), torch.randn(rows + 2, outputs)
        expected = out.clone()
        expected[1:-1] = F.linear(x, weight.float(), bias) + add * out[1:-1]
        linear.into(out[1:-1], x, add=add)
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)


def test_a_product_does_not_depend_on_the_other_rows():
    linear, x = dense.PackedLinear(torch.randn(100, 300).bfloat16(), None), torch.randn(17, 300)
    assert torch.equal(linear(x), torch.cat([linear(row) for row in x.split(1)]))


@pytest.mark.parametrize(
    "x", [torch.ones(2, 7), torch.ones(8, 2).T, torch.ones(2, 8).half()], ids=["short", "T", "half"]
)
def test_a_tensor_that_a_kernel_would_misread_is_refused(x):
    with pytest.raises(ValueError, match="needs contiguous float32"):
        dense.PackedLinear(torch.ones(3, 8).bfloat16(), None).into(torch.ones(2, 3), x, add=False)


@pytest.mark.parametrize(("rows", "size"), [(1, 3), (5, 64), (40, 1001)])
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 30, 1e6])
def test_norm_and_gate_match_torch(rows, size, scale):
    gate_up, weight = torch.randn(rows, 2 * size) * scale, torch.randn(size)
    gate, up = (half.contiguous() for half in gate_up.chunk(2, dim=1))
    out = torch.full((rows + 1, size), 7.0)
    dense.rms_norm(out[:-1], gate, weight, 1e-5)
    torch.testing.assert_close(out[:-1], F.rms_norm(gate, (size,), weight, 1e-5))
    dense.silu_gate(out[:-1], gate_up)
    torch.testing.assert_close(out[:-1], F.silu(gate) * up, rtol=1e-5, atol=1e-12)
    assert out[-1].eq(7).all()
