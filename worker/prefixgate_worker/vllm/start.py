"""Waits for vLLM and checks it: at the worker's start, and again after each outage."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from hashlib import blake2b

import structlog

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.models import DEFAULT_BLOCK_SIZE
from prefixgate.internal.config.vllm import is_local
from prefixgate.internal.runtime.log_events import LogEvent
from prefixgate.internal.runtime.outage import Outage
from prefixgate.internal.runtime.serving import background, wait_for
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_worker.grammars.grammars import Grammars
from prefixgate_worker.index_sync.link import Link
from prefixgate_worker.store.tier import open_storage
from prefixgate_worker.vllm import survey
from prefixgate_worker.vllm.client import Absent, Client, InUse, Refused, Unavailable
from prefixgate_worker.vllm.engine import VllmEngine
from prefixgate_worker.vllm.session.engine import SessionEngine
from prefixgate_worker.vllm.stock.engine import StockEngine

HEALTH_SECONDS = 1.0
_RETRY_SECONDS = 0.25

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def open_vllm(
    settings: WorkerSettings, link: Link, declared: pb.Declaration
) -> AsyncIterator[VllmEngine]:
    """Raises ConfigError, then or later, for a vLLM that must be started otherwise.

    `declared` is what gateways are told until the engine is open.
    """
    url, endpoint = settings.vllm_url or "", settings.vllm_events
    for address in filter(None, (url, endpoint)):
        if not is_local(address):
            risk = "whoever reaches it can read prompts, or go round the tenants' limits"
            log.warning(
                LogEvent.VLLM_NOT_ON_LOOPBACK,
                model=settings.served_name,
                error=f"{address} is not on loopback: {risk}",
            )
    find = partial(Checkpoint.find, settings.model, settings.revision, weights=False)
    checkpoint = await asyncio.to_thread(find)
    vocab_size = await asyncio.to_thread(checkpoint.vocab_size)
    async with contextlib.AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client(url, settings.vllm_api_key))
        grammars = Grammars(checkpoint, vocab_size)
        stack.callback(grammars.close)
        server = await _find(client, settings, declared)
        if settings.block_size not in (DEFAULT_BLOCK_SIZE, server.block_size):
            raise survey.other_block_size(url, server.block_size, settings.block_size)
        engine: VllmEngine
        if server.has_plugin:
            storage = await open_storage(settings, link.record)
            engine = SessionEngine(client, server, grammars, vocab_size, settings, storage)
        else:
            engine = StockEngine(client, server, checkpoint, grammars, vocab_size, settings)
        check = partial(_check, engine, client, settings, checkpoint, grammars)
        is_ready = asyncio.Event()
        async with background(engine.do_chores(), _supervise(engine, client, check, is_ready)):
            await is_ready.wait()
            yield engine


async def _find(
    client: Client, settings: WorkerSettings, declared: pb.Declaration
) -> survey.Server:
    """Waits for vLLM's first answer. A large model takes many minutes to load."""
    outage = Outage()
    while True:
        try:
            return await survey.describe(client, settings.model, settings.model_name)
        except Unavailable as error:
            if isinstance(error, Absent) and pb.CAPABILITY_ERASE not in declared.capabilities:
                # No server holds an earlier worker's KV, so a purge has nothing to erase.
                declared.capabilities.append(pb.CAPABILITY_ERASE)
            await _wait(outage, error)


async def _check(
    engine: VllmEngine,
    client: Client,
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    grammars: Grammars,
) -> None:
    server = await survey.describe(client, settings.model, settings.model_name)
    if server.block_size != engine.block_size:
        raise ConfigError(f"vLLM at {client.url} is back with blocks of {server.block_size} tokens")
    if server.has_plugin != engine.server.has_plugin:
        change = "with" if server.has_plugin else "without"
        raise ConfigError(f"vLLM at {client.url} is back {change} the plug-in")
    if vocabulary := await grammars.preload():
        await survey.check_tokenizer(client, server, vocabulary)
    follows = vocabulary and await survey.follows_grammars(client, server, vocabulary)
    if vocabulary and not follows:
        problem = f"schemas and required calls will be refused; {survey.GRAMMAR_ADVICE}"
        log.warning(LogEvent.SCHEMAS_REFUSED, model=settings.served_name, error=problem)
    engine.server, engine.follows_grammars = server, bool(follows)
    engine.eos_ids = frozenset(vocabulary.eos_tokens if vocabulary else ())
    engine.cache.resize(server.num_blocks)
    # vLLM does not tell its weights. This keeps its answers apart from a native worker's, at least.
    told = repr((checkpoint.read_json("config.json"), settings.revision, server.kv_dtype))
    engine.described = pb.WatchResponse(
        block_size=server.block_size,
        context_tokens=server.context_tokens,
        tokenizer_fingerprint=await asyncio.to_thread(checkpoint.tokenizer_fingerprint),
        weights_fingerprint=f"vllm-{blake2b(told.encode(), digest_size=6).hexdigest()}",
        weights_probe=await survey.weights_probe(client, server),
    )
    log.info("vLLM found", url=client.url, **server._asdict())


async def _supervise(
    engine: VllmEngine,
    client: Client,
    check: Callable[[], Awaitable[None]],
    is_ready: asyncio.Event,
) -> None:
    """Keeps the engine connected whenever vLLM is available and passes `check`."""
    outage, is_in_use = Outage(), False
    while True:
        was_serving = False
        try:
            if not is_in_use:  # Each check runs the model, at the other worker's cost.
                await check()
            async with engine.connected():
                engine.problem, was_serving = "", True
                is_ready.set()
                outage.end()
                try:
                    await _watch(engine, client)
                finally:
                    engine.lose_vllm()
        except* Unavailable as errors:  # A lost session fails each call that is under way.
            error = _first(errors)
            if was_serving:
                log.warning("vLLM away", error=str(error))
            is_in_use = isinstance(error, InUse)
            await _wait(outage, error)


async def _watch(engine: VllmEngine, client: Client) -> None:
    """Raises Unavailable when vLLM fails its health check."""
    while True:
        await wait_for(engine.suspects, HEALTH_SECONDS)
        engine.suspects.clear()
        try:
            await client.fetch("/health")
        except Refused as error:
            raise Unavailable(str(error)) from None


def _first(errors: ExceptionGroup[Unavailable]) -> Unavailable:
    error = errors.exceptions[0]
    return error if isinstance(error, Unavailable) else _first(error)


async def _wait(outage: Outage, error: Unavailable) -> None:
    if outage.is_news(str(error)):
        log.info("waiting for vLLM", error=str(error))
    await asyncio.sleep(_RETRY_SECONDS)
