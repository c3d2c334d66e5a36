"""The cache service's gRPC handlers, and its start and stop."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any, NoReturn

import grpc
import structlog

from prefixgate.internal.rpc.calls import Context, abort
from prefixgate.internal.rpc.grpc_server import internal_server
from prefixgate.internal.rpc.multiplex import serve_multiplexed
from prefixgate.internal.rpc.protocol import PROTOCOL, RELEASE
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.runtime import tracing
from prefixgate.internal.runtime.http_server import metrics_listener
from prefixgate.internal.runtime.serving import Detached, Health, background
from prefixgate.internal.settings.cache_service import CacheSettings
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate.internal.v1 import cache_pb2_grpc, limits_pb2
from prefixgate_cache.index import Index
from prefixgate_cache.metrics import CacheMetrics
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.sync import SyncSession

if TYPE_CHECKING:
    from prefixgate_cache.store.service import StoreService

_LOG_INTERVAL_SECONDS = 10
# Of the caller's deadline. An answer in time tells it that one shard is slow, not this service.
_REDIS_PART = 0.8
_TOO_LATE = "no reply within the caller's deadline"
_NO_STORE = "the cache service has no store; give it the workers' --kv-store"

log = structlog.get_logger()


class CacheService(cache_pb2_grpc.CacheServiceServicer):
    def __init__(self, index: Index, metrics: CacheMetrics, store: "StoreService | None") -> None:
        self.calls = Detached()
        self._index = index
        self._metrics = metrics
        self._store = store
        self._quiet_until = 0.0

    async def Acquire(self, request: pb.AcquireRequest, context: Context) -> pb.AcquireResponse:
        with tracing.continuing("acquire", request.trace):
            try:
                reply = await self._acquire(request, _redis_seconds(context))
            except IndexUnavailable as error:
                await self._abort(context, error)
            tracing.describe({"prefixgate.matched_blocks": reply.plan.num_blocks})
            reply.protocol = PROTOCOL
            return reply

    async def Release(self, request: pb.ReleaseRequest, context: Context) -> pb.ReleaseResponse:
        release = pb.Change(release=request.lease_id)
        try:
            await self._index.apply(request.tenant, request.pool_id, [release])
        except IndexUnavailable as error:
            await self._abort(context, error)
        return pb.ReleaseResponse()

    async def ReportUse(
        self, request: limits_pb2.ReportUseRequest, context: Context
    ) -> limits_pb2.ReportUseResponse:
        replies = [self._index.report(report) for report in request.reports]
        try:
            if replies:
                await asyncio.wait(replies, timeout=_redis_seconds(context))
        finally:
            for reply in replies:
                reply.cancel()
        waits, failure = [-1.0] * len(replies), None
        for position, reply in enumerate(replies):
            if error := IndexUnavailable(_TOO_LATE) if reply.cancelled() else reply.exception():
                failure = error
            else:
                waits[position] = reply.result() / 1000
        if failure:
            self._report(str(failure))
        return limits_pb2.ReportUseResponse(waits=waits)

    async def Sync(self, requests: Any, context: Context) -> None:  # type: ignore[override]
        session = SyncSession(self._index)
        with self._metrics.sync_streams.track_inprogress():
            async for request in requests:
                started = time.perf_counter()
                response = await session.handle(request)
                self._metrics.sync_seconds.observe(time.perf_counter() - started)
                if error := session.take_error():
                    self._report(error)
                response.protocol = PROTOCOL
                await context.write(response)

    async def Inspect(self, request: pb.InspectRequest, context: Context) -> None:  # type: ignore[override]
        try:
            async for page in self._index.inspect(request.tenant, request.pool_id):
                await context.write(page)
        except IndexUnavailable as error:
            await self._abort(context, error)

    async def RecordObject(
        self, request: pb.RecordObjectRequest, context: Context
    ) -> pb.RecordObjectResponse:
        if not self._store:
            return pb.RecordObjectResponse(problem=_NO_STORE)
        try:
            return await self._store.record(request.path)
        except Refusal as refusal:
            await abort(context, refusal)
        except IndexUnavailable as error:
            await self._abort(context, error)

    async def EraseObjects(
        self, request: pb.EraseObjectsRequest, context: Context
    ) -> pb.EraseObjectsResponse:
        if not self._store:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, _NO_STORE)
        # It goes on if the caller gives up.
        erasing = self.calls.start(self._store.erase(request.tenant, request.scope_id))
        if refusal := await asyncio.shield(erasing):
            await abort(context, refusal)
        return pb.EraseObjectsResponse(protocol=PROTOCOL)

    async def GetVersion(
        self, request: pb.GetVersionRequest, context: Context
    ) -> pb.GetVersionResponse:
        return pb.GetVersionResponse(version=RELEASE)

    async def _acquire(
        self, request: pb.AcquireRequest, seconds: float | None
    ) -> pb.AcquireResponse:
        started = time.perf_counter()
        try:
            async with asyncio.timeout(seconds):
                return await self._index.acquire(request, self._store.id if self._store else "")
        except TimeoutError:
            raise IndexUnavailable(_TOO_LATE) from None
        finally:
            self._metrics.acquire_seconds.observe(time.perf_counter() - started)

    async def _abort(self, context: Context, error: IndexUnavailable) -> NoReturn:
        self._report(str(error))
        await context.abort(grpc.StatusCode.ABORTED, f"Redis did not answer: {error}")

    def _report(self, error: str) -> None:
        self._metrics.errors.inc()
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _LOG_INTERVAL_SECONDS
            log.warning("redis did not answer", error=error)


def _redis_seconds(context: Context) -> float | None:
    """Returns how long a call may wait for Redis, which is most of its caller's deadline."""
    seconds = context.time_remaining()
    return seconds and seconds * _REDIS_PART


@contextlib.asynccontextmanager
async def run_cache_service(settings: CacheSettings) -> AsyncIterator[Index]:
    """Serves during the block. It is ready without Redis: its callers know how to go without."""
    metrics = CacheMetrics()
    index = Index(
        settings.redis_url,
        lease_seconds=settings.lease_seconds,
        max_connections=settings.redis_connections,
    )
    store = None
    if settings.kv_store:  # Only then are its libraries loaded.
        from prefixgate_cache.store.service import StoreService

        store = StoreService(settings, index, metrics)
        await store.check_store()
    server = internal_server(settings)
    service = CacheService(index, metrics, store)
    cache_pb2_grpc.add_CacheServiceServicer_to_server(service, server)
    serve_multiplexed(server, pb.AcquireRequest, service.Acquire)
    if store:
        store.quotas.add_to(server)
    await Health(server).set(True)
    await server.start()
    try:
        async with (
            metrics_listener(metrics.registry, lambda: True, settings),
            background(*store.jobs() if store else ()),
        ):
            yield index
    finally:
        await server.stop(grace=0.2)  # Sync streams never end; workers move to another replica.
        await service.calls.close()
        if store:
            await store.close()
        await index.close()
