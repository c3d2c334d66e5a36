"""The product keeps CUDA's rules on a pretend card, and faults planted in it are caught."""

import contextlib

import pytest
import torch
from structlog.testing import capture_logs

from prefixgate_worker.model import steering
from prefixgate_worker.model.backends import pick
from prefixgate_worker.model.copy_stream import CopyStream
from prefixgate_worker.model.native.decoder import Layer
from prefixgate_worker.model.native.rope import Rope
from prefixgate_worker.runner import Chunk, Steering
from prefixgate_worker.store.buffers import new_buffer
from tests.support.reference import Reference
from tests.worker.model.backends.cuda.stand_ins import few_graphs
from tests.worker.model.driver import GREEDY, largest_error, poisoned_runner, varied_requests

pytestmark = pytest.mark.slow


@pytest.fixture
def load(machine, folder_of, monkeypatch):
    monkeypatch.setitem(pick._TRIAL_STEPS, "cuda", [[(300, 2), (9, 1)]])
    with few_graphs():
        yield lambda folder=None, **settings: poisoned_runner(
            folder or folder_of("llama"), **{"device": "cuda", "dtype": "float32"} | settings
        )


def errors_in(logs):
    return [f"{each['event']}: {each['reason']}" for each in logs if each["log_level"] == "error"]


def test_without_a_fault_graphs_replay_and_answer_rightly(machine, load, folder_of):
    with capture_logs() as logs:
        requests = varied_requests(load())
    assert machine.replays and not errors_in(logs)
    assert largest_error(Reference(folder_of("llama")), requests) < 1e-3


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "gpt2"])
def test_other_families_answer_as_on_the_cpu(load, tiny_of, family):
    on_card, on_cpu = (load(tiny_of(family), device=device) for device in ("cuda", "cpu"))
    assert on_card.backend.name == "triton" and not on_card.decoder.is_static
    for answer, right in zip(varied_requests(on_card), varied_requests(on_cpu), strict=True):
        assert answer.token_ids == right.token_ids
        assert answer.logprobs == pytest.approx(right.logprobs, abs=1e-3)


def test_a_table_left_in_main_memory_is_caught(load, monkeypatch):
    build = Rope.__init__
    monkeypatch.setattr(Rope, "__init__", lambda rope, config, _: build(rope, config, "cpu"))
    with pytest.raises(RuntimeError, match=r"same device.*cpu and cuda:0"):
        load()


def test_a_mask_left_in_main_memory_is_caught(load, monkeypatch):
    monkeypatch.setattr(steering, "_beside", lambda _, values: torch.from_numpy(values))
    with pytest.raises(RuntimeError, match=r"same device.*masked_fill_"):
        load().step([Chunk([5], 0, [0], GREEDY, Steering(too_early=frozenset([2])))])


def test_a_kernels_argument_in_main_memory_is_caught(load, monkeypatch):
    from prefixgate_worker.model.backends.cuda import attention  # It needs Triton.

    unpack = attention.unpack
    monkeypatch.setattr(attention, "unpack", lambda packed, *rest: unpack(packed.cpu(), *rest))
    with capture_logs() as logs:
        load()
    (error,) = errors_in(logs)
    assert "FAST ATTENTION IS OFF" in error and "is not on cuda:0" in error


@pytest.mark.parametrize(
    "wait",
    [
        lambda x: bool(x.isfinite().all()),
        lambda x: x[[0]],
        lambda x: x + torch.tensor([0.0], device=x.device),
    ],
    ids=["a branch", "a list as an index", "an upload"],
)
def test_a_wait_during_capture_is_caught(machine, load, monkeypatch, wait):
    forward = Layer.forward

    def waiting(layer, x, *rest):
        wait(x)
        return forward(layer, x, *rest)

    monkeypatch.setattr(Layer, "forward", waiting)
    with capture_logs() as logs:
        load().step([Chunk([5], 0, [0], GREEDY)])
    (error,) = errors_in(logs)
    assert "CUDA GRAPHS ARE OFF" in error and "stream is capturing" in error
    assert not machine.replays


def test_a_copy_that_does_not_wait_for_the_model_is_caught(load, monkeypatch):
    @contextlib.contextmanager
    def unordered(copies, *_):
        with torch.cuda.stream(copies._stream):
            yield

    runner = load()
    monkeypatch.setattr(CopyStream, "queueing", unordered)
    with pytest.raises(RuntimeError, match="without waiting"):
        runner.read([0], new_buffer(runner.block_bytes))
