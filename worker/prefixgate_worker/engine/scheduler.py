"""Who runs next: continuous batching, with each step shared between tenants by weight."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from prefixgate_worker.kv.blocks import PUBLIC, Block, BlockPool
from prefixgate_worker.kv.manager import Chains
from prefixgate_worker.kv.quotas import Quotas
from prefixgate_worker.request import Request

# With many tenants, exact parts would cut prompts into slices too thin to compute efficiently.
_MIN_SLICE_TOKENS = 64

Batch = dict[Request, int]  # how many tokens each computes


@dataclass(frozen=True)
class Limits:
    step_tokens: int
    max_running: int
    fair: bool = True


@dataclass(eq=False)
class _Lane:
    """One tenant's requests."""

    tenant: str
    served: float  # tokens computed, divided by weight
    running: list[Request] = field(default_factory=list)  # oldest first
    waiting: deque[Request] = field(default_factory=deque)


class Shortage(Exception):
    """A request needs more blocks than are free. Make room or `defer` it, and plan again."""

    def __init__(self, request: Request) -> None:
        self.request = request


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        chains: Chains,
        quotas: Quotas,
        limits: Limits,
        on_admit: Callable[[Request, list[Block]], None],
    ) -> None:
        self.paused: Counter[str] = Counter()  # tenants whose requests must wait, for a purge
        self.num_preemptions = 0
        self._pool = pool
        self._chains = chains
        self._quotas = quotas
        self._limits = limits
        self._on_admit = on_admit
        self._lanes: dict[str, _Lane] = {}  # only those with requests
        self._ahead: dict[str, float] = {}  # `served` of tenants that left while others stayed
        self._deferred: set[_Lane] = set()

    def running(self) -> Iterator[Request]:
        return (request for lane in self._lanes.values() for request in lane.running)

    def waiting(self) -> Iterator[Request]:
        return (request for lane in self._lanes.values() for request in lane.waiting)

    def queue_length(self, tenant: str) -> int:
        lane = self._lanes.get(self._lane_name(tenant))
        return len(lane.waiting) if lane else 0

    def add(self, request: Request) -> None:
        name = self._lane_name(request.tenant)
        if name not in self._lanes:
            # It starts level with the least served, so idle time earns no credit.
            level = min((lane.served for lane in self._lanes.values()), default=0.0)
            self._lanes[name] = _Lane(name, max(level, self._ahead.pop(name, 0.0)))
        self._lanes[name].waiting.append(request)

    def remove(self, request: Request) -> None:
        lane = self._lane(request)
        (lane.running if request.blocks else lane.waiting).remove(request)
        if not lane.running and not lane.waiting:
            del self._lanes[lane.tenant]
            self._ahead[lane.tenant] = lane.served
            if not self._lanes:
                self._ahead.clear()

    def preempt(self, request: Request) -> None:
        """Takes back a running request's blocks. It recomputes those that are then evicted."""
        lane = self._lane(request)
        self._deferred.add(lane)  # Or it would take them straight back.
        lane.running.remove(request)
        lane.waiting.appendleft(request)
        self._chains.let_go(request)
        self.num_preemptions += 1

    def defer(self, request: Request) -> None:
        """Admits no more of this tenant's requests until the next step."""
        if request.blocks:
            self.preempt(request)
        else:
            self._deferred.add(self._lane(request))

    def plan(self) -> Batch:
        """Returns the next step, whose requests all have their blocks. Raises Shortage."""
        batch: Batch = {}
        for request in self.running():
            if request.num_uncomputed == 1:
                if not self._chains.grow(request):
                    raise Shortage(request)
                batch[request] = 1

        step_tokens = self._limits.step_tokens
        budget = max(step_tokens - len(batch), step_tokens // 4, 1)
        newest_first = [*self._lanes.values()][::-1]  # An arrival wins its tie with the others.
        lanes = sorted(newest_first, key=lambda lane: lane.served)
        if len(lanes) > 1:
            total_weight = sum(self._weight(lane) for lane in lanes)
            for lane in lanes:
                part = math.ceil(step_tokens * self._weight(lane) / total_weight)
                part -= sum(request.num_uncomputed == 1 for request in lane.running)
                budget -= self._fill(batch, lane, min(budget, max(part, _MIN_SLICE_TOKENS)))
        for lane in lanes:
            budget -= self._fill(batch, lane, budget)

        self._charge(batch, is_full=not budget)
        self._deferred.clear()
        return batch

    def _charge(self, batch: Batch, *, is_full: bool) -> None:
        for request, num_tokens in batch.items():
            lane = self._lane(request)
            lane.served += num_tokens / self._weight(lane)
        # A tenant that got all it asked for, as in a slow decode, must not save up credit.
        lanes = self._lanes.values()
        wanting = [
            lane.served
            for lane in (lanes if is_full else ())
            if lane.waiting or any(r.num_uncomputed > batch.get(r, 0) for r in lane.running)
        ]
        level = min(wanting, default=max((lane.served for lane in lanes), default=0.0))
        for lane in lanes:
            lane.served = max(lane.served, level)

    def _fill(self, batch: Batch, lane: _Lane, budget: int) -> int:
        """Adds up to `budget` of a lane's prompt tokens, oldest request first. Returns how many."""
        left = budget
        requests = self._runnable(batch, lane)
        while left and (request := next(requests, None)):
            taken = batch.get(request, 0)
            more = min(left, request.num_uncomputed - taken)
            batch[request] = taken + more
            left -= more
        return budget - left

    def _runnable(self, batch: Batch, lane: _Lane) -> Iterator[Request]:
        """Lazy, so that a request takes blocks only in the step that starts to fill them."""
        yield from list(lane.running)
        for request in list(lane.waiting):
            if lane in self._deferred:
                return
            if request.tenant in self.paused:
                continue
            prefix = self._chains.match(request)
            if self._is_being_computed(request, len(prefix), lane):
                continue
            missing = request.num_blocks_needed - len(prefix)
            if not self._may_overtake(request, missing) or not self._free_a_slot(batch, lane):
                return
            if missing > self._pool.num_free:
                raise Shortage(request)
            self._on_admit(request, prefix)
            self._chains.take(request, prefix)
            self._chains.grow(request)
            lane.waiting.remove(request)
            lane.running.append(request)
            yield request

    def _is_being_computed(self, request: Request, depth: int, lane: _Lane) -> bool:
        """Whether a running request is about to list the next block, as in a cold burst."""
        if not request.num_public <= depth < request.num_reusable:
            return False
        return any(
            other.num_published <= depth < len(other.hashes)
            and other.hashes[depth] == request.hashes[depth]
            for other in lane.running
        )

    def _may_overtake(self, request: Request, missing: int) -> bool:
        """While someone waits for room, others start only what fits in their own share."""
        if not self._deferred or request.tenant == PUBLIC:
            return True
        holding = self._pool.holdings.get(request.tenant)
        in_use = holding.num_referenced if holding else 0  # It can evict its idle blocks.
        return in_use + missing <= self._quotas.standing(request.tenant).share

    def _free_a_slot(self, batch: Batch, lane: _Lane) -> bool:
        """In a full batch, takes a place from a tenant that would still have more than `lane`."""
        lanes = self._lanes.values()
        if sum(len(each.running) for each in lanes) < self._limits.max_running:
            return True
        rival = max(lanes, key=lambda each: (len(each.running) - 1) / self._weight(each))
        rival_keeps = (len(rival.running) - 1) / self._weight(rival)
        if rival_keeps <= 0 or (lane.running and rival_keeps < self._slots_after_one_more(lane)):
            return False
        batch.pop(rival.running[-1], None)
        self.preempt(rival.running[-1])
        return True

    def _slots_after_one_more(self, lane: _Lane) -> float:
        return (len(lane.running) + 1) / self._weight(lane)

    def _weight(self, lane: _Lane) -> float:
        return self._quotas.of(lane.tenant).weight

    def _lane_name(self, tenant: str) -> str:
        return tenant if self._limits.fair else ""

    def _lane(self, request: Request) -> _Lane:
        return self._lanes[self._lane_name(request.tenant)]
