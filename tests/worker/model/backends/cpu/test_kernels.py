"""The C kernels against torch, on awkward shapes, for each vector width that can run here."""

import math
import os
import platform
import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from prefixgate_worker.model.backends.check import check_attention
from prefixgate_worker.model.backends.cpu import attention, products
from prefixgate_worker.model.backends.cpu.backend import CpuBackend
from prefixgate_worker.model.backends.cpu.buffers import Buffers
from prefixgate_worker.model.backends.cpu.compiler import constant
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.batch import Batch, end_of
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.runner import Chunk
from tests.worker.model.driver import (
    check_overflow_is_contained,
    recompiled,
    using_threads,
    varieties,
)

CPU = torch.device("cpu")
LAYER = AttentionLayer.plain(0, Heads(6, 2, 16))
TORCH = TorchBackend(torch.float32, CPU)
NARROWER = [("-mno-avx512f", 8), ("-mno-avx", 4)] if platform.machine() == "x86_64" else []
WIDTHS = [("", 16), *(pytest.param(each, marks=pytest.mark.slow) for each in NARROWER)]


TYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(scope="module", params=WIDTHS, ids=str)
def ours(request):
    flag, most_lanes = request.param
    with recompiled(CC=f"{os.environ.get('CC', 'cc')} -Wall -Wextra -Werror {flag}"):
        assert constant(products.compile_library("products.c"), "lanes") <= most_lanes
        torch.manual_seed(0)
        yield CpuBackend()


@pytest.fixture
def guarded(monkeypatch):
    """Puts a row of sevens after each new tensor, and checks that no kernel wrote to it."""
    guards = []

    def empty(_, shape):
        tensor = torch.full((math.prod(shape[:-1]) + 1, shape[-1]), 7.0)
        guards.append(tensor[-1])
        return tensor[:-1].view(shape)

    monkeypatch.setattr(Buffers, "empty", empty)
    yield
    assert guards and all(guard.eq(7).all() for guard in guards)


def memory_of(num_blocks):
    return KVMemory([LAYER], num_blocks, 16, torch.float32, CPU)


def attend(backend, memory, chunks, qkv):
    return backend.attention(memory, Batch.of(chunks, 16))(LAYER, qkv.clone(), None)


@pytest.mark.slow
@pytest.mark.parametrize("heads", [LAYER.heads, Heads(3, 3, 10), Heads(50, 1, 36)], ids=str)
@pytest.mark.parametrize(("threads", "block_size"), [(1, 16), (3, 5), (8, 1)])
def test_attention_matches_sdpa(ours, heads, threads, block_size):
    rng = random.Random(threads)
    steps = [
        [(rng.choice([0, 31, 32, 700]), rng.choice([1, 1, 2, 7, 33])) for _ in range(count)]
        for count in (1, 1, 2, 3, 9)
    ]
    with using_threads(threads):
        backend = CpuBackend()
    kv_dtype = torch.float16 if threads == 3 else None
    for layer in varieties(heads):
        check_attention(backend, layer, block_size, [*steps, [(0, 300)]], kv_dtype=kv_dtype)


@pytest.mark.parametrize("heads", [LAYER.heads, Heads(50, 1, 36)], ids=str)
def test_attention_has_the_same_bits_in_any_chunks_and_waves(ours, heads, monkeypatch):
    qkv, rng = torch.randn(700, heads.num_qkv, heads.size), random.Random(0)

    def in_chunks(layer, cuts):
        memory = KVMemory([layer], 44, 16, torch.float32, CPU)
        memory.tensors[0].fill_(torch.nan)
        chunks = [Chunk([0] * (b - a), a, range(44), None) for a, b in pairwise([0, *cuts, 700])]
        steps = [(ours.attention(memory, Batch.of([c], 16)), c) for c in chunks]
        return torch.cat([s(layer, qkv[c.start : end_of(c)].clone(), None) for s, c in steps])

    for layer in varieties(heads):
        monkeypatch.setattr(attention, "_PARTS_FLOATS", 1)
        whole = in_chunks(layer, [])
        monkeypatch.setattr(attention, "_PARTS_FLOATS", 1 << 20)
        cuts = {255, 256, 257, 511, 513, *rng.sample(range(1, 700), 40)}
        assert torch.equal(in_chunks(layer, sorted(cuts)), whole)


