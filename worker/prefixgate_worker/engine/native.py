"""Starts the native engine, and presents it to the worker's API as a `ServingEngine`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager

import structlog
from prometheus_client import Metric

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.quotas import QuotaChanges
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.v1.gateway_pb2 import CacheStatus
from prefixgate_worker import public_prefixes
from prefixgate_worker.engine import erasure, metrics, status
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.grammars.grammars import COMPILING_BYTES, Grammars
from prefixgate_worker.index_sync.link import Link
from prefixgate_worker.model import host
from prefixgate_worker.model_free import ModelFreeRunner
from prefixgate_worker.request import Request
from prefixgate_worker.runner import Runner
from prefixgate_worker.serving import HeldPrefixes, Occupancy
from prefixgate_worker.store.tier import open_storage

CAPABILITIES = [
    pb.CAPABILITY_ERASE,
    pb.CAPABILITY_PIN,
    pb.CAPABILITY_SHARED_INSTRUCTIONS,
    pb.CAPABILITY_QUOTAS,
    pb.CAPABILITY_PUBLIC_PREFIXES,
    pb.CAPABILITY_RESUME,
    pb.CAPABILITY_PENALTIES,
    pb.CAPABILITY_TOP_LOGPROBS,
    pb.CAPABILITY_GRAMMARS,
]
_MODEL_FREE_BLOCKS = 4096
_TORCH_BYTES = 320 << 20  # what importing it takes, in its build for CUDA

log = structlog.get_logger()


class NativeEngine:
    problem = ""  # The only possible problem is a lost device, and then the worker exits.

    def __init__(self, engine: Engine, tokenizer_fingerprint: str) -> None:
        self.engine = engine
        self.cache, self.stats, self.block_size = engine.kv.cache, engine.stats, engine.block_size
        self._tokenizer_fingerprint = tokenizer_fingerprint

    def status(self) -> pb.WatchResponse:
        response = pb.WatchResponse(
            block_size=self.block_size,
            context_tokens=self.engine.context_tokens,
            tokenizer_fingerprint=self._tokenizer_fingerprint,
            weights_fingerprint=self.engine.runner.fingerprint,
            uses_snapshots=any(self.engine.runner.state_shape),
        )
        if store := self.engine.store:
            response.store.fingerprint = store.fingerprint
            response.store.is_slow = store.speeds.is_slow
        return response

    def capabilities(self) -> list["pb.Capability.ValueType"]:
        return CAPABILITIES

    def requests(self) -> list[Request]:
        return self.engine.requests()

    def submit(self, request: Request) -> None:
        self.engine.submit(request)

    def end(self, request: Request, refusal: Refusal | None = None) -> None:
        self.engine.end(request, refusal)

    def resume(self, request: Request) -> None:
        self.engine.wake()

    async def purge(self, tenant: str, scope_id: bytes) -> int:
        return await erasure.purge(self.engine, tenant, scope_id)

    async def update_tenants(self, changes: QuotaChanges) -> None:
        await erasure.update_tenants(self.engine, changes)

    def holding(self, watch: pb.WatchRequest) -> AbstractAsyncContextManager[HeldPrefixes]:
        return public_prefixes.holding(self, watch, self.engine.runner.state_shape)

    def is_saving(self) -> bool:
        return bool(self.engine.store and self.engine.store.writer.num_pending)

    async def refresh(self, tenants: Sequence[str], *, counts_leaks: bool = False) -> None:
        """The pool is in this process, so every report is current."""

    def occupancy(self) -> Occupancy:
        return status.occupancy(self.engine)

    def cache_status(self, tenant: str) -> CacheStatus:
        return status.cache_status(self.engine, tenant)

    def held_tokens(self) -> dict[str, int]:
        held = self.stats.held_tokens_by_label(self.cache.pool, self.block_size)
        return {label: tokens // self.engine.kv.width for label, tokens in held.items()}

    def num_leaked(self) -> int:
        return status.num_leaked(self.engine)

    def metrics(self) -> Iterator[Metric]:
        return metrics.collect(self.engine)


@contextlib.asynccontextmanager
async def open_engine(settings: WorkerSettings, link: Link) -> AsyncIterator[NativeEngine]:
    """Loads the model, and runs the engine until the `async with` statement ends."""
    storage = await open_storage(settings, link.record)
    async with contextlib.AsyncExitStack() as stack:
        # The model has one thread to itself, so its kernels' thread pool is made once.
        model_thread = ThreadPoolExecutor(1, "model")
        stack.callback(model_thread.shutdown, wait=False)
        loop = asyncio.get_running_loop()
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
        if engine.store:
            buffers = engine.store.block_buffers
            await loop.run_in_executor(model_thread, runner.register_buffers, buffers)
        jobs = [engine.run(), erasure.sweep_periodically(engine)]
        if host.has_own_memory_limit():
            jobs.append(grammars.guard_memory(host.free_memory_bytes))
        async with background(*jobs, *([engine.store.run()] if engine.store else [])):
            log.info(
                "loaded",
                kv_blocks=runner.num_blocks // engine.kv.width,
                snapshot_tokens=engine.kv.quotas.tokens_in(runner.state_shape.state_pages),
                speculative_tokens=engine.max_drafted,
            )
            yield NativeEngine(engine, fingerprint)


def _load(settings: WorkerSettings) -> tuple[Runner, Checkpoint, str]:
    """Returns the runner, its checkpoint and the fingerprint of its tokenizer."""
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
        host.require_memory({"torch, before it loads any weights": _TORCH_BYTES})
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
            step_tokens=settings.step_tokens,
            max_running=settings.max_running_requests,
            speculative_tokens=settings.speculative_tokens or 0,
            schema_bytes=COMPILING_BYTES,
            store_buffer_bytes=settings.kv_store_buffer_bytes if settings.kv_store else 0,
            colocated=settings.colocated(),
        )
    return runner, checkpoint, checkpoint.tokenizer_fingerprint()
