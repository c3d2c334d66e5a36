"""Sends a request to vLLM once it is admitted, and counts the tokens that vLLM reused.

vLLM tells how many tokens it reused only after an answer's last. Until then, and for an answer that
is cut short, the count is the mirror's.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from prefixgate.internal.rpc import refusals
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.v1 import gateway_pb2 as public
from prefixgate_worker.kv.miss_reasons import MissMemory
from prefixgate_worker.policy.blocks import Block
from prefixgate_worker.policy.events import Dropped
from prefixgate_worker.request import Request, State
from prefixgate_worker.stats import Stats
from prefixgate_worker.vllm import completion
from prefixgate_worker.vllm.client import Choice, Chunk, Client, Failed, Refused, Unavailable
from prefixgate_worker.vllm.mirror import Mirror
from prefixgate_worker.vllm.salts import Salts, namespace_of
from prefixgate_worker.vllm.stock.admission import MIN_BUDGET, Admission
from prefixgate_worker.vllm.stock.tracking import Following, Guessing, Tracker
from prefixgate_worker.vllm.survey import Server

REFUSAL_SECONDS = 0.25  # vLLM refuses some requests only once their stream has begun.
PAUSE_SECONDS = 0.25  # A shorter pause is not worth a second completion.
_REPORT_REUSED = {"vllm_xargs": {"kv_cache_report_mode": "full"}}


class Relay:
    def __init__(self, client: Client, server: Server, settings: WorkerSettings) -> None:
        self.server = server
        self.weights: dict[str, float] = {}  # by tenant
        self.stats = Stats(settings.max_tenant_labels)
        self.mirror = mirror = Mirror(server.num_blocks)
        self.admission = Admission(
            settings.max_running_requests, settings.step_tokens, self._weight, self._uncached
        )
        self._client = client
        self._salts = Salts(server.num_blocks)  # No more scopes than that can have blocks.
        self._misses = MissMemory(mirror.clock)
        self._events = mirror.events.subscribe()
        self._reused: dict[Request, list[int]] = {}  # for those that vLLM has taken up
        self._paused: dict[Request, asyncio.Event] = {}  # for those that have left it to wait
        self.tracker: Tracker = Guessing(mirror)
        if settings.vllm_events:
            self.tracker = Following(mirror, self._salts, server.block_size)

    async def run(self, request: Request) -> None:
        """Raises Refusal or Unavailable. Whatever happens, follow it with `end`.

        vLLM cannot pause. So an answer that stays paused leaves vLLM, and comes back as a longer
        prompt when the gateway allows more tokens.
        """
        await self.admission.join(request).wait()
        request.prefill_at = time.monotonic()
        self.mirror.use(request, self._match(request))
        salt = self._salts.salt(namespace_of(request))
        await self._complete(request, salt)
        while not request.finish_reason:
            self.admission.leave(request)
            request.state = State.WAITING
            resumed = self._paused[request] = asyncio.Event()
            if request.is_paused:
                await resumed.wait()
            await self.admission.join(request).wait()
            await self._complete(request, salt)
        self.tracker.computed(request)
        await self.tracker.settled(request)

    def resume(self, request: Request) -> None:
        if request in self._paused and not request.is_paused:
            self._paused[request].set()

    async def _complete(self, request: Request, salt: str) -> None:
        """Runs one completion, until the answer has ended or has been paused for too long."""
        body = completion.body_for(request, self.server.model, salt, self.server.context_tokens)
        if request.caches and self.tracker.wants_reports:
            body |= _REPORT_REUSED
        try:
            async with self._client.complete(body) as chunks:
                await self._read(request, chunks)
        except (Refused, Unavailable) as error:
            if not request.logprobs:
                request.num_reached = 0  # Nothing shows that vLLM has computed any of it.
            if isinstance(error, Refused):
                self._reused.pop(request, None)
                raise completion.refusal_for(error, salt) from None
            if not isinstance(error, Failed):
                raise
            with contextlib.suppress(Refused):
                await self._client.fetch("/health")
            raise refusals.model_failed() from None  # Another server would fail in the same way.

    async def _read(self, request: Request, chunks: AsyncIterator[Chunk]) -> None:
        is_continuation, is_prefilled = bool(request.logprobs), False
        if not is_continuation:
            self._expect(request)
        unpaused_at = time.monotonic()
        async for chunk in chunks:
            for choice in chunk.choices:
                self._take(request, choice)
                if choice.token_ids and not is_prefilled:
                    is_prefilled = True
                    self._prefilled(request)
            details = chunk.usage and chunk.usage.prompt_tokens_details
            if details and not is_continuation:
                self._correct(request, details.cached_tokens)
            if request.finish_reason or not (request.is_paused and completion.can_pause(request)):
                unpaused_at = time.monotonic()
            elif time.monotonic() - unpaused_at > PAUSE_SECONDS:
                return
        if not request.finish_reason:
            raise Unavailable("its answer broke off")

    def end(self, request: Request) -> None:
        self.admission.leave(request)
        self._paused.pop(request, None)
        if (reused := self._reused.pop(request, None)) is not None:
            self.stats.admitted(request, reused, 0)
            self.stats.ended(request)
            self.stats.computed_tokens += max(
                0, request.num_computed - (request.cached_tokens or 0)
            )
        self.mirror.free(request)

    def purge(self, tenant: str, scope_id: bytes) -> int:
        """Its requests must have ended. Returns how many blocks are now out of reach."""
        self._salts.purge(tenant, scope_id)
        num_blocks = self.mirror.purge(tenant, scope_id)
        self.note_drops()
        self._misses.purged(tenant, scope_id, had_blocks=bool(num_blocks))
        return num_blocks

    def note_drops(self) -> None:
        for event in self._events.take():
            if isinstance(event, Dropped):
                self._misses.dropped(event)
                self.stats.dropped(event)

    def _expect(self, request: Request) -> None:
        self.note_drops()
        self._reused[request] = request.blocks
        request.cached_tokens = request.num_computed = len(request.blocks) * request.block_size
        request.miss_reason = self._misses.explain(request, len(request.blocks))
        request.is_estimate = True
        request.num_reached = request.num_input  # vLLM does not tell how far a prefill has got.
        if request.num_uncomputed >= MIN_BUDGET:
            # The gateway meters a long prefill as it goes, but must not meter a refusal.
            asyncio.get_running_loop().call_later(REFUSAL_SECONDS, request.changed.set)

    def _take(self, request: Request, choice: Choice) -> None:
        if request.spec.max_tokens:
            for sampled in completion.tokens_of(choice, request.sampling.top_logprobs):
                if not request.finish_reason:
                    request.num_computed = len(request.tokens)
                    request.append(sampled)
                    self.stats.generated_tokens += 1
                    self.admission.charge(request, 1)
        request.has_added_to_cache = len(request.hashes) > len(self._reused[request])
        if choice.finish_reason in ("stop", "length") and not request.finish_reason:
            # It only fills the cache, or vLLM has a limit of its own.
            request.finish_reason = public.FINISH_REASON_LENGTH

    def _prefilled(self, request: Request) -> None:
        request.num_computed = max(request.num_computed, request.num_input)
        self.tracker.computed(request)
        self.mirror.use(request, self.mirror.match(request.tenant, request.hashes))
        self.admission.prefilled(request)

    def _correct(self, request: Request, cached_tokens: int) -> None:
        expected = request.cached_tokens or 0
        if cached_tokens < expected:
            request.miss_reason = public.MISS_REASON_EVICTED
        elif cached_tokens > expected:
            request.miss_reason = self._misses.explain(request, cached_tokens // request.block_size)
        self.admission.charge(request, expected - cached_tokens)
        request.cached_tokens, request.is_estimate = cached_tokens, False

    def _match(self, request: Request) -> list[Block]:
        return self.mirror.match(request.tenant, request.hashes[: request.num_reusable])

    def _uncached(self, request: Request) -> int:
        return max(1, request.num_input - len(self._match(request)) * request.block_size)

    def _weight(self, tenant: str) -> float:
        return self.weights.get(tenant, 1)