def test_scores_far_apart_do_not_overflow(ours):
    memory, chunks = memory_of(40), [Chunk([0] * 20, 600, range(40), None)]
    memory.tensors[0].normal_()
    qkv = torch.randn(20, 10, 16)
    qkv[:, :6] *= 100
    expected = attend(TORCH, memory, chunks, qkv)
    torch.testing.assert_close(attend(ours, memory, chunks, qkv), expected, atol=1e-3, rtol=0)


def test_a_nan_reaches_only_the_row_that_has_it(ours):
    memory = memory_of(22)
    memory.tensors[0].normal_()
    chunks = [Chunk([0], 325, [*range(20), own], None) for own in (20, 21)]
    qkv = torch.randn(2, 10, 16)
    before = attend(ours, memory, chunks, qkv)
    qkv[1] = torch.nan
    after = attend(ours, memory, chunks, qkv)
    assert torch.equal(after[0], before[0]) and after[1].isnan().all()


def test_an_overflow_does_not_reach_the_rows_before_it(ours):
    check_overflow_is_contained(ours)


@pytest.mark.parametrize("block", [-1, 4])
def test_a_block_outside_the_kv_memory_is_refused(ours, block):
    with pytest.raises(IndexError, match="outside the KV memory"):
        attend(ours, memory_of(4), [Chunk([0], 0, [block], None)], torch.ones(1))


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (64, 64), (65, 7), (300, 131)])
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_products_are_right_and_write_nothing_else(ours, guarded, outputs, inputs, dtype):
    weight, bias = torch.randn(outputs, inputs).to(dtype), torch.randn(outputs)
    linear = ours.linear(weight, bias)
    for rows in [*range(1, 18), 145, 290]:
        x, out = torch.randn(rows, inputs), torch.randn(rows + 2, outputs)
        product, expected = F.linear(x, weight.float(), bias), out.clone()
        torch.testing.assert_close(linear(x), product, atol=1e-4, rtol=0)
        expected[1:-1] += product
        linear(x, add_to=out[1:-1])
        torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_tied_embeddings_are_the_rows_of_the_product(ours, dtype):
    weight, ids = torch.randn(603, 31).to(dtype), torch.randperm(603)[None]
    look_up, linear = ours.tied(weight, None)
    assert torch.equal(look_up(ids), weight[ids].float())
    torch.testing.assert_close(linear(torch.eye(31)[None])[0].T, weight.float())


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_float32_weights_are_held_in_the_smallest_type_that_loses_nothing(ours, dtype):
    weight = torch.ones(600, 8)
    weight[-1] = torch.randn(8).to(dtype)
    look_up, linear = ours.tied(weight, None)
    assert linear._dtype == dtype and torch.equal(look_up(torch.arange(600)), weight)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_product_does_not_depend_on_the_other_rows(ours, dtype):
    linear, x = ours.linear(torch.randn(100, 300).to(dtype), None), torch.randn(153, 300)
    for rows in range(1, 11):
        assert torch.equal(linear(x), torch.cat([linear(part) for part in x.split(rows)]))


@pytest.mark.parametrize(
    ("x", "add_to"),
    [
        (torch.ones(2, 7), None),
        (torch.ones(2, 8).half(), None),
        (torch.ones(2, 8), torch.ones(1, 3)),
        (torch.ones(2, 8), torch.ones(3, 2).T),
    ],
    ids=["short", "half", "short sum", "transposed sum"],
)
def test_a_tensor_that_a_kernel_would_misread_is_refused(ours, x, add_to):
    with pytest.raises(ValueError, match="needs contiguous float32"):
        ours.linear(torch.ones(3, 8).bfloat16(), None)(x, add_to)


@pytest.mark.parametrize(("rows", "size"), [(1, 3), (5, 64), (40, 1001)])
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 30, 1e6])
def test_norm_and_gate_match_torch(ours, guarded, rows, size, scale):
    gate_up, weight = torch.randn(rows, 2 * size) * scale, torch.randn(size)
    gate, up = gate_up.chunk(2, dim=1)
    torch.testing.assert_close(
        ours.norm(weight, 1e-5)(gate), F.rms_norm(gate, (size,), weight, 1e-5)
    )
    torch.testing.assert_close(ours.gate(gate_up), F.silu(gate) * up, rtol=1e-5, atol=1e-12)
