"""The native engine's scheduler: continuous batching over the device and its host memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prefixgate_worker.engine.device_shares import device_excess, make_room_on_device
from prefixgate_worker.kv.manager import KVManager
from prefixgate_worker.kv.states import StatefulKVManager
from prefixgate_worker.policy.blocks import Block
from prefixgate_worker.policy.queues import Queues, TenantQueue
from prefixgate_worker.policy.quotas import Need
from prefixgate_worker.policy.scheduling import FairScheduler, StepPlan
from prefixgate_worker.policy.slots import Slots
from prefixgate_worker.request import Request, State


@dataclass
class SchedulerOutput(StepPlan[Request]):
    """A step's plan. Each request in `num_tokens` has the blocks for its tokens."""

    admitted: list[tuple[Request, list[int]]] = field(default_factory=list)  # with blocks reused


class Scheduler(FairScheduler[Request]):
    _plan: SchedulerOutput

    def __init__(
        self,
        kv: KVManager,
        queues: Queues[Request],
        step_tokens: int,
        max_running: int,
        will_load: Callable[[Request, int], bool] | None = None,
    ) -> None:
        """Creates a scheduler that computes about `step_tokens` in each step.

        `will_load(request, n)` says whether the store will extend a cached prefix of n blocks.
        """
        slots = Slots(queues, kv.cache, max_running)
        super().__init__(kv.cache, kv.pins, kv.lifetimes, queues, slots)
        self._kv = kv
        self._states = kv if isinstance(kv, StatefulKVManager) else None
        self._step_tokens = step_tokens
        self._will_load = will_load
        self._prefix: list[Block] = []  # the latest result of `_match`
        self._depth = 0  # and what it returned

    def schedule(self) -> SchedulerOutput:
        """Gives each decoding request one token, and divides the rest of the step among prompts."""
        self._begin_step(SchedulerOutput())
        self._preempt_paused_beyond(self._slots.num_slots)
        self._slots.assign(is_stalled=_awaits_kv)
        self._schedule_decodes()
        num_decodes = len(self._plan.num_tokens)
        num_unused = self._schedule_prefills(self._queues, self._step_tokens, num_decodes)
        self._charge_tokens(self._queues, step_is_full=not num_unused)
        self._queues.charge_step(self._slots.holders)
        return self._plan

    def _schedule_decodes(self) -> None:
        holders = self._slots.holders
        for request in [r for queue in self._queues if queue in holders for r in queue.running]:
            if request.num_uncomputed == 1:
                self._schedule_tokens(request, 1)

    def _schedule_tokens(self, request: Request, count: int) -> bool:
        if not request.is_running:  # This step has just preempted it.
            return False
        if request.is_paused or request.awaits_mask or request.awaits_kv:
            return False
        total = self._plan.num_tokens.get(request, 0) + count
        missing = -(-(request.num_computed + total) // request.block_size) - len(request.blocks)
        if missing > 0:
            if not self._fit(request, missing):
                return False
            self._kv.allocate(request, missing)
        if self._states and total:
            return self._schedule_state(self._states, request, total)
        self._plan.num_tokens[request] = total
        return True

    def _schedule_state(self, kv: StatefulKVManager, request: Request, num_tokens: int) -> bool:
        """Gives the request the pages for up to `num_tokens`, and adds those tokens to the plan.

        Each snapshot inside the chunk needs a slot of its own. Nobody is preempted for that: the
        chunk then ends at the snapshot, and the next step goes on from there.
        """
        table = request.page_table
        if request.num_uncomputed > 1:
            kv.plan_for_followers(request, self._queues.of(request).waiting)
        pages, slot_pages = kv.pages, kv.shape.state_pages
        num_tokens = pages.plan_chunk(request, num_tokens)
        if missing := pages.num_missing(request, num_tokens):
            if not self._fit(request, missing):
                return False
            pages.allocate(request, num_tokens)
        while len(table.slots) < len(table.stops) and self._evict_for(request, slot_pages):
            pages.allocate_slot(request)
        if len(table.slots) < len(table.stops):
            del table.stops[len(table.slots) :]
            num_tokens = table.stops[-1] - request.num_computed
        self._plan.num_tokens[request] = num_tokens
        return True

    def _fit(self, request: Request, count: int) -> bool:
        """Makes room for `count` more of a running request's blocks, or returns False."""
        if self._states and request.page_table.previous and not self._evict_for(request, count):
            self._states.pages.free_previous(request)
        return self._fit_device(request, []) and self._fit_pool(request, count)

    def _evict_for(self, request: Request, count: int) -> bool:
        """Frees `count` blocks for the request if ordinary eviction can. Returns whether it did."""
        kv = self._kv
        if kv.block_map.demand().total() + count > kv.block_map.num_on_device:
            return False
        if count > kv.pool.num_free:
            kv.cache.evict(Need(request.tenant, count))
        return count <= kv.pool.num_free

    def _match(self, request: Request) -> int:
        """Counts the cached public blocks too, even if no snapshot lies at their end.

        Another request's snapshot, or the store's, lets the request reuse those blocks after all.
        """
        self._prefix = self._kv.match(request)
        num_public = min(request.pages.num_cached, request.num_public) if request.pages else 0
        self._depth = max(len(self._prefix), num_public)
        return self._depth

    def _admit(self, request: Request, queue: TenantQueue[Request]) -> bool:
        kv, resumable = self._kv, self._prefix
        will_load = bool(self._will_load and self._will_load(request, self._depth))
        prefix, pages = resumable, kv.pages_of(request, resumable)
        if will_load and self._depth > len(resumable):
            prefix = kv.cache.match(request, self._depth)
        reused = [block.id for block in (*prefix, *pages)]
        missing = request.num_blocks_needed - len(prefix)
        missing_pages = max(0, request.num_pages_needed - len(pages))

        def num_wanted() -> int:
            return missing + missing_pages + sum(each.num_blocks_lacking for each in queue.running)

        if request.keep_seconds:
            self._lifetimes.make_way(request, num_wanted())
        if self._must_fit_share(request) and not (
            self._fits_share(request, num_wanted()) and self._fits_device_share(request, reused)
        ):
            return False
        if not self._fit_device(request, reused):
            return False
        if missing + missing_pages > kv.pool.num_free:
            with kv.cache.touching(request, prefix, pages):
                if not will_load and self._fits_share(request, num_wanted()):
                    # Its share guarantees the other blocks. The index evicts for them meanwhile.
                    missing = min(missing, kv.pool.num_free)
                elif not self._fit_pool(request, missing + missing_pages):
                    return False
        kv.reuse(request, resumable)
        kv.pool.touch(public := prefix[len(resumable) :])
        request.blocks += [block.id for block in public]
        kv.allocate(request, missing)
        if will_load and self._states:
            self._states.pages.allocate_for_load(request)
        request.state = State.RUNNING
        request.awaits_kv = will_load or kv.block_map.num_on_host(reused) > 0
        self._queues.start(request)
        self._slots.holders.add(queue)
        self._plan.admitted.append((request, reused[: len(prefix)]))
        return True

    def _release(self, request: Request, *, was_paused: bool) -> None:
        if was_paused:
            request.give_up_blocks()
        request.state = State.WAITING
        self._kv.free(request)

    def _could_ever_fit(self, request: Request) -> bool:
        return self._kv.could_ever_fit(request)

    def _paused(self) -> Iterator[Request]:
        return (r for queue in self._queues for r in queue.running if r.is_paused)

    def _fits_device_share(self, request: Request, reused: list[int]) -> bool:
        """Returns whether the request fits its tenant's share of the device.

        The deferred tenants count in the division, even if they run nothing.
        """
        if not (demand := self._kv.block_map.demand(request, reused)):
            return True
        demand.update(dict.fromkeys((queue.waiting[0].tenant for queue in self._deferred), 0))
        return device_excess(self._kv, demand)[request.tenant] <= 0

    def _fit_device(self, request: Request, reused: list[int]) -> bool:
        """Preempts until the request fits on the device. Returns False if it is left waiting."""
        block_map = self._kv.block_map
        newcomer = None if request.is_running else request
        while (demand := block_map.demand(newcomer, reused)).total() > block_map.num_on_device:
            if self._preempt_one_paused():
                continue
            verdict = make_room_on_device(self._kv, request, demand, self._queues.running())
            if not self._apply(verdict, request):
                return False
        return True


def _awaits_kv(request: Request) -> bool:
    return request.awaits_kv
