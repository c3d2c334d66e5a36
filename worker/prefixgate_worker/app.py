"""Starts and stops a worker."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor

import grpc
import structlog

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.settings import WorkerSettings
from prefixgate.internal.config.tenants import TenantsFile
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.rpc.grpc_server import internal_server
from prefixgate.internal.rpc.multiplex import serve_multiplexed
from prefixgate.internal.runtime.http_server import metrics_listener
from prefixgate.internal.runtime.serving import Health, background
from prefixgate.internal.runtime.telemetry import new_registry
from prefixgate.internal.store.store import Store
from prefixgate.internal.v1 import worker_pb2, worker_pb2_grpc
from prefixgate_worker.api.metrics import EngineCollector, name_the_model
from prefixgate_worker.api.service import Loaded, WorkerService, declaration, new_worker_id
from prefixgate_worker.engine import erasure
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.grammars.grammars import Grammars
from prefixgate_worker.index_sync.link import Link
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.model_free import ModelFreeRunner
from prefixgate_worker.runner import Runner
from prefixgate_worker.store.tier import Storage

_MODEL_FREE_BLOCKS = 4096
_FIRST_SYNC_SECONDS = 1.0

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def run_worker(settings: WorkerSettings) -> AsyncIterator[Loaded]:
    """Serves during the block, and drains on leaving it."""
    tenants = TenantsFile(settings.tenants)
    worker_id = new_worker_id()
    link = Link(settings.cache_addresses, Dialer(settings), worker_id)
    loop = asyncio.get_running_loop()
    loading: asyncio.Future[Loaded] = loop.create_future()
    declared = declaration(settings.model, settings.model_name)
    location = settings.kv_store
    storage = Storage(Store(location), link.record, settings) if location else None
    service = WorkerService(worker_id, declared, link, loading, has_store=bool(storage))
    registry = new_registry()
    name_the_model(registry, settings.model_name or settings.model)
    server = internal_server(settings)
    worker_pb2_grpc.add_WorkerServiceServicer_to_server(service, server)
    serve_multiplexed(server, worker_pb2.RunRequest, service.Run)
    health = Health(server)
    await health.set(False)

    async with contextlib.AsyncExitStack() as stack:
        # The model has one thread to itself, so its kernels' thread pool is made once.
        model_thread = ThreadPoolExecutor(1, "model")
        stack.callback(model_thread.shutdown, wait=False)
        await server.start()
        stack.push_async_callback(server.stop, None)
        await stack.enter_async_context(
            metrics_listener(registry, lambda: not service.problem, settings)
        )

        runner, checkpoint, fingerprint = await loop.run_in_executor(model_thread, _load, settings)
        grammars = Grammars(checkpoint, runner.vocab_size)
        stack.callback(grammars.close)
        if not settings.model_free:
            await grammars.preload()
        instant = settings.model_free and not settings.model_free_step_seconds
        engine = Engine(
            runner,
            settings.block_size,
            settings,
            executor=None if instant else model_thread,
            grammars=grammars,
            storage=storage,
            max_tenant_labels=settings.max_tenant_labels,
        )
        outbox = Outbox(engine.kv)
        await erasure.set_tenants(engine, tenants.current.tenants)
        registry.register(EngineCollector(engine, outbox))
        await stack.enter_async_context(
            background(
                engine.run(),
                link.run(outbox),
                erasure.sweep_periodically(engine),
                _follow_tenants(engine, tenants),
                *([engine.store.run()] if engine.store else []),
            )
        )
        await _until(lambda: outbox.connected, _FIRST_SYNC_SECONDS)
        loading.set_result(Loaded(engine, outbox, fingerprint))
        await health.set(True)
        log.info(
            "ready",
            worker_id=worker_id,
            kv_blocks=runner.num_blocks,
            speculative_tokens=engine.max_drafted,
        )

        yield loading.result()

        service.drain()
        await health.set(False)
        await _until(lambda: not service.num_streams, settings.drain_seconds)
        # Gateways resume what is left on another worker.
        for request in engine.requests():
            engine.end(request, Refusal(grpc.StatusCode.UNAVAILABLE, "draining"))
        if store := engine.store:  # It still listens, so that a purge reaches these writes.
            await _until(lambda: not store.writer.num_pending, settings.drain_seconds)
        await server.stop(grace=0.1)


def _load(settings: WorkerSettings) -> tuple[Runner, Checkpoint, str]:
    log.info("loading the model", model=settings.model)
    checkpoint = Checkpoint.find(settings.model, settings.revision, weights=not settings.model_free)
    runner: Runner
    if settings.model_free:
        runner = ModelFreeRunner(
            settings.kv_blocks or _MODEL_FREE_BLOCKS,
            settings.block_size,
            checkpoint.vocab_size(),
            settings.model_free_step_seconds,
            settings.kv_host_bytes or 0,
        )
    else:
        from prefixgate_worker.model.load import load_runner

        runner = load_runner(
            checkpoint,
            block_size=settings.block_size,
            num_blocks=settings.kv_blocks,
            host_bytes=settings.kv_host_bytes or 0,
            device=settings.device,
            dtype=settings.dtype,
            kv_dtype=settings.kv_dtype,
            exact=settings.exact,
            decoder=settings.decoder,
            memory_fraction=settings.kv_memory_fraction,
            threads=settings.threads,
            colocated=settings.colocated_workers,
        )
    return runner, checkpoint, checkpoint.tokenizer_fingerprint()


async def _follow_tenants(engine: Engine, tenants: TenantsFile) -> None:
    async for edit in tenants.edits():
        if isinstance(edit, ConfigError):
            log.error("tenants file rejected", error=str(edit))
        else:
            await erasure.set_tenants(engine, edit.tenants)


async def _until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(0.02)
