"""Making room in the pool: the index evicts first, then the worker, then requests give way."""

import asyncio
from collections.abc import Iterable
from dataclasses import replace

import grpc

from prefixgate.internal.cache.eviction import Eviction, Standing
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.serving import wait_for
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate_worker.engine.scheduler import Scheduler
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.kv.blocks import PUBLIC, BlockPool, Cause
from prefixgate_worker.kv.manager import Chains
from prefixgate_worker.kv.pins import Pins
from prefixgate_worker.kv.quotas import Quotas
from prefixgate_worker.request import Request

_INDEX_WAIT_SECONDS = 0.25
_NOTHING_AWAITED = (PUBLIC, 0)  # a tenant, and a number of blocks


class RoomMaker:
    def __init__(
        self,
        pool: BlockPool,
        outbox: Outbox,
        chains: Chains,
        quotas: Quotas,
        scheduler: Scheduler,
        pins: Pins,
        protection_seconds: float,
    ) -> None:
        self._pool = pool
        self._outbox = outbox
        self._chains = chains
        self._quotas = quotas
        self._scheduler = scheduler
        self._pins = pins
        self._protection_seconds = protection_seconds
        self._awaited = _NOTHING_AWAITED
        self._overdue: asyncio.Event | None = None
        outbox.describe_room = self._describe

    async def top_up(self) -> None:
        """Restores the watermark and the tenants' ceilings."""
        if self._wanted() or self._any_over_ceiling():
            wanted = 0 if await self._ask_index() else self._wanted()
            if wanted or self._any_over_ceiling():
                self._evict(wanted, self._standings().values())

    async def relieve(self, request: Request) -> None:
        """Frees blocks for the request, or makes it or another wait. Raises Refusal if hopeless."""
        if not self._could_ever_fit(request):  # Known before it costs anyone a block or a pin.
            raise _no_room(request)
        prefix = [] if request.blocks else self._chains.match(request)
        missing = request.num_blocks_needed - len(prefix or request.blocks)
        self._pool.retain(prefix)  # Do not make room out of what it is about to reuse.
        self._chains.lease(request, len(prefix))
        self._awaited = (request.tenant, missing)
        try:
            await self._ask_index()
            if not request.done and missing > self._pool.num_free:
                self._evict(missing - self._pool.num_free, self._standings().values())
                if missing > self._pool.num_free:
                    self._give_way(request, missing - self._pool.num_free)
        finally:
            self._awaited = _NOTHING_AWAITED
            self._pool.release(prefix)

    def _give_way(self, request: Request, short: int) -> None:
        """All that is left is in use or protected. Takes the mildest step that can help."""
        standings = self._standings()
        over_share = {tenant for tenant, s in standings.items() if s.usage > s.share}
        entitled = request.tenant not in over_share
        running = list(self._scheduler.running())
        borrowers = [each for each in running if each.tenant in over_share]
        if victim := _choose_victim(request, borrowers, standings):
            if entitled or request.blocks:
                self._scheduler.preempt(victim)
            else:
                self._scheduler.defer(request)
            return
        if self._pins.break_one(over_share if entitled else {request.tenant}):
            return
        # The request is larger than its tenant's share. Refusing it would let many small tenants
        # block each other, so it takes what it needs, but not out of a reservation.
        if self._num_unreserved_idle(standings) >= short:
            only_reserved = [replace(s, share=s.reserved) for s in standings.values()]
            if self._evict(short, only_reserved):
                return
        if any(each is not request for each in running):
            self._scheduler.defer(request)
            return
        if self._pins.break_one({t for t, s in standings.items() if s.usage > s.reserved}):
            return
        if self._quotas.reserved_ratio() >= 1:  # Those promises could never all be kept.
            unprotected = [replace(s, share=0, reserved=0) for s in standings.values()]
            if self._evict(short, unprotected) or self._pins.break_one(set(standings)):
                return
        raise _no_room(request)

    def _could_ever_fit(self, request: Request) -> bool:
        if not 0 < self._quotas.reserved_ratio() < 1:
            return True
        others = (s for s in self._standings().values() if s.tenant != request.tenant)
        kept = sum(min(s.held, s.reserved) for s in others) + self._quotas.held(PUBLIC)
        return request.num_blocks_needed - request.num_public <= self._pool.num_blocks - kept

    async def _ask_index(self) -> bool:
        """Returns whether the index has had its say."""
        if self._eviction(self._wanted(), self._standings().values()).next_cut() is None:
            return True
        if self._overdue and not self._overdue.is_set():
            return False  # Every step would wait for an index that is frozen.
        answer = self._outbox.ask_for_room()
        if not await wait_for(answer, _INDEX_WAIT_SECONDS):
            self._overdue = answer
        return answer.is_set() and not self._outbox.away

    def _describe(self) -> pb.Shortfall:
        room = pb.Shortfall(num_blocks=self._wanted(), protection_seconds=self._protection_seconds)
        for s in self._standings().values():
            room.usages.add(
                tenant=s.tenant,
                held=s.held,
                awaited=s.awaited,
                reserved=s.reserved,
                share=s.share,
                ceiling=s.ceiling,
            )
        return room

    def _evict(self, num_blocks: int, standings: Iterable[Standing]) -> bool:
        """Returns whether any block was freed."""
        before = self._pool.num_free
        eviction = self._eviction(num_blocks, standings)
        while cut := eviction.next_cut():
            count = self._pool.evict(cut.tenant, cut.num_blocks, cut.not_after, Cause.WORKER)
            oldest = self._pool.oldest_leaf(cut.tenant)
            eviction.record(cut, count, oldest.used if oldest else None)
        return self._pool.num_free > before

    def _eviction(self, num_blocks: int, standings: Iterable[Standing]) -> Eviction:
        leaves = (self._pool.oldest_leaf(tenant) for tenant in self._pool.holdings)
        oldest = {leaf.tenant: leaf.used for leaf in leaves if leaf}
        lapsed_before = self._pool.clock() - self._protection_seconds
        return Eviction(num_blocks, standings, oldest, lapsed_before)

    def _standings(self) -> dict[str, Standing]:
        return self._quotas.standings(*self._awaited)

    def _wanted(self) -> int:
        return max(0, self._awaited[1] + self._quotas.watermark - self._pool.num_free)

    def _any_over_ceiling(self) -> bool:
        return any(self._quotas.held(t) > ceiling for t, ceiling in self._quotas.ceilings.items())

    def _num_unreserved_idle(self, standings: dict[str, Standing]) -> int:
        total = 0
        for tenant, standing in standings.items():
            if holding := self._pool.holdings.get(tenant):
                kept = 0 if standing.awaited else standing.reserved
                total += max(0, holding.num_held - max(kept, holding.num_referenced))
        return total


def _no_room(request: Request) -> Refusal:
    message = f"{len(request.tokens)} tokens do not fit beside other tenants' reservations"
    return Refusal(grpc.StatusCode.RESOURCE_EXHAUSTED, message, retry_seconds=60)


def _choose_victim(
    request: Request, borrowers: list[Request], standings: dict[str, Standing]
) -> Request | None:
    """Returns the newest request of the tenant furthest over its share.

    That is `request` itself only if its tenant has an older one, which will then go on.
    """
    alone = sum(each.tenant == request.tenant for each in borrowers) == 1
    candidates = [each for each in borrowers if not (each is request and alone)]
    excess = {tenant: s.usage - s.share for tenant, s in standings.items()}
    return max(reversed(candidates), key=lambda each: excess[each.tenant], default=None)
