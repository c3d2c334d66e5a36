"""How a run's last tokens wait for the index."""

import asyncio

import pytest

from prefixgate.internal.cache.hashing import pack_tokens
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.v1.cache_pb2 import SyncResponse
from prefixgate.internal.v1.worker_pb2 import RunRequest
from prefixgate_worker.api import service
from tests.support.system import tokens
from tests.worker.engine.test_engine import make_engine


class Written(asyncio.Queue):
    write = asyncio.Queue.put


@pytest.mark.parametrize("index_is_quick", [True, False])
async def test_the_end_waits_for_the_index_and_the_tokens_only_briefly(monkeypatch, index_is_quick):
    monkeypatch.setattr(service, "_PUBLISH_WAIT_SECONDS", 60)
    monkeypatch.setattr(service, "_LAST_TOKENS_WAIT_SECONDS", 60 if index_is_quick else 0)
    worker, written = service.WorkerService("w", link=None), Written()
    worker.engine, worker.problem = make_engine(), ""
    outbox = worker.engine.outbox
    outbox.connected = True
    spec = RunRequest(
        tenant="a", namespace_key=b"a", token_ids=pack_tokens(tokens(20, 0)), max_tokens=1
    )
    async with background(worker.engine.run(), worker.Run(spec, written)):
        await outbox.urgent.wait()
        await asyncio.sleep(0.01)
        if not index_is_quick:
            early = await written.get()
            assert (len(early.token_ids), early.finish_reason) == (1, 0)
        assert written.empty()
        outbox.answered(outbox.take_batch("w"), SyncResponse())
        last = await written.get()
    assert last.finish_reason
    assert len(last.token_ids) == (1 if index_is_quick else 0)
