"""Waits for vLLM and checks it: at the worker's start, and again after each outage."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from hashlib import blake2b
from typing import TypeVar

import structlog

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.models import DEFAULT_BLOCK_SIZE
from prefixgate.internal.config.vllm import is_local
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime.log_events import LogEvent
from prefixgate.internal.runtime.outage import Outage
from prefixgate.internal.runtime.serving import background, wait_for
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_worker.grammars.grammars import Grammars
from prefixgate_worker.vllm import survey
from prefixgate_worker.vllm.client import Client, Refused, Unavailable
from prefixgate_worker.vllm.engine import VllmEngine
from prefixgate_worker.vllm.stock import events
from prefixgate_worker.vllm.stock.relay import Relay
from prefixgate_worker.vllm.stock.tracking import Following

HEALTH_SECONDS = 1.0
_RETRY_SECONDS = 0.25

Result = TypeVar("Result")

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def open_vllm(settings: WorkerSettings) -> AsyncIterator[VllmEngine]:
    """Raises ConfigError, then or later, for a vLLM that must be started otherwise."""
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
        server = await _patiently(
            partial(survey.describe, client, settings.model, settings.model_name)
        )
        if settings.block_size not in (DEFAULT_BLOCK_SIZE, server.block_size):
            raise survey.other_block_size(url, server.block_size, settings.block_size)
        relay = Relay(client, server, settings)
        if endpoint and isinstance(relay.tracker, Following):
            socket = stack.enter_context(events.subscribe(endpoint, url))
            await stack.enter_async_context(background(relay.tracker.run(events.read(socket))))
        engine = VllmEngine(relay, grammars, vocab_size, settings)
        check = partial(_check, engine, client, settings, checkpoint, grammars)
        await _patiently(check)
        async with background(engine.sweep_periodically(), _watch(engine, client, check)):
            yield engine


async def _check(
    engine: VllmEngine,
    client: Client,
    settings: WorkerSettings,
    checkpoint: Checkpoint,
    grammars: Grammars,
) -> None:
    relay = engine.relay
    server = await survey.describe(client, settings.model, settings.model_name)
    if server.block_size != engine.block_size:
        raise ConfigError(f"vLLM at {client.url} is back with blocks of {server.block_size} tokens")
    if vocabulary := await grammars.preload():
        await survey.check_tokenizer(client, server, vocabulary)
    await survey.check_caching(client, server)
    probe = partial(survey.probe, client, server)
    if isinstance(relay.tracker, Following) and not await relay.tracker.tune_in(probe):
        config = f'"enable_kv_cache_events": true, "endpoint": "{settings.vllm_events}"'
        raise ConfigError(
            f"vLLM at {client.url} sends no events of {server.block_size}-token blocks to this "
            f"worker; start it with --kv-events-config '{{{config}}}', or leave out --vllm-events"
        )
    follows = vocabulary and await survey.follows_grammars(client, server, vocabulary)
    if vocabulary and not follows:
        problem = f"schemas and required calls will be refused; {survey.GRAMMAR_ADVICE}"
        log.warning(LogEvent.SCHEMAS_REFUSED, model=settings.served_name, error=problem)
    relay.server, engine.follows_grammars = server, bool(follows)
    engine.eos_ids = frozenset(vocabulary.eos_tokens if vocabulary else ())
    relay.tracker.resumes_anywhere = survey.resumes_anywhere(server, checkpoint)
    relay.mirror.resize(server.num_blocks)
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


async def _watch(engine: VllmEngine, client: Client, check: Callable[[], Awaitable[None]]) -> None:
    while True:
        await wait_for(engine.suspects, HEALTH_SECONDS)
        engine.suspects.clear()
        try:
            await client.fetch("/health")
        except (Unavailable, Refused) as error:
            log.warning("vLLM away", error=str(error))
            engine.problem = "vLLM is away"
            for request in engine.requests():  # Gateways send them to another worker.
                engine.end(request, Refusal(Kind.UNAVAILABLE, engine.problem))
            engine.relay.tracker.reset("away")
            await _patiently(check)
            engine.problem = ""


async def _patiently(attempt: Callable[[], Awaitable[Result]]) -> Result:
    """A large model takes many minutes to load."""
    outage = Outage()
    while True:
        try:
            return await attempt()
        except Unavailable as error:
            if outage.is_news(str(error)):
                log.info("waiting for vLLM", error=str(error))
            await asyncio.sleep(_RETRY_SECONDS)
