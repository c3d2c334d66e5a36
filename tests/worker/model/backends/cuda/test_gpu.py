"""The CUDA path on a real card. With --pretend-cuda, only these tests' own code is tried."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from structlog.testing import capture_logs

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.model.recurrent_layers import ScanShape
from prefixgate_worker.runner import Chunk
from tests.support.checkpoints import CURRENT_FAMILIES, FAMILIES, HYBRIDS
from tests.support.reference import Reference
from tests.worker.model.backends.cuda import exact_checks, kernel_checks
from tests.worker.model.backends.recurrence_checks import KINDS
from tests.worker.model.driver import (
    GREEDY,
    Request,
    assert_answers_match,
    largest_error,
    poisoned_runner,
    random_tokens,
    run,
    varied_requests,
)

pytestmark = pytest.mark.gpu
both_modes = pytest.mark.parametrize("exact", [False, True], ids=["default", "exact"])

# Decodes, drafts, and decodes beside a prefill, each on a common prefix.
SHARING_STEPS = [
    [(2200 + i, 1) for i in range(128)],
    [(2200 + 9 * i, 1 + i % 8) for i in range(24)],
    [(2200, 600), *((2300 + i, 1) for i in range(60))],
]


@pytest.fixture
def is_pretend(request):
    """A pretend card is slow, so there the largest tests have narrow heads."""
    return request.config.getoption("--pretend-cuda")


@pytest.fixture
def llama(is_pretend):
    """Llama 3.1 8B's heads, KV heads and head size, and the usual block size."""
    return (4, 1, 8, 16) if is_pretend else (32, 8, 128, 16)


def mixed_requests(runner):
    """Eager prefill, graphs of mixed and of decode steps, shared and scattered blocks."""
    blocks, prefix = random.Random(0).sample(range(256), 256), random_tokens(640)
    cold = run(runner, Request(prefix, blocks[:41]))
    warm = [
        Request(
            prefix[: shared * 16] + random_tokens(own, seed=own),
            blocks[:shared] + blocks[100 + i :: 10],
            cached=shared * 16,
            max_tokens=4 + i,
        )
        for i, (shared, own) in enumerate([(40, 1), (0, 9), (40, 30), (25, 16), (40, 170), (1, 2)])
    ]
    return [*cold, *run(runner, *warm, chunk_tokens=50)]


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        *((shape, torch.bfloat16) for shape in kernel_checks.SHAPES),
        (kernel_checks.SHAPES[0], torch.float16),
        (kernel_checks.SHAPES[1], torch.float32),
    ],
    ids=str,
)
@both_modes
def test_attention_matches_sdpa(is_pretend, shape, dtype, exact):
    shape = (2, 1, 8, shape[3]) if is_pretend else shape
    long_steps = [[(20_000, 1)], [(3000, 700), (5000, 1)], [(37 * i, 1) for i in range(300)]]
    steps = kernel_checks.STEPS + long_steps + SHARING_STEPS
    kernel_checks.check_attention(shape, dtype, "cuda", steps, exact)


@both_modes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_the_kv_may_have_another_type(llama, dtype, exact):
    steps = kernel_checks.STEPS + SHARING_STEPS
    kernel_checks.check_attention(llama, dtype, "cuda", steps, exact, torch.float16)


@both_modes
def test_shared_prefixes_with_windows_caps_and_sinks_match_torch(llama, exact):
    shapes = kernel_checks.check_varieties(llama, torch.bfloat16, "cuda", SHARING_STEPS, exact)
    assert all(shape.shares for shape in shapes)


