"""Sends a request to vLLM once it is admitted, and counts the tokens that vLLM reused.

vLLM tells how many tokens it reused only at the end of a completion. Until then the count is the
mirror's estimate. So an answer that may stop or pause early starts with a completion that ends
before that can happen, and goes on in a second one.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import NamedTuple

from prefixgate.internal.cache.hashing import reusable_blocks
from prefixgate.internal.rpc import refusals
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.v1 import gateway_pb2 as public
from prefixgate_worker.request import Request, State
from prefixgate_worker.vllm import completion
from prefixgate_worker.vllm.client import Choice, Chunk, Client, Failed, Refused, Unavailable
from prefixgate_worker.vllm.history import History
from prefixgate_worker.vllm.mirror import resumable_prefix
from prefixgate_worker.vllm.salts import Salts, namespace_of
from prefixgate_worker.vllm.stock.admission import MIN_BUDGET, Admission
from prefixgate_worker.vllm.stock.events import REPORT_REUSED
from prefixgate_worker.vllm.stock.tracking import Following, Guessing
from prefixgate_worker.vllm.survey import Server

REFUSAL_SECONDS = 0.25  # vLLM refuses some requests only once their stream has begun.
PAUSE_SECONDS = 0.25  # A shorter pause is not worth a second completion.


class _Expected(NamedTuple):
    """What the mirror had of a prompt when the prompt was sent."""

    reused: list[int]  # the ids of the blocks that vLLM should reuse
    num_cached: int  # the length of the cached chain, which vLLM may be unable to resume at


class Relay:
    def __init__(
        self, client: Client, server: Server, settings: WorkerSettings, history: History
    ) -> None:
        self.server = server
        self.weights: dict[str, float] = {}  # by tenant
        self.stats, self.mirror = history.stats, history.mirror
        self.salts = Salts(server.num_blocks)  # No more scopes than that can have blocks.
        self.admission = Admission(
            settings.max_running_requests, settings.step_tokens, self._weight, self._uncached
        )
        self._client = client
        self._history = history
        self._expected: dict[Request, _Expected] = {}  # for those that are sent, and not refused
        self._paused: dict[Request, asyncio.Event] = {}  # for those that have left it to wait
        self.tracker = Guessing(self.mirror)
        if settings.vllm_events:
            self.tracker = Following(self.mirror, self.salts, server.block_size)

    async def run(self, request: Request) -> None:
        """Raises Refusal or Unavailable. Whatever happens, follow it with `end`.

        vLLM cannot pause. So an answer that stays paused leaves vLLM, and comes back as a longer
        prompt when the gateway allows more tokens.
        """
        await self.admission.join(request).wait()
        request.prefill_at = time.monotonic()
        chain = self.mirror.match_own(request)
        self.mirror.use(request, resumable_prefix(chain))
        self._expected[request] = _Expected(request.blocks, len(chain))
        salt = self.salts.salt(namespace_of(request))
        await self._start(request, salt)
        while not request.finish_reason:
            if request.is_paused and completion.can_pause(request):
                await self._wait_outside(request)
            await self._complete(request, salt)
        self.tracker.computed(request)
        await self.tracker.settled(request)

    def resume(self, request: Request) -> None:
        if request in self._paused and not request.is_paused:
            self._paused[request].set()

    async def _start(self, request: Request, salt: str) -> None:
        """Runs an answer's first completion, which gives the true count of cached tokens."""
        spec, can_go_on = request.spec, completion.can_pause(request)
        if not request.num_reusable:  # The count can only be 0.
            await self._complete(request, salt)
        elif not spec.may_end_early:
            await self._complete(request, salt, spec.allowed_tokens if can_go_on else 0)
        else:  # An answer that a second completion cannot go on with begins again there.
            await self._complete(request, salt, 1, discards=not can_go_on and spec.max_tokens > 1)

    async def _wait_outside(self, request: Request) -> None:
        """Gives up a paused request's slot, and returns when the request has one again."""
        self.admission.leave(request)
        request.state = State.WAITING
        resumed = self._paused[request] = asyncio.Event()
        await resumed.wait()
        await self.admission.join(request).wait()

    async def _complete(
        self, request: Request, salt: str, limit: int = 0, *, discards: bool = False
    ) -> None:
        """Runs one completion, until it ends or the answer has been paused for too long.

        A `limit` above 0 ends it after that many tokens. `discards` keeps those out of the answer.
        """
        server = self.server
        body = completion.body_for(request, server.model, salt, server.context_tokens, limit)
        if request.caches and self.tracker.wants_reports:
            body |= REPORT_REUSED
        is_first = request.cached_tokens is None
        try:
            async with self._client.complete(body) as chunks:
                if is_first:
                    self._expect(request)
                last = await self._read(request, chunks, is_first)
        except (Refused, Unavailable) as error:
            if is_first and not request.logprobs:
                request.num_reached = 0  # Nothing shows that vLLM has computed any of it.
            if isinstance(error, Refused):
                if is_first:
                    del self._expected[request]
                raise completion.refusal_for(error, salt) from None
            if not isinstance(error, Failed):
                raise
            with contextlib.suppress(Refused):
                await self._client.fetch("/health")
            raise refusals.model_failed() from None  # Another server would fail in the same way.
        if last and not discards:
            self._take(request, last)
            is_at_limit = last.finish_reason == "length" and 0 < limit == len(request.logprobs)
            if not (request.finish_reason or is_at_limit):
                # It only fills the cache, or vLLM has a limit of its own.
                request.finish_reason = public.FINISH_REASON_LENGTH

    async def _read(
        self, request: Request, chunks: AsyncIterator[Chunk], is_first: bool
    ) -> Choice | None:
        """Takes a completion's tokens, except the last ones, which it returns.

        Those wait for the count that follows them. Returns None if it has left for a pause.
        """
        last, is_prefilled, unpaused_at = None, False, time.monotonic()
        num_prompt = len(request.tokens)
        async for chunk in chunks:
            for choice in chunk.choices:
                if choice.finish_reason in ("stop", "length"):
                    last = choice
                else:
                    self._take(request, choice)
                if choice.token_ids and not is_prefilled:
                    is_prefilled = True
                    self._prefilled(request, num_prompt)
            details = chunk.usage and chunk.usage.prompt_tokens_details
            if details and is_first:
                self._correct(request, details.cached_tokens)
            if last or not (request.is_paused and completion.can_pause(request)):
                unpaused_at = time.monotonic()
            elif time.monotonic() - unpaused_at > PAUSE_SECONDS:
                return None
        if not (last or request.finish_reason):
            raise Unavailable("its answer broke off")
        return last

    def end(self, request: Request) -> None:
        self.admission.leave(request)
        self._paused.pop(request, None)
        expected = self._expected.pop(request, None)
        if expected and request.cached_tokens is not None:
            self.stats.admitted(request, expected.reused, 0)
            self.stats.ended(request)
            self.stats.computed_tokens += max(0, request.num_computed - request.cached_tokens)
        self.mirror.free(request)

    def _expect(self, request: Request) -> None:
        self._history.catch_up()
        request.cached_tokens = request.num_computed = len(request.blocks) * request.block_size
        request.miss_reason = self._explain(request, len(request.blocks))
        request.is_estimate = bool(request.num_reusable)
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
        request.has_added_to_cache = len(request.hashes) > len(self._expected[request].reused)

    def _prefilled(self, request: Request, num_prompt: int) -> None:
        request.num_computed = max(request.num_computed, num_prompt)
        # vLLM keeps what it would need if it were sent this prompt again.
        num_sent = num_prompt + (not request.spec.max_tokens)
        self.tracker.computed(request, reusable_blocks(num_sent, request.block_size))
        self.mirror.use(request, self.mirror.match(request.tenant, request.hashes))
        self.admission.prefilled(request)

    def _correct(self, request: Request, cached_tokens: int) -> None:
        expected = request.cached_tokens or 0
        if cached_tokens < expected:
            request.miss_reason = public.MISS_REASON_EVICTED
        elif cached_tokens > expected:
            request.miss_reason = self._explain(request, cached_tokens // request.block_size)
        self.tracker.computed(request, cached_tokens // request.block_size)
        self.admission.charge(request, expected - cached_tokens)
        request.cached_tokens, request.is_estimate = cached_tokens, False

    def _explain(self, request: Request, num_reused: int) -> "public.MissReason.ValueType":
        num_cached = self._expected[request].num_cached
        return self._history.misses.explain(request, num_reused, num_cached=num_cached)

    def _uncached(self, request: Request) -> int:
        reused = resumable_prefix(self.mirror.match_own(request))
        return max(1, request.num_input - len(reused) * request.block_size)

    def _weight(self, tenant: str) -> float:
        return self.weights.get(tenant, 1)
