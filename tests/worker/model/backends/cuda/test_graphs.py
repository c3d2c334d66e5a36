"""Capturing and replaying graphs, with stand-ins for CUDA's graphs and for the decoder."""

import contextlib
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs

from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.runner import Chunk
from tests.worker.model.driver import GREEDY

cuda = pytest.importorskip("prefixgate_worker.model.backends.cuda.backend")

CPU, LAYERS = torch.device("cpu"), [AttentionLayer.plain(0, Heads(4, 2, 16))]


@pytest.fixture
def replays(monkeypatch):
    replays = []
    graph = SimpleNamespace(replay=lambda: replays.append(None))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    return replays


def prepare(exact=False):
    """The decoder's output is a view of its token ids, so it follows them as a graph's would."""
    decoder = SimpleNamespace(
        layers=LAYERS, is_static=True, forward=lambda token_ids, *_: token_ids
    )
    memory = KVMemory(LAYERS, 64, 16, torch.float32, CPU)
    return cuda.CudaBackend(torch.float32, CPU, exact=exact).prepare(decoder, memory)


def batch_of(*chunks):
    return Batch.of([Chunk(ids, 0, range(64), sampling) for ids, sampling in chunks], 16)


@pytest.mark.parametrize(
    ("batch", "sampled", "num_replays"),
    [
        (batch_of(([5], GREEDY), ([6], GREEDY), ([7], GREEDY)), [5, 6, 7], 1),
        (batch_of(([5], GREEDY), ([6, 7], None), ([8, 9], GREEDY)), [5, 9], 1),
        (batch_of((range(40), None)), [], 1),
        (batch_of((range(600), GREEDY)), [599], 0),
    ],
)
def test_a_step_gives_its_sampled_rows_from_a_graph_if_small(replays, batch, sampled, num_replays):
    assert (prepare()(batch).tolist(), len(replays)) == (sampled, num_replays)


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("lengths", [[2], [8] * 64, [4] * 128, [*[1] * 127, 2], range(1, 9)])
def test_a_step_that_verifies_drafts_gives_every_row_from_a_graph(replays, lengths, exact):
    chunks = [Chunk([i] * n, 512, [*range(32), 32 + i], GREEDY) for i, n in enumerate(lengths)]
    batch = replace(Batch.of(chunks, 16), sampled_rows=[*range(sum(lengths))])
    assert (prepare(exact)(batch).tolist(), len(replays)) == (batch.token_ids, 1)


def test_steps_run_eagerly_if_a_capture_fails(replays, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("not permitted when stream is capturing")

    monkeypatch.setattr(torch.cuda, "graph", refuse)
    with capture_logs() as logs:
        forward = prepare()
    assert [log["log_level"] for log in logs] == ["error"]
    assert (forward(batch_of(([5], GREEDY))).tolist(), replays) == ([5], [])
