"""The worker's gRPC handlers."""

import asyncio
import secrets
import time
from collections import OrderedDict
from functools import partial
from typing import NamedTuple

import structlog

from prefixgate.internal.config.quotas import QuotaChanges
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.calls import Context, abort
from prefixgate.internal.rpc.multiplex import MultiplexedContext
from prefixgate.internal.rpc.quotas import QuotaService
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime import tracing
from prefixgate.internal.runtime.serving import wait_for
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.internal.v1 import worker_pb2_grpc
from prefixgate_worker.api import reports, spans
from prefixgate_worker.api.block_tokens import keep_tokens, restore_omitted
from prefixgate_worker.api.purge_relay import PurgeRelay
from prefixgate_worker.api.stream import ResponseStream, apply_update
from prefixgate_worker.index_sync.link import Link
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.request import Request
from prefixgate_worker.serving import ServingEngine

_WATCH_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1.0
_MAX_PURGED_LEASES = 10_000
_PURGE_WAIT_SECONDS = 1.0  # for the index to hear of it

log = structlog.get_logger()


def new_worker_id() -> str:
    """Returns a random id. It also names the pool, so the index's older entries never match."""
    return secrets.token_hex(8)


class Loaded(NamedTuple):
    """The parts that exist only once the model has loaded."""

    engine: ServingEngine
    outbox: Outbox


class WorkerService(worker_pb2_grpc.WorkerServiceServicer):
    """Answers gateways. It listens while the model loads, so that a purge need not wait."""

    def __init__(
        self, loading_status: pb.WatchResponse, link: Link, loading: asyncio.Future[Loaded]
    ) -> None:
        """Creates the service, which tells gateways `loading_status` until `loading` is done."""
        self.quotas = QuotaService(self._update_tenants)
        self.purges = PurgeRelay(loading_status.worker_id)
        self._loading_status = loading_status
        self._worker_id = loading_status.worker_id
        self._link = link
        self._loading = loading
        self._draining = False
        self._requests: set[Request] = set()  # one for each Run call
        self._purged_leases: OrderedDict[bytes, None] = OrderedDict()
        self._watchers: list[str] = []  # the gateways' ids, once for each Watch call
        self._known_tenants: set[str] = set()  # those that the engine has heard of

    @property
    def num_streams(self) -> int:
        return len(self._requests)

    @property
    def problem(self) -> str:
        """Why the worker takes no requests now. Empty when it takes them."""
        if self._draining:
            return "draining"
        if not self._loading.done():
            return self._loading_status.problem
        return self._loading.result().engine.problem

    def drain(self) -> None:
        self._draining = True

    async def Run(self, spec: pb.RunRequest, context: Context) -> None:  # type: ignore[override]
        """Serves one generation: checks that this worker may take it, and streams its answer."""
        try:
            self._check(spec)
            with tracing.continuing("run", spec.trace):
                await self._generate(spec, context)
        except Refusal as refusal:
            await abort(context, refusal)

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:  # type: ignore[override]
        while not self._loading.done():
            await context.write(self._loading_status)
            await asyncio.sleep(_WATCH_POLL_SECONDS)
        self._watchers.append(request.gateway_id)
        try:
            await self._send_statuses(request, context)
        finally:
            self._watchers.remove(request.gateway_id)

    async def _send_statuses(self, request: pb.WatchRequest, context: Context) -> None:
        engine = self._loading.result().engine
        previous, sent_at = None, 0.0
        async with engine.holding(request) as public:
            while True:
                others = (r for r in engine.requests() if r.spec.gateway_id != request.gateway_id)
                status = engine.status()
                status.worker_id, status.problem = self._worker_id, self.problem
                status.load_tokens = sum(each.remaining_work for each in others)
                status.public_state, status.num_gateways = public.state, len({*self._watchers})
                status.declaration.CopyFrom(self._loading_status.declaration)
                status.declaration.capabilities[:] = engine.capabilities()
                if status != previous or time.monotonic() - sent_at >= _HEARTBEAT_SECONDS:
                    previous, sent_at = status, time.monotonic()
                    await context.write(status)
                await asyncio.sleep(_WATCH_POLL_SECONDS)

    async def Erase(self, request: pb.EraseRequest, context: Context) -> pb.EraseResponse:
        if not self._loading.done():
            return pb.EraseResponse()
        engine, outbox = self._loading.result()
        self._purged_leases.update(dict.fromkeys(request.lease_ids))
        while len(self._purged_leases) > _MAX_PURGED_LEASES:
            self._purged_leases.popitem(last=False)
        # Shielded: a caller that gives up must not leave half of a tenant behind.
        purging = asyncio.shield(engine.purge(request.tenant, request.scope_id))
        try:
            num_blocks = await purging
        except Refusal as refusal:
            await abort(context, refusal)
        await wait_for(outbox.flush(request.tenant), _PURGE_WAIT_SECONDS)
        return pb.EraseResponse(num_tokens=num_blocks * engine.block_size)

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        if not self._loading.done():
            return pb.ReportResponse()
        return await reports.report(self._loading.result().engine, request.tenants)

    async def Compare(self, request: pb.CompareRequest, context: Context) -> pb.CompareResponse:
        if not self._loading.done():
            return pb.CompareResponse()
        engine, outbox = self._loading.result()
        try:
            return await reports.compare(engine, outbox, self._link, request.tenants)
        except Refusal as refusal:
            await abort(context, refusal)

    def _check(self, spec: pb.RunRequest) -> None:
        """Raises Refusal if this worker takes no requests now, or must not take this one."""
        if self.problem:
            raise Refusal(Kind.UNAVAILABLE, self.problem)
        if spec.worker_id != self._worker_id:
            raise Refusal(Kind.UNAVAILABLE, "another worker has its address now")
        if self.purges.has_missed_a_purge(spec.gateway_id):
            raise Refusal(Kind.UNAVAILABLE, "the gateway has missed a purge")
        if spec.lease_id in self._purged_leases or self.quotas.is_deleted(spec.tenant):
            raise refusals.purged()

    async def _generate(self, spec: pb.RunRequest, context: Context) -> None:
        """Submits a request to the engine, sends its tokens, and ends it whatever happens.

        This must not be a generator. grpc.aio closes generators late, and the request's blocks
        would stay referenced until then.
        """
        engine, outbox = self._loading.result()
        self._known_tenants.add(spec.tenant)
        known = restore_omitted(engine, spec, self._requests) if spec.HasField("omitted") else ()
        request = Request(spec, engine.block_size, known)
        self._requests.add(request)
        try:
            engine.submit(request)
            if isinstance(context, MultiplexedContext):
                context.on_update(partial(apply_update, engine, request))
            await ResponseStream(request, outbox, context).send_all()
        finally:
            self._requests.remove(request)
            engine.end(request)
            keep_tokens(engine, request)
            self._trace_and_log(request)

    def _trace_and_log(self, request: Request) -> None:
        if tracing.is_on() and request.spec.trace:
            spans.record_stages(request, self._worker_id)
        log.debug(
            "ran",
            request_id=request.spec.request_id,
            tenant=request.tenant,
            cached_tokens=request.cached_tokens,
            completion_tokens=len(request.logprobs),
        )

    async def _update_tenants(self, changes: QuotaChanges) -> None:
        """Passes changed quotas to the engine, except the deletion of a tenant that it never saw.

        A new worker hears of every past deletion, and a purge for each would cost a step.
        """
        engine, _ = await asyncio.shield(self._loading)
        known = self._known_tenants
        relevant = {tenant: quota for tenant, quota in changes.items() if quota or tenant in known}
        known.update(relevant)
        await engine.update_tenants(relevant)
