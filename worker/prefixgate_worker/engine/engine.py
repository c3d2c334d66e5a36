"""The engine's loop. Each step schedules a batch, runs the model, and postprocesses the tokens.

All state belongs to the event loop, and only the runner's calls go to another thread. So requests
can arrive and be cancelled during a step. A block that is freed meanwhile is not reused until the
next step.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from functools import partial

import structlog

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.settings.worker import ComputeOptions
from prefixgate.v1 import gateway_pb2 as public
from prefixgate_worker import serving
from prefixgate_worker.engine.drafts import propose_drafts
from prefixgate_worker.engine.grammar_queue import GrammarQueue
from prefixgate_worker.engine.model_step import ModelStep, Outcome, chunk_of, execute, wants_token
from prefixgate_worker.engine.scheduler import Scheduler, SchedulerOutput
from prefixgate_worker.engine.transfers import PrefixHit, StepTransfers, Transfers
from prefixgate_worker.grammars.grammars import Grammars
from prefixgate_worker.kv.manager import KVManager
from prefixgate_worker.kv.miss_reasons import MissMemory
from prefixgate_worker.kv.states import StatefulKVManager
from prefixgate_worker.policy.events import Dropped
from prefixgate_worker.policy.queues import Queues
from prefixgate_worker.request import Request, State
from prefixgate_worker.runner import Mask, Runner, Sampled, drafting_tokens
from prefixgate_worker.stats import Stats
from prefixgate_worker.store.tier import Storage, StoreTier

_MIN_PREFILL_TOKENS = 32  # A shorter prefill measures a step's overhead more than prefill's speed.
_SPECULATIVE_TOKENS = 7

log = structlog.get_logger()


@dataclass(slots=True)
class _Step:
    """A step that has been scheduled."""

    scheduled: SchedulerOutput
    transfers: StepTransfers
    model_step: ModelStep
    requests: list[Request]  # one for each of the model step's chunks
    erase_waiters: list[asyncio.Event]  # to be set once the step has zeroed the freed blocks


class Engine:
    def __init__(
        self,
        runner: Runner,
        block_size: int,
        options: ComputeOptions,
        *,
        executor: Executor | None = None,
        grammars: Grammars | None = None,
        storage: Storage | None = None,
        max_tenant_labels: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Creates an idle engine. It calls the runner on `executor`, or else on the event loop."""
        self.runner = runner
        self.block_size = block_size
        self.stats = Stats(max_tenant_labels)
        self.grammars = grammars
        self.grammar_queue = GrammarQueue(grammars, self.stats)
        self.misses = MissMemory(clock)
        step_tokens, shape = options.step_tokens or runner.step_tokens, runner.state_shape
        pool = runner.num_blocks, block_size, options.protection_seconds, clock
        self.kv = kv = (
            StatefulKVManager(*pool, runner.num_host_blocks, shape, step_tokens, bool(storage))
            if any(shape)
            else KVManager(*pool, runner.num_host_blocks)
        )
        self.store = storage and StoreTier(storage, runner, block_size, self.wake)
        self.queues: Queues[Request] = Queues(kv.quotas, fair=options.scheduling == "fair")
        will_load = self.store.will_load if self.store else None
        self.scheduler = Scheduler(
            kv, self.queues, step_tokens, options.max_running_requests, will_load
        )
        self._transfers = Transfers(kv, self.store, step_tokens, runner.block_bytes)
        usual = _SPECULATIVE_TOKENS if runner.is_exact else 0
        self.max_drafted = usual if (asked := options.speculative_tokens) is None else asked
        if shape.state_pages:  # A recurrent state cannot take back a wrong guess.
            self.max_drafted = 0
        self._drafting_tokens = drafting_tokens(runner.step_tokens, self.max_drafted)
        self._max_waiting = options.max_waiting_requests
        self._executor = executor
        self._events = kv.cache.events.subscribe()
        # Cache events wake the loop too: a freed block must be zeroed, and may let a request start.
        self._has_work = self._events.ready
        self._erase_waiters: list[asyncio.Event] = []

    @property
    def context_tokens(self) -> int:
        """The most tokens that one request may have, given the model, the pool and the device."""
        private_blocks = self.kv.pool.num_blocks - self.kv.quotas.held(PUBLIC)
        num_blocks = self.kv.max_request_blocks(min(private_blocks, self.runner.num_blocks))
        return min(self.runner.context_tokens, num_blocks * self.block_size)

    async def run(self) -> None:
        """Takes a step whenever there is work, until cancelled."""
        while True:
            await self._has_work.wait()
            self._has_work.clear()
            await self.step()

    async def step(self) -> None:
        """Computes one batch."""
        step = self._schedule()
        outcomes = await self._run_model(step.model_step)
        self._postprocess(step, outcomes)
        await asyncio.sleep(0)  # Lets the handlers send this step's tokens.

    def requests(self) -> list[Request]:
        return [*self.queues.running(), *self.queues.waiting(), *self.grammar_queue.requests()]

    def submit(self, request: Request) -> None:
        """Queues a request, or raises Refusal. In both cases the caller must call `end` later."""
        self.kv.cache.lease(request, request.num_public + request.spec.plan.num_blocks)
        self.kv.prepare(request)
        try:
            self._check(request)
        except Refusal as refusal:
            self.end(request, refusal)
            raise
        if self.store and request.pages:
            self.store.plan_snapshots(request)
        if request.sampling.grammar:
            self.grammar_queue.add(request, then=self._enqueue)
        else:
            self._enqueue(request)

    def end(self, request: Request, refusal: Refusal | None = None) -> None:
        """Removes a request in any state, and frees or pins its blocks. Safe to call twice."""
        if request.done:
            return
        if request.state is State.COMPILING:
            self.grammar_queue.remove(request)
        elif request.state is not State.NEW:
            self.queues.remove(request)
        if request.constraint:
            request.constraint.close()
        self._transfers.cancel(request)
        if self.store:
            if request.pages and self.kv.quotas.may_cache(request.tenant):
                self.store.save_answer(request)
            self.store.forget(request)
        self.stats.ended(request)
        if request.finish_reason and request.spec.pin_seconds and not refusal:
            self.kv.pin(request)
        else:
            self.kv.free(request)
        if request.cached_tokens is not None:  # It has run.
            self.kv.keep(request)
        request.state, request.refusal = State.DONE, refusal
        request.changed.set()
        self._has_work.set()

    def wake(self) -> None:
        """Makes the loop take another step, after a change that may let a waiting request run."""
        self._has_work.set()

    async def erase_freed(self) -> None:
        """Waits until every block that has been freed so far is zero."""
        done = asyncio.Event()
        self._erase_waiters.append(done)
        self._has_work.set()
        await done.wait()

    # Before the queue

    def _check(self, request: Request) -> None:
        """Raises Refusal for a request that this engine cannot queue."""
        serving.check(request, self.context_tokens, self.runner.vocab_size)
        serving.check_is_text(request, self.runner.refused_ids)
        tenant = request.tenant
        if self.queues.num_waiting(tenant) + self.grammar_queue.count(tenant) >= self._max_waiting:
            raise serving.queue_is_full(self._max_waiting)
        if refusal := self._pin_refusal(request):
            raise refusal
        if tenant != PUBLIC and not self.kv.could_ever_fit(request):
            raise refusals.does_not_fit(len(request.tokens))

    def _pin_refusal(self, request: Request) -> Refusal | None:
        """Returns a refusal if the request asks for a pin that its tenant may not have."""
        if not request.spec.pin_seconds:
            return None
        over = self.kv.pins.over_limit(request, self.kv.pinned_pages(request))
        return serving.pin_refusal(over, self.kv.quotas.tokens_in) if over else None

    def _enqueue(self, request: Request, refusal: Refusal | None = None) -> None:
        if refusal:
            self.end(request, refusal)
        else:
            self.queues.add(request)
            request.state = State.WAITING
            self._has_work.set()

    # Schedule

    def _schedule(self) -> _Step:
        """Decides what the step computes and copies, and builds the runner's input."""
        block_map = self.kv.block_map
        transfers = self._transfers.plan_saves()
        scheduled = self.scheduler.schedule()
        self._record_dropped_blocks()
        self._update_requests(scheduled)

        freed = block_map.unmap(self.kv.pool.take_unerased())
        erase_waiters, self._erase_waiters = self._erase_waiters, []
        drafts = propose_drafts(scheduled.num_tokens, self.max_drafted, self._drafting_tokens)
        chunks = {
            request: chunk_of(request, count, self.kv, drafts.get(request, ()))
            for request, count in scheduled.num_tokens.items()
            if count
        }
        self._transfers.plan_loads(transfers, sum(scheduled.num_tokens.values()))
        swaps = block_map.take_swaps()
        model_step = ModelStep(transfers.saves, freed, swaps, transfers.loads, [*chunks.values()])
        return _Step(scheduled, transfers, model_step, [*chunks], erase_waiters)

    def _record_dropped_blocks(self) -> None:
        for event in self._events.take():
            if isinstance(event, Dropped):
                self.misses.dropped(event)
                self.stats.dropped(event)

    def _update_requests(self, scheduled: SchedulerOutput) -> None:
        """Acts on the requests that the scheduler has preempted, admitted, refused or scheduled."""
        self.stats.preemptions += len(scheduled.preempted)
        for request in scheduled.preempted:
            self._transfers.cancel(request)
        for request, reused in scheduled.admitted:
            if request.state is State.RUNNING and (hit := self._transfers.admit(request, reused)):
                self._record_hit(hit)
        for request in scheduled.too_large:
            self.end(request, refusals.does_not_fit(len(request.tokens)))
        # These tokens are billed from now on, because a cancel no longer saves their work.
        for request, count in scheduled.num_tokens.items():
            request.num_reached = max(request.num_reached, request.num_computed + count)

    def _record_hit(self, hit: PrefixHit) -> None:
        """Sets a request's cached tokens and miss reason, once its prefix is on the device."""
        request, num_blocks = hit.request, len(hit.reused) + hit.num_loaded
        if not request.record_hit(num_blocks * self.block_size):
            return
        num_stored = self.store.num_planned(request) if self.store else 0
        table = request.pages
        cached = (table.num_matched, table.lost_to) if table else (0, None)
        request.miss_reason = self.misses.explain(request, num_blocks, num_stored, *cached)
        self.stats.admitted(request, hit.reused, hit.num_from_host)

    # Run

    async def _run_model(self, step: ModelStep) -> Sequence[Outcome]:
        """Has the runner do the step's work, and returns an outcome for each chunk."""
        if step.is_empty:
            return []
        started = time.perf_counter()
        if self._executor:
            loop = asyncio.get_running_loop()
            outcomes = await loop.run_in_executor(self._executor, execute, self.runner, step)
        else:
            outcomes = execute(self.runner, step)
        if sizes := [len(chunk.token_ids) - chunk.num_drafted for chunk in step.chunks]:
            seconds = time.perf_counter() - started
            self.stats.steps += 1
            self.stats.step_seconds += seconds
            self.stats.computed_tokens += sum(sizes)
            self.stats.drafted_tokens += sum(chunk.num_drafted for chunk in step.chunks)
            if self.store and max(sizes) >= _MIN_PREFILL_TOKENS:
                self.store.speeds.prefilled(sum(sizes), seconds)
        return outcomes

    # Postprocess

    def _postprocess(self, step: _Step, outcomes: Sequence[Outcome]) -> None:
        """Records the step's copies, gives each request its outcome, and asks for the next step."""
        scheduled, done = step.scheduled, step.model_step
        hits = self._transfers.finish(step.transfers)
        for hit in hits:
            self._record_hit(hit)
        for waiter in step.erase_waiters:
            waiter.set()
        by_request = dict(zip(step.requests, outcomes, strict=True))
        for request, count in scheduled.num_tokens.items():
            if not request.done:
                self._apply_outcome(request, count, by_request.get(request, ()))
        if hits or scheduled.num_tokens or scheduled.admitted or done.loads or done.swaps.to_device:
            self._has_work.set()

    def _apply_outcome(self, request: Request, num_tokens: int, outcome: Outcome) -> None:
        """Updates a request after a step that computed `num_tokens` of it."""
        if isinstance(outcome, Exception):
            log.error("the model failed on a request", exc_info=outcome, **request.log_fields)
            self.end(request, refusals.model_failed())
        elif outcome:
            self._advance(request, num_tokens, outcome[0])
            for sampled in outcome[1:]:  # Each follows a right draft, and counts as a step would.
                self.stats.computed_tokens += 1
                self.stats.accepted_tokens += 1
                self._advance(request, 1, sampled)
        elif request.constraint and wants_token(request, num_tokens):
            # The grammar's mask was late or failed. The last token is computed again with the mask.
            self._advance(request, self.kv.num_to_keep(request, num_tokens - 1), None)
            self._wait_for_mask(request, request.constraint.mask)
        else:
            self._advance(request, num_tokens, None)

    def _advance(self, request: Request, num_tokens: int, sampled: Sampled | None) -> None:
        """Counts `num_tokens` as computed, caches the blocks that they fill, and adds `sampled`."""
        request.advance(num_tokens)
        self.kv.cache_full_blocks(request)
        if self.store and self.kv.quotas.may_cache(request.tenant):
            self.store.save(request)
        if sampled:
            self.stats.generated_tokens += 1
            request.append(sampled)
        elif not request.num_uncomputed:  # The request only warms the cache.
            request.finish_reason = public.FINISH_REASON_LENGTH
        else:
            request.changed.set()  # The gateway meters a long prefill as it goes.
        if request.finish_reason:
            # The limit on pins is checked again, as the tenant may have added pins since `submit`.
            self.end(request, self._pin_refusal(request))

    def _wait_for_mask(self, request: Request, mask: Future[Mask]) -> None:
        """Keeps the request out of the next steps, until its mask is ready or has failed."""
        request.awaits_mask = True
        asyncio.wrap_future(mask).add_done_callback(partial(self._on_mask, request))

    def _on_mask(self, request: Request, mask: asyncio.Future[Mask]) -> None:
        request.awaits_mask = False
        if error := mask.exception():
            self.end(request, serving.grammar_refusal(request, error))
        self._has_work.set()
