"""One request's state on the worker. To the cache's policy, a request is a `TenantSequence`."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from enum import Enum, auto

from prefixgate.internal.cache import hashing
from prefixgate.internal.cache.routing import load_tokens
from prefixgate.internal.cache.runs import run_blocks
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.runtime import tracing
from prefixgate.internal.v1.worker_pb2 import RunRequest
from prefixgate.v1 import gateway_pb2 as public
from prefixgate_worker.elsewhere import corrected_miss_reason
from prefixgate_worker.grammars.constraint import Constraint
from prefixgate_worker.page_table import PageTable
from prefixgate_worker.penalties import Penalties, moves_logits
from prefixgate_worker.runner import Mask, Sampled, Steering


class State(Enum):
    NEW = auto()  # not yet submitted
    COMPILING = auto()  # until its grammar is ready
    WAITING = auto()  # in its tenant's queue, without blocks; also after a preemption
    RUNNING = auto()  # with blocks
    DONE = auto()  # finished, refused or cancelled


def spans_of(spec: RunRequest) -> list[hashing.Span]:
    return hashing.request_spans(
        spec.namespace_key, spec.num_public_blocks, spec.user_key, spec.num_shared_blocks
    )


class Request:
    def __init__(
        self, spec: RunRequest, block_size: int, known_hashes: Sequence[bytes] = ()
    ) -> None:
        """`known_hashes` are the input's first, if the worker has computed them before."""
        self.spec = spec
        self.state = State.NEW
        self.arrived_at = time.monotonic()
        # When it first reached each stage, or 0.
        self.loading_at = self.prefill_at = self.first_token_at = 0.0
        self.tenant, self.scope_id, self.lease_id = spec.tenant, spec.scope_id, spec.lease_id
        self.block_size = block_size
        self.sampling = spec.sampling
        self.stop_token_ids = frozenset(self.sampling.stop_token_ids)

        packed = spec.token_ids
        self.tokens = hashing.unpack_tokens(packed)  # the input, then the answer
        self.num_input = len(self.tokens)
        # On a resumed request, the input ends with the start of the answer.
        self.num_prompt = min(spec.num_prompt_tokens or self.num_input, self.num_input)
        self.logprobs: list[float] = []  # one per token generated here
        self.top_logprobs: list[tuple[tuple[int, float], ...]] = []  # likewise, if asked for
        self.allowed_tokens = spec.allowed_tokens or spec.max_tokens  # The gateway raises it.
        self.constraint: Constraint | None = None
        self.awaits_mask = False  # While set, the request skips steps.
        self.awaits_kv = False  # Likewise, while its prefix comes from the host or the store.
        self._penalties: Penalties | None = None
        if moves_logits(self.sampling):
            prompt, answer = self.tokens[: self.num_prompt], self.tokens[self.num_prompt :]
            self._penalties = Penalties(self.sampling, prompt, answer)
        # The worker hashes for itself, so no plan can make it attend over the wrong block.
        self.caches = bool(spec.namespace_key)
        self.sealing_key = spec.namespace_key  # Empty keeps it out of the store.
        self.num_public = spec.num_public_blocks if self.caches else 0
        self.num_shared = spec.num_shared_blocks
        self.keep_seconds = spec.keep_seconds
        self.spans = spans_of(spec)
        self.hashes: list[bytes] = []
        if self.caches:
            self.hashes = hashing.chain_spans(self.spans, packed, block_size, known_hashes)

        self.blocks: list[int] = []  # its block table
        self.pages: PageTable | None = None  # set at its submission, if the model keeps a state
        self.num_computed = 0  # tokens whose KV is in `blocks`
        self.num_cached_blocks = 0  # the leading blocks that have been offered to the cache
        self.has_added_to_cache = False

        self.num_reached = 0  # the most tokens that were ever cached or sent into the model
        self.num_given_up = 0  # tokens whose blocks it lost while paused, until it runs again
        self.billed_again = range(0)  # the positions among those that had been evicted by then
        self.recomputed_tokens = 0  # how many such positions it has computed
        self.cached_tokens: int | None = None  # None until it first has blocks
        self.loaded_tokens = 0  # the part of those that came from the store
        self.miss_reason = public.MISS_REASON_UNSPECIFIED  # as far as this worker can tell
        self.is_estimate = False  # whether those three are guesses, until vLLM reports its hit
        self._final_miss_reason = public.MISS_REASON_UNSPECIFIED
        self.finish_reason = public.FINISH_REASON_UNSPECIFIED
        self.refusal: Refusal | None = None
        self.changed = asyncio.Event()

    @property
    def done(self) -> bool:
        return self.state is State.DONE

    @property
    def is_running(self) -> bool:
        return self.state is State.RUNNING

    @property
    def may_start(self) -> bool:
        return not self.is_paused

    @property
    def is_paused(self) -> bool:
        """Whether the answer has all the tokens that its gateway allows so far."""
        return 0 < self.allowed_tokens <= len(self.logprobs)

    @property
    def input_tokens(self) -> int:
        """The prompt tokens that the tenant is billed for, cached tokens included."""
        return min(self.num_reached, self.num_prompt)

    @property
    def log_fields(self) -> dict[str, str]:
        own = {"request_id": self.spec.request_id, "tenant": self.tenant}
        return own | tracing.log_fields(self.spec.trace)

    @property
    def num_uncomputed(self) -> int:
        return len(self.tokens) - self.num_computed

    @property
    def num_blocks_needed(self) -> int:
        """The length of the block table that the tokens so far need."""
        return -(-len(self.tokens) // self.block_size)

    @property
    def page_table(self) -> PageTable:
        """`pages`, for code that runs only for a model that keeps a state."""
        assert self.pages
        return self.pages

    @property
    def num_pages_needed(self) -> int:
        return self.pages.num_needed(self.num_blocks_needed) if self.pages else 0

    @property
    def num_blocks_lacking(self) -> int:
        """How many more of the pool's blocks the tokens so far need, pages included."""
        lacking = self.num_blocks_needed - len(self.blocks)
        if self.pages:
            lacking += max(0, self.num_pages_needed - self.pages.num_held)
        return lacking

    @property
    def num_reusable(self) -> int:
        """The most leading blocks that may come from the cache."""
        if not self.spec.max_tokens:
            return len(self.hashes)  # The request only warms the cache, so it needs no logits.
        return min(len(self.hashes), hashing.reusable_blocks(len(self.tokens), self.block_size))

    @property
    def remaining_work(self) -> int:
        """What the request adds to the worker's `load_tokens`, which gateways route by."""
        if self.is_paused:
            return 0
        num_had = self.num_computed
        if self.state is not State.RUNNING or self.awaits_kv:
            num_runs = self.spec.resumable_runs if self.pages else self.spec.stored_runs
            stored = num_runs * run_blocks(self.block_size)
            num_had = max(self.num_public + self.spec.plan.num_blocks, stored) * self.block_size
        uncomputed = max(0, len(self.tokens) - num_had)
        return load_tokens(uncomputed, self.spec.max_tokens - len(self.logprobs))

    def record_hit(self, num_tokens: int) -> bool:
        """Notes that the request starts on `num_tokens` cached. Returns False if it ran before."""
        if self.cached_tokens is not None:
            # The request was preempted. Finding the blocks that it computed itself is no hit, and
            # losing blocks that it had reused shortens its hit.
            first = max(num_tokens, self.cached_tokens)
            self.billed_again, self.num_given_up = range(first, self.num_given_up), 0
            lost = max(0, self.cached_tokens - num_tokens)
            self.cached_tokens -= lost
            self.loaded_tokens = max(0, self.loaded_tokens - lost)  # Loaded tokens come last.
            return False
        self.cached_tokens, self.prefill_at = num_tokens, time.monotonic()
        self.num_reached = num_tokens
        self.loaded_tokens = min(self.loaded_tokens, num_tokens)
        return True

    def reported_miss_reason(self) -> "public.MissReason.ValueType":
        """Returns the miss reason that the caller is told, and that the tenant's status counts.

        The first that rests on the true count of cached tokens is final, whatever is lost later.
        """
        if self._final_miss_reason:
            return self._final_miss_reason
        cached = self.cached_tokens
        reason = corrected_miss_reason(self.miss_reason, cached or 0, self.spec.elsewhere)
        if cached is not None and not self.is_estimate:
            self._final_miss_reason = reason
        return reason

    def give_up_blocks(self) -> None:
        """Notes that a paused request loses its blocks. Computing them again is billed."""
        self.num_given_up = self.num_computed // self.block_size * self.block_size

    def advance(self, num_tokens: int) -> None:
        """Notes that the next `num_tokens` have been computed."""
        start, self.num_computed = self.num_computed, self.num_computed + num_tokens
        if again := self.billed_again:
            overlap = min(self.num_computed, again.stop) - max(start, again.start)
            self.recomputed_tokens += max(0, overlap)

    def steering(self) -> Steering | None:
        """Returns what shifts or masks the logits of the next token, if anything does."""
        mask = self.constraint.mask if self.constraint else None
        return self._steering(0, self._penalties, mask)

    def _steering(
        self, depth: int, penalties: Penalties | None, mask: Future[Mask] | None
    ) -> Steering | None:
        """Returns the steering of the token after `depth` verified drafts.

        With a `depth` above 0, the caller is the model's thread.
        """
        is_early = len(self.tokens) + depth - self.num_prompt < self.sampling.min_tokens
        if not (penalties or mask or is_early):
            return None

        def after(token_id: int) -> Steering | None:
            mask = self.constraint.ahead(depth, token_id) if self.constraint else None
            return self._steering(depth + 1, penalties and penalties.after(token_id), mask)

        too_early = self.stop_token_ids if is_early else frozenset()
        return Steering(penalties.shifts if penalties else None, too_early, mask, after)

    async def ended(self) -> None:
        """Waits until the request is done."""
        while not self.done:
            await self.changed.wait()
            self.changed.clear()

    def append(self, sampled: Sampled) -> None:
        """Adds a token to the answer, hashes any block that it fills, and checks for the end."""
        self.first_token_at = self.first_token_at or time.monotonic()
        self.tokens.append(sampled.token_id)
        self.logprobs.append(sampled.logprob)
        if sampled.top:
            self.top_logprobs.append(sampled.top)
        if self._penalties:
            self._penalties.add(sampled.token_id)
        if self.caches and len(self.tokens) % self.block_size == 0:
            packed = hashing.pack_tokens(self.tokens[-self.block_size :])
            parent = self.hashes[-1] if self.hashes else b""
            # An answer's blocks are in the last span.
            self.hashes += hashing.chain(self.spans[-1].key, packed, self.block_size, parent)
        if sampled.token_id in self.stop_token_ids:
            self.finish_reason = public.FINISH_REASON_STOP
        elif len(self.logprobs) == self.spec.max_tokens:
            self.finish_reason = public.FINISH_REASON_LENGTH
        elif self.constraint:
            self.constraint.add(sampled.token_id)
        self.changed.set()
