"""Starts and stops a worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import structlog

from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.rpc.grpc_server import internal_server
from prefixgate.internal.rpc.multiplex import serve_multiplexed
from prefixgate.internal.rpc.protocol import PROTOCOL, RELEASE
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime.http_server import metrics_listener
from prefixgate.internal.runtime.serving import Health, background
from prefixgate.internal.runtime.telemetry import log_rejected_file, new_registry
from prefixgate.internal.runtime.tenants_secret import open_tenants
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.internal.v1 import worker_pb2_grpc
from prefixgate_worker.api.metrics import EngineCollector, name_the_model
from prefixgate_worker.api.service import Loaded, WorkerService, new_worker_id
from prefixgate_worker.index_sync.link import Link
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.serving import ServingEngine

_FIRST_SYNC_SECONDS = 1.0

Opening = contextlib.AbstractAsyncContextManager[ServingEngine]

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def run_worker(settings: WorkerSettings) -> AsyncIterator[Loaded]:
    """Serves during the block, and drains on leaving it."""
    tenants = open_tenants(settings.tenants, settings.tenants_secret)
    worker_id = new_worker_id()
    link = Link(settings.cache_addresses, Dialer(settings), worker_id)
    loading: asyncio.Future[Loaded] = asyncio.get_running_loop().create_future()
    opening, loading_status = _engine(settings, link)
    loading_status.worker_id = worker_id
    loading_status.declaration.protocol = PROTOCOL
    loading_status.declaration.version = RELEASE
    loading_status.declaration.model = settings.model
    loading_status.declaration.model_name = settings.model_name or ""
    service = WorkerService(loading_status, link, loading)
    registry = new_registry()
    name_the_model(registry, settings.served_name)
    server = internal_server(settings)
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(service, server)
    serve_multiplexed(server, pb.RunRequest, service.Run)
    service.quotas.add_to(server)
    service.purges.add_to(server)
    health = Health(server)
    await health.set(False)

    async with contextlib.AsyncExitStack() as stack:
        await server.start()
        stack.push_async_callback(server.stop, None)
        await stack.enter_async_context(
            metrics_listener(registry, lambda: not service.problem, settings)
        )
        engine = await stack.enter_async_context(opening)
        outbox = Outbox(engine.cache)
        await engine.update_tenants(tenants.current.by_full_name())
        registry.register(EngineCollector(engine, outbox))
        await stack.enter_async_context(
            background(link.run(outbox), tenants.follow(engine.update_tenants, log_rejected_file))
        )
        await _until(lambda: outbox.connected, _FIRST_SYNC_SECONDS)
        loading.set_result(Loaded(engine, outbox))
        await health.set(True)
        log.info("ready", worker_id=worker_id)

        yield loading.result()

        service.drain()
        await health.set(False)
        await _until(lambda: not service.num_streams, settings.drain_seconds)
        # Gateways resume what is left on another worker.
        for request in engine.requests():
            engine.end(request, Refusal(Kind.UNAVAILABLE, "draining"))
        # It still listens, so that a purge reaches these writes.
        await _until(lambda: not engine.is_saving(), settings.drain_seconds)
        await server.stop(grace=0.1)


def _engine(settings: WorkerSettings, link: Link) -> tuple[Opening, pb.WatchResponse]:
    """Also returns what to tell gateways until it is open. Each kind has its own libraries."""
    store = pb.Store() if settings.kv_store else None
    if settings.vllm_url:
        from prefixgate_worker.vllm.engine import CAPABILITIES as VLLM_CAPABILITIES
        from prefixgate_worker.vllm.start import open_vllm

        declared = pb.Declaration(capabilities=VLLM_CAPABILITIES)
        status = pb.WatchResponse(problem="waiting for vLLM", declaration=declared, store=store)
        return open_vllm(settings, link, status.declaration), status

    from prefixgate_worker.engine.native import CAPABILITIES, open_engine

    return open_engine(settings, link), pb.WatchResponse(
        problem="loading the model",
        declaration=pb.Declaration(capabilities=CAPABILITIES),
        store=store,
    )


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
