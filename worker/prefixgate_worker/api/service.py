"""The worker's gRPC handlers."""

import asyncio
import secrets
import time
from collections import OrderedDict

import grpc
import structlog

from prefixgate.internal.rpc.calls import Context, Refusal, abort
from prefixgate.internal.runtime.serving import background, wait_for
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.internal.v1 import worker_pb2_grpc
from prefixgate_worker.api import reports
from prefixgate_worker.engine import erasure
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.engine.public_prefixes import PublicPrefixes
from prefixgate_worker.index_sync.link import Link
from prefixgate_worker.request import Request

_PUBLISH_WAIT_SECONDS = 0.25
_LAST_TOKENS_WAIT_SECONDS = 0.02  # They share the last message unless the index is slower.
_WATCH_POLL_SECONDS = 0.1
_HEARTBEAT_SECONDS = 1.0
_MAX_PURGED_RUNS = 10_000

log = structlog.get_logger()


def new_worker_id() -> str:
    """Names the pool too, so the index's entries from before a restart can never match."""
    return secrets.token_hex(8)


class WorkerService(worker_pb2_grpc.WorkerServiceServicer):
    """Listens before the model has loaded, so that a purge need not wait for that."""

    def __init__(self, worker_id: str, link: Link) -> None:
        self.engine: Engine | None = None
        self.tokenizer_fingerprint = ""
        self.problem = "loading the model"
        self.num_streams = 0
        self._worker_id = worker_id
        self._link = link
        self._purged_runs: OrderedDict[bytes, None] = OrderedDict()

    async def Run(self, spec: pb.RunRequest, context: Context) -> None:  # type: ignore[override]
        engine = self.engine
        if engine is None or self.problem:
            await context.abort(grpc.StatusCode.UNAVAILABLE, self.problem)
        if spec.lease_id in self._purged_runs:
            await abort(context, erasure.purged())
        request = Request(spec, engine.block_size)
        self.num_streams += 1
        # Not a generator: grpc.aio closes those late, and the blocks would stay referenced.
        try:
            engine.submit(request)
            await _stream(engine, request, context)
        except Refusal as refusal:
            await abort(context, refusal)
        finally:
            self.num_streams -= 1
            engine.end(request)
            log.debug(
                "ran",
                request_id=spec.request_id,
                tenant=spec.tenant,
                cached_tokens=request.cached_tokens,
                completion_tokens=len(request.logprobs),
            )

    async def Watch(self, request: pb.WatchRequest, context: Context) -> None:  # type: ignore[override]
        while (engine := self.engine) is None:
            await context.write(pb.WatchResponse(worker_id=self._worker_id, problem=self.problem))
            await asyncio.sleep(_WATCH_POLL_SECONDS)
        public = PublicPrefixes(engine, request.public_prefixes)
        previous, sent_at = None, 0.0
        async with background(public.hold()):
            while True:
                others = (r for r in engine.requests() if r.spec.gateway_id != request.gateway_id)
                status = pb.WatchResponse(
                    worker_id=self._worker_id,
                    problem=self.problem,
                    block_size=engine.block_size,
                    context_tokens=engine.context_tokens,
                    tokenizer_fingerprint=self.tokenizer_fingerprint,
                    weights_fingerprint=engine.runner.fingerprint,
                    load_tokens=sum(each.load for each in others),
                    public_state=public.state,
                )
                if status != previous or time.monotonic() - sent_at >= _HEARTBEAT_SECONDS:
                    previous, sent_at = status, time.monotonic()
                    await context.write(status)
                await asyncio.sleep(_WATCH_POLL_SECONDS)

    async def Erase(self, request: pb.EraseRequest, context: Context) -> pb.EraseResponse:
        if self.engine is None:
            return pb.EraseResponse()
        self._purged_runs.update(dict.fromkeys(request.lease_ids))
        while len(self._purged_runs) > _MAX_PURGED_RUNS:
            self._purged_runs.popitem(last=False)
        # Shielded: a caller that gives up must not leave half of a tenant behind.
        purging = erasure.purge(self.engine, request.tenant, request.scope_id)
        return pb.EraseResponse(num_tokens=await asyncio.shield(purging) * self.engine.block_size)

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportResponse:
        if self.engine is None:
            return pb.ReportResponse()
        return reports.report(self.engine, list(request.tenants))

    async def Compare(self, request: pb.CompareRequest, context: Context) -> pb.CompareResponse:
        if self.engine is None:
            return pb.CompareResponse()
        try:
            return await reports.compare(self.engine, request.tenants, self._link.inspect)
        except Refusal as refusal:
            await abort(context, refusal)


async def _stream(engine: Engine, request: Request, context: Context) -> None:
    """Sends tokens as they come. The engine never waits, so a slow reader holds no blocks."""
    num_sent = 0

    def news() -> pb.RunResponse:
        nonlocal num_sent
        start, num_sent = num_sent, len(request.logprobs)
        return pb.RunResponse(
            token_ids=request.tokens[request.num_input + start :],
            logprobs=request.logprobs[start:],
            cached_tokens=request.cached_tokens or 0,
            miss_reason=request.miss_reason,
        )

    while True:
        await request.changed.wait()
        request.changed.clear()
        if request.done:
            break
        await context.write(news())
    if request.refusal:
        raise request.refusal
    if request.has_listed:
        # The last message waits for the index, so that a chat's next turn hits.
        published = engine.outbox.flush(request.tenant)
        if not await wait_for(published, _LAST_TOKENS_WAIT_SECONDS):
            await context.write(news())
            await wait_for(published, _PUBLISH_WAIT_SECONDS)
    last = news()
    last.finish_reason = request.finish_reason
    await context.write(last)
