import asyncio
import contextlib

import grpc

from prefixgate_gateway import quota_feed
from prefixgate_gateway.quota_feed import QuotaFeed


async def test_a_cancel_ends_it_even_if_grpc_reports_a_failed_call_instead(monkeypatch):
    class FailsAsItIsCancelled:
        """As grpc.aio does when the peer goes at the moment of the cancel."""

        def Follow(self, metadata):
            return self

        async def read(self):
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(5)
            empty = grpc.aio.Metadata()
            raise grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, empty, empty)

        def add_done_callback(self, callback):
            pass

        def cancel(self):
            pass

    monkeypatch.setattr(quota_feed, "QuotaStub", lambda channel: FailsAsItIsCancelled())
    informing = asyncio.create_task(QuotaFeed(()).inform(None))
    await asyncio.sleep(0)
    informing.cancel()
    done, _ = await asyncio.wait([informing], timeout=4)
    assert done
