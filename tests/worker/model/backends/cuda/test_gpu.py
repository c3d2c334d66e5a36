"""The CUDA path on a real device."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from structlog.testing import capture_logs

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.runner import Chunk
from tests.support.checkpoints import CURRENT_FAMILIES, FAMILIES
from tests.support.reference import Reference
from tests.worker.model.backends.cuda import kernel_checks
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
def test_attention_matches_sdpa(shape, dtype):
    long_steps = [[(20_000, 1)], [(3000, 700), (5000, 1)], [(37 * i, 1) for i in range(300)]]
    kernel_checks.check_attention(shape, dtype, "cuda", kernel_checks.STEPS + long_steps)


@pytest.mark.parametrize("family", FAMILIES)
def test_float32_answers_match_transformers(folder_of, family):
    with ThreadPoolExecutor(1) as thread:
        load = thread.submit(poisoned_runner, folder_of(family), device="cuda", dtype="float32")
        requests = thread.submit(mixed_requests, load.result()).result()
    assert load.result().backend.name == "triton"
    assert_answers_match(Reference(folder_of(family)), requests)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_windows_caps_and_sinks_match_torch(dtype):
    kernel_checks.check_varieties(kernel_checks.SHAPES[0], dtype, "cuda")


@pytest.mark.parametrize("family", CURRENT_FAMILIES)
def test_the_transformers_decoder_matches_transformers(tiny_of, family):
    runner = poisoned_runner(
        tiny_of(family), device="cuda", dtype="float32", decoder="transformers"
    )
    assert runner.backend.name == "triton"
    assert largest_error(Reference(tiny_of(family)), varied_requests(runner)) <= 1e-3
    assert poisoned_runner(tiny_of(family), device="cuda").backend.name == "triton"


def test_the_defaults_are_cuda_bfloat16_and_a_kv_memory_from_free_memory(folder_of):
    runner = load_runner(Checkpoint(folder_of("qwen3")), block_size=16)
    assert (runner.backend.name, runner.block(0).dtype) == ("triton", torch.bfloat16)
    assert runner.num_blocks * runner.block(0).nbytes > torch.cuda.mem_get_info()[0]
    # The highest blocks lie beyond what 32-bit offsets reach.
    blocks = range(runner.num_blocks - 8, runner.num_blocks)
    reference = Reference(folder_of("qwen3"))
    for seed in range(4):
        (request,) = run(runner, Request(random_tokens(90, seed), blocks, max_tokens=1))
        assert request.logprobs == pytest.approx(reference.generate(request.prompt, 1)[1], abs=0.15)
    runner.zero(blocks[:1])
    assert [bool(runner.block(i).any()) for i in blocks[:2]] == [False, True]


@pytest.mark.parametrize(("tokens", "replays"), [(1, 1), (40, 1), (600, 0)])
def test_small_steps_replay_a_graph(folder_of, monkeypatch, tokens, replays):
    runner, replayed = poisoned_runner(folder_of("llama"), device="cuda"), []
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replayed.append(replay(g)))
    runner.step([Chunk(random_tokens(tokens), 0, range(40), GREEDY)])
    assert len(replayed) == replays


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