@both_modes
def test_only_one_chunks_table_is_read_for_a_shared_prefix(llama, exact):
    layer = AttentionLayer.plain(0, Heads(*llama[:3]))
    backend = kernel_checks.backend_of(torch.bfloat16, "cuda", exact=exact)
    memory = KVMemory([layer], 257, 16, backend.dtype, backend.device)
    memory.by_block[0].normal_()[:, :, :, 256] = torch.nan
    batch = Batch.of([Chunk([0], 2048, [*range(128), 128 + i], None) for i in range(128)], 16)
    qkv = torch.randn(
        128, layer.heads.num_qkv, layer.heads.size, dtype=backend.dtype, device="cuda"
    )
    expected = backend.attention(memory, batch)(layer, qkv.clone(), None)
    for chunk in batch.chunks[1:-1]:  # A group's prefix is found from its outer tables.
        chunk.blocks[:128] = [256] * 128
    assert torch.equal(backend.attention(memory, batch)(layer, qkv, None), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_exact_products_and_norms_match_torch(dtype):
    kernel_checks.check_dense(dtype, "cuda")


@pytest.mark.parametrize(
    ("dtype", "kv_dtype"),
    [(torch.bfloat16, None), (torch.bfloat16, torch.float16), (torch.float32, None)],
    ids=str,
)
def test_exact_logits_have_the_same_bits_however_computed(is_pretend, dtype, kv_dtype):
    sizes = {"hidden_size": 1024, "mlp_size": 8192, "head_size": 128}
    sizes |= {"num_heads": 32, "num_kv_heads": 8}
    config = replace(exact_checks.TINY, **{} if is_pretend else sizes, qk_norm=True)
    exact_checks.check_model(config, dtype, "cuda", kv_dtype, num_sharers=40)


def test_exact_windows_caps_and_sinks_have_the_same_bits(llama):
    exact_checks.check_attention(Heads(*llama[:3]), torch.bfloat16, "cuda", num_sharers=40)


def test_an_exact_prefill_at_a_long_context_has_bounded_scratch_memory(llama, is_pretend):
    rows = 32 if is_pretend else 2048
    layer = AttentionLayer.plain(0, Heads(*llama[:3]))
    backend = kernel_checks.backend_of(torch.bfloat16, "cuda", exact=True)
    memory = KVMemory([layer], 8192, 16, backend.dtype, backend.device)
    memory.tensors[0].normal_()
    qkv = torch.randn(
        rows, layer.heads.num_qkv, layer.heads.size, dtype=backend.dtype, device="cuda"
    )

    def last_row(rows):
        batch = Batch.of([Chunk([0] * rows, 131_072 - rows, range(8192), None)], 16)
        return backend.attention(memory, batch)(layer, qkv[-rows:], None)[-1]

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert torch.equal(last_row(rows), last_row(1))
    assert torch.cuda.max_memory_allocated() - before < 300 << 20


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_answers_match_transformers(folder_of, family):
    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(poisoned_runner, folder_of(family), device="cuda", dtype="float32")
        requests = thread.submit(mixed_requests, load.result()).result()
    assert load.result().backend.name == "triton"
    assert_answers_match(Reference(folder_of(family)), requests)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@both_modes
def test_windows_caps_and_sinks_match_torch(llama, dtype, exact):
    kernel_checks.check_varieties(llama, dtype, "cuda", exact=exact)


@pytest.mark.parametrize("family", CURRENT_FAMILIES)
def test_the_transformers_decoder_matches_transformers(tiny_of, family):
    runner = poisoned_runner(
        tiny_of(family), device="cuda", dtype="float32", decoder="transformers"
    )
    assert runner.backend.name == "triton"
    assert largest_error(Reference(tiny_of(family)), varied_requests(runner)) <= 1e-3
    assert poisoned_runner(tiny_of(family), device="cuda").backend.name == "triton"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_convolutions_and_scans_match_torch_however_cut(is_pretend, kind, dtype):
    kernel_checks.check_recurrence(kind, dtype, "cuda")
    if not is_pretend:
        kernel_checks.check_recurrence(kind, dtype, "cuda", ScanShape(32, 16, 128, 128))


@pytest.mark.parametrize("kind", HYBRIDS)
def test_hybrids_match_transformers(tmp_path, kind):
    runner = poisoned_runner(HYBRIDS[kind](tmp_path), device="cuda", dtype="float32")
    assert runner.backend.name == "triton"
    assert largest_error(Reference(tmp_path), varied_requests(runner)) <= 1e-3
    assert poisoned_runner(tmp_path, device="cuda").backend.name == "triton"


def test_the_defaults_are_cuda_bfloat16_and_a_kv_memory_from_free_memory(folder_of):
    # A quarter of the card, since other test processes use it too.
    runner = load_runner(Checkpoint(folder_of("qwen3")), block_size=16, colocated=["auto"] * 4)
    assert (runner.backend.name, runner.block(0).dtype) == ("triton", torch.bfloat16)
    assert runner.memory.num_bytes > torch.cuda.mem_get_info()[1] / 10
    # The highest blocks lie beyond what 32-bit offsets reach.
    blocks = range(runner.num_blocks - 8, runner.num_blocks)
    reference = Reference(folder_of("qwen3"))
    for seed in range(4):
        (request,) = run(runner, Request(random_tokens(90, seed), blocks, max_tokens=1))
        assert request.logprobs == pytest.approx(reference.generate(request.prompt, 1)[1], abs=0.15)
    runner.zero(blocks[:1])
    assert [bool(runner.block(i).any()) for i in blocks[:2]] == [False, True]


@pytest.mark.parametrize(("tokens", "replays"), [(1, 1), (5, 1), (40, 1), (600, 0)])
def test_small_steps_replay_a_graph(folder_of, monkeypatch, tokens, replays):
    runner, replayed = poisoned_runner(folder_of("llama"), device="cuda"), []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(replay(g)))
    runner.step([Chunk(random_tokens(tokens), 0, range(40), GREEDY)])
    assert len(replayed) == replays


def test_replayed_steps_that_share_match_transformers(folder_of):
    runner = poisoned_runner(folder_of("llama"), device="cuda", dtype="float32")
    prefix = random_tokens(1024)
    run(runner, Request(prefix, range(64), max_tokens=1))
    requests = [
        Request(prefix + random_tokens(1 + i % 8, i), [*range(64), 64 + i], cached=1024)
        for i in range(20)
    ]
    with kernel_checks.launches() as shapes:
        run(runner, *requests)
    assert {(shape.rows, shape.shares) for shape in shapes} == {(96, True), (24, True)}
    assert_answers_match(Reference(folder_of("llama")), requests)


def test_an_eager_forward_pass_waits_only_for_its_upload(folder_of):
    runner = poisoned_runner(folder_of("llama"), device="cuda")
    chunks = [Chunk(random_tokens(600), 0, range(40), None)]
    with pytest.warns(UserWarning) as warnings:
        torch.cuda.set_sync_debug_mode("warn")
        runner.step(chunks)
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(w.message) for w in warnings) == 1


def test_a_wrong_kernel_falls_back_to_sdpa_loudly(folder_of, monkeypatch):
    from prefixgate_worker.model.backends.cuda.attention import TritonAttention

    attend = TritonAttention.__call__
    monkeypatch.setattr(TritonAttention, "__call__", lambda *args: attend(*args) * 1.1)
    with capture_logs() as logs:
        runner = poisoned_runner(folder_of("llama"), device="cuda", dtype="float32")
    assert runner.backend.name == "sdpa"
    assert any(log["log_level"] == "error" and "differs" in log["reason"] for log in logs)
    assert_answers_match(Reference(folder_of("llama")), mixed_requests(runner))
