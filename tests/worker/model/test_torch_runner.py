"""A step that fails costs only its own chunks, unless the device has failed."""

import weakref

import pytest
import torch

from prefixgate_worker.model import torch_runner
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.native.decoder import Layer
from prefixgate_worker.runner import Chunk, DeviceLost
from tests.worker.model.driver import GREEDY, Request, poisoned_runner, random_tokens, run

CHUNK = Chunk([5, 6], 0, [0], GREEDY)


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def runner(request, folder_of):
    return poisoned_runner(folder_of("llama"), device=request.param, dtype="float32")


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError, MemoryError])
@pytest.mark.parametrize(("owner", "name"), [(Layer, "forward"), (torch_runner, "sample")])
def test_the_chunks_of_a_failed_step_can_be_run_again(runner, monkeypatch, error, owner, name):
    prefix, right = random_tokens(32), getattr(owner, name)
    run(runner, Request(prefix, [0, 1], max_tokens=1))

    def requests(first_block):
        """One is too long for a CUDA graph, whose replay would call no layer."""
        own = range(first_block, first_block + 40)
        return [
            Request(prefix + random_tokens(500, seed=1), [0, 1, *own[1:]], cached=32),
            Request([*prefix, 7], [0, 1, own[0]], cached=32),
        ]

    def fail_after(*args):
        right(*args)
        raise error("after some of the KV was written")

    expected = run(runner, *requests(10))
    with monkeypatch.context() as patch, pytest.raises(error, match="after some"):
        patch.setattr(owner, name, fail_after)
        run(runner, *requests(50))

    assert not torch.is_inference_mode_enabled()
    for request, unharmed in zip(requests(50), expected, strict=True):
        run(runner, request)
        assert request.token_ids == unharmed.token_ids
        assert request.logprobs == pytest.approx(unharmed.logprobs, abs=1e-4)


@pytest.mark.parametrize(
    ("token_id", "block", "cause"),
    [(-1, 1, "token id"), (10**6, 1, "token id"), (5, -1, "block"), (5, 256, "block")],
)
def test_an_index_out_of_range_never_reaches_the_device(runner, token_id, block, cause):
    with pytest.raises(IndexError, match=f"a {cause} lies outside"):
        runner.step([CHUNK, Chunk([token_id], 0, [block], GREEDY)])
    assert runner.block(0).isnan().all()
    assert runner.step([CHUNK])[0][0].logprob < 0


def test_logits_that_are_not_finite_are_an_error_and_not_an_answer(runner):
    with pytest.raises(ArithmeticError, match="not finite"):
        runner.step([CHUNK, Chunk([5], 16, [1, 2], GREEDY)])  # Block 1 holds NaN.
    assert runner.step([CHUNK])[0][0].logprob < 0


def test_an_error_does_not_hold_the_steps_tensors_during_a_retry(runner, monkeypatch):
    tensors = []

    def fail(logits, *_):
        tensors.append(weakref.ref(logits))
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch_runner, "sample", fail)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        runner.step([CHUNK])
    runner.step([Chunk([5, 6], 0, [1], None)])  # A backend may keep tensors for a step of one size.
    assert caught.value.__traceback__ and tensors[0]() is None


def test_the_device_is_lost_if_it_fails_again_after_an_error(runner, monkeypatch):
    first = RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")
    monkeypatch.setattr(torch_runner, "sample", raising(first))
    monkeypatch.setattr(KVMemory, "synchronize", raising(RuntimeError("illegal memory access")))
    with pytest.raises(DeviceLost, match="illegal memory access") as caught:
        runner.step([CHUNK])
    assert caught.value.__cause__ is first
    with pytest.raises(DeviceLost):
        runner.zero([0])
