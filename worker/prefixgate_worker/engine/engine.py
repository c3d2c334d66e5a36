"""The worker's loop: plan a step, run the model, hand out the tokens.

All state belongs to the event loop. Only the runner's calls leave it, so requests can arrive and be
cancelled during a step; a block freed meanwhile is not handed out until the next plan.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Executor

import grpc
import numpy as np

from prefixgate.internal.config.settings import ComputeOptions
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.serving import background
from prefixgate.v1 import gateway_pb2 as public
from prefixgate_worker.engine.preemption import RoomMaker
from prefixgate_worker.engine.scheduler import Batch, Limits, Scheduler, Shortage
from prefixgate_worker.engine.stats import Stats
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.kv.blocks import PUBLIC, Block, BlockPool
from prefixgate_worker.kv.manager import Chains
from prefixgate_worker.kv.misses import MissMemory
from prefixgate_worker.kv.pins import Pins
from prefixgate_worker.kv.quotas import Quotas
from prefixgate_worker.request import Request
from prefixgate_worker.runner import Chunk, Runner, Sampled


class Engine:
    def __init__(
        self,
        runner: Runner,
        block_size: int,
        options: ComputeOptions,
        executor: Executor | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Without an `executor` the runner is called on the event loop."""
        self.runner = runner
        self.block_size = block_size
        self.stats = Stats()
        self.misses = MissMemory(clock)
        self.pool = pool = BlockPool(runner.num_blocks, clock)
        self.outbox = Outbox(pool)
        self.quotas = quotas = Quotas(pool, block_size)
        self._chains = chains = Chains(pool, self.outbox)
        self.pins = Pins(chains, quotas, clock)
        limits = Limits(
            step_tokens=options.step_tokens or runner.step_tokens,
            max_running=options.max_running_requests,
            fair=options.scheduling == "fair",
        )
        self.scheduler = Scheduler(pool, chains, quotas, limits, self._admitted)
        self.room = RoomMaker(
            pool, self.outbox, chains, quotas, self.scheduler, self.pins, options.protection_seconds
        )
        self._max_waiting = options.max_waiting_requests
        self._executor = executor
        self._work = asyncio.Event()
        self._stepped = asyncio.Event()
        self._erase_waiters: list[asyncio.Event] = []
        pool.on_unlist += [self.misses.unlisted, self.stats.unlisted]
        pool.on_free = self._work.set

    @property
    def context_tokens(self) -> int:
        private_blocks = self.pool.num_blocks - self.quotas.held(PUBLIC)
        return min(self.runner.context_tokens, private_blocks * self.block_size)

    def requests(self) -> list[Request]:
        return [*self.scheduler.running(), *self.scheduler.waiting()]

    def submit(self, request: Request) -> None:
        """Queues a request, or raises Refusal. Either way, `end` it when done with it."""
        self._chains.adopt_plan(request)
        try:
            self._check(request)
        except Refusal:
            request.done = True
            self._chains.let_go(request)
            raise
        self.scheduler.add(request)
        self._work.set()

    def end(self, request: Request, refusal: Refusal | None = None) -> None:
        """Takes a request out, at whatever stage it is. Does nothing the second time."""
        if request.done:
            return
        self.scheduler.remove(request)
        self.stats.ended(request)
        if request.finish_reason and request.spec.pin_seconds and not refusal:
            self.pins.add(request)
        else:
            self._chains.let_go(request)
        request.done, request.refusal = True, refusal
        request.changed.set()
        self._work.set()

    def wake(self) -> None:
        """Plans again, after a change that may let a waiting request run."""
        self._work.set()

    async def erase_freed(self) -> None:
        """Returns when every block freed so far is zero."""
        done = asyncio.Event()
        self._erase_waiters.append(done)
        self._work.set()
        await done.wait()

    async def run(self) -> None:
        async with background(self._keep_room()):
            while True:
                await self._work.wait()
                self._work.clear()
                await self._step()

    async def _keep_room(self) -> None:
        while True:
            await self._stepped.wait()
            self._stepped.clear()
            await self.room.top_up()

    async def _step(self) -> None:
        batch = await self._plan()
        chunks = {request: _chunk(request, count) for request, count in batch.items() if count}
        freed, waiters = self.pool.take_unerased(), self._erase_waiters
        self._erase_waiters = []
        sampled = dict(zip(chunks, await self._compute(freed, [*chunks.values()]), strict=True))
        for waiter in waiters:
            waiter.set()
        for request, count in batch.items():
            if not request.done:
                self._advance(request, count, sampled.get(request))
        if batch:
            self._work.set()
        self._stepped.set()
        await asyncio.sleep(0)  # Lets the handlers send this step's tokens.

    async def _plan(self) -> Batch:
        while True:
            try:
                return self.scheduler.plan()
            except Shortage as shortage:
                request = shortage.request
            try:
                await self.room.relieve(request)
            except Refusal as refusal:
                self.end(request, refusal)
            await asyncio.sleep(0)  # Many shortages in a row must not hold up the handlers.

    async def _compute(self, freed: list[int], chunks: list[Chunk]) -> list[Sampled | None]:
        def compute() -> list[Sampled | None]:
            if freed:
                self.runner.zero(freed)
            return self.runner.step(chunks) if chunks else []

        started = time.perf_counter()
        if self._executor and (freed or chunks):
            results = await asyncio.get_running_loop().run_in_executor(self._executor, compute)
        else:
            results = compute()
        if chunks:
            self.stats.steps += 1
            self.stats.step_seconds += time.perf_counter() - started
            self.stats.computed_tokens += sum(len(chunk.token_ids) for chunk in chunks)
        return results

    def _advance(self, request: Request, num_tokens: int, sampled: Sampled | None) -> None:
        request.num_computed += num_tokens
        self._chains.publish(request)
        if sampled:
            self.stats.generated_tokens += 1
            request.append(sampled)
            if request.has_listed and len(request.logprobs) == 1:
                self.outbox.flush(request.tenant)  # Others can now be routed to the whole prompt.
        elif not request.num_uncomputed:  # It only fills the cache.
            request.finish_reason = public.FINISH_REASON_LENGTH
        elif request.num_computed - num_tokens == request.cached_tokens:
            request.changed.set()  # So that the gateway can meter a cancel during a long prefill.
        if request.finish_reason:
            try:
                if request.spec.pin_seconds:
                    self.pins.check_fits(request)  # Other pins may have come since it was queued.
                self.end(request)
            except Refusal as refusal:
                self.end(request, refusal)

    def _admitted(self, request: Request, prefix: list[Block]) -> None:
        reused_tokens = len(prefix) * self.block_size
        if request.cached_tokens is not None:
            # Back from preemption. Finding its own blocks is no hit; losing reused ones undoes one.
            request.cached_tokens = min(request.cached_tokens, reused_tokens)
            return
        request.cached_tokens = reused_tokens
        request.miss_reason = self.misses.explain(request, len(prefix))
        self.stats.admitted(request, prefix)

    def _check(self, request: Request) -> None:
        invalid = grpc.StatusCode.INVALID_ARGUMENT
        num_tokens = request.num_input + request.spec.max_tokens
        if not request.num_input or num_tokens > self.context_tokens:
            raise Refusal(
                invalid, f"input and max_tokens must be 1 to {self.context_tokens} tokens in all"
            )
        if np.frombuffer(request.tokens, np.uint32).max() >= self.runner.vocab_size:
            raise Refusal(invalid, f"token_ids must be below {self.runner.vocab_size}")
        if self.scheduler.queue_length(request.tenant) >= self._max_waiting:
            raise Refusal(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the queue is full: {self._max_waiting} of this tenant's requests are waiting",
                retry_seconds=1,
            )
        if request.spec.pin_seconds:
            self.pins.check_fits(request)


def _chunk(request: Request, num_tokens: int) -> Chunk:
    start, end = request.num_computed, request.num_computed + num_tokens
    wants_token = end == len(request.tokens) and request.spec.max_tokens
    sampling = request.sampling if wants_token else None
    return Chunk(request.tokens[start:end].tolist(), start, request.table, sampling)
