"""Chooses a request's worker, by its load and by what the index says is cached or stored."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import dataclass

import structlog

from prefixgate.internal.cache.routing import cheapest, load_tokens, rendezvous
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.runtime import tracing
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate.internal.v1.limits_pb2 import LIMIT_CONCURRENCY
from prefixgate.internal.v1.worker_pb2 import Elsewhere
from prefixgate_gateway.fleet.gaps import NO_GAPS, Gaps
from prefixgate_gateway.fleet.index_client import IndexClient
from prefixgate_gateway.fleet.stored_prefix import RunChains, Stored
from prefixgate_gateway.fleet.worker import Worker
from prefixgate_gateway.limits.permit import Input, Permit
from prefixgate_gateway.prompt.prompt import Prompt
from prefixgate_gateway.telemetry.metrics import GatewayMetrics

# A caller may have seen an answer end before its gateway has reported the free slot.
_RECHECK_SECONDS = (0.01, 0.06, 0.2)
# A shorter repeat is sent whole. Gaps in it would save too little to risk a second lookup.
_MIN_THINNED_BLOCKS = 256
_NO_PLAN = pb.Plan()

log = structlog.get_logger()


@dataclass(slots=True)
class Route:
    """Where one attempt at an answer goes, and what it can reuse there."""

    worker: Worker
    worker_id: str  # when it was chosen; a restart gives it another
    lease_id: bytes
    num_public_blocks: int
    plan: pb.Plan
    stored: Stored | None  # None keeps the worker from using the store
    elsewhere: Elsewhere
    load: int = 0  # Change it with `set_load`.

    def set_load(self, load: int) -> None:
        """Sets the attempt's part of its worker's load."""
        self.worker.own_load += load - self.load
        self.load = load


class Router:
    def __init__(self, index: IndexClient, timeout_seconds: float, metrics: GatewayMetrics) -> None:
        self._index = index
        self._timeout_seconds = timeout_seconds
        self._metrics = metrics
        self._has_warned = False

    async def route(
        self,
        tenant: str,
        prompt: Prompt,
        block_size: int,
        workers: Mapping[str, Worker],
        num_generated: int,
        num_to_generate: int,
        permit: Permit | None,
    ) -> Route:
        """Chooses one of `workers`, and adds the request to its load.

        A `permit` that is not admitted yet is decided on the way, which may raise Refusal.

        When the attempt ends, set the route's load to 0. Also `release` the route, unless its
        worker finished the answer.
        """
        lookup = _Lookup(tenant, prompt, block_size, workers)
        if permit and not permit.is_admitted:
            reply = await self._admit(lookup, permit)
        else:
            reply = await self._acquire(lookup)

        # No await follows a final choice, so each request of a burst sees the load of those before.
        route, num_reused = lookup.choose(reply)
        if lookup.gaps.hide(route.plan.num_blocks):
            # This worker's match is only an upper bound. The others lost with their bounds.
            lookup.fill_gaps()
            lookup.request.ClearField("claim")
            reply = await self._acquire(lookup)
            route, num_reused = lookup.choose(reply)
        route.set_load(load_tokens(prompt.num_tokens + num_generated - num_reused, num_to_generate))
        if route.elsewhere.index_unavailable:
            self._metrics.unplanned.inc()
        if reply and reply.plan.num_blocks and route.worker_id != reply.pool_id:
            # The lease is on another worker's blocks. The chosen worker takes its own.
            self._index.release(tenant, reply.pool_id, route.lease_id)
        return route

    def release(self, tenant: str, route: Route) -> None:
        """Ends the route's lease now, in case its worker never saw it."""
        if route.plan.num_blocks:
            self._index.release(tenant, route.worker_id, route.lease_id)

    async def _admit(self, lookup: "_Lookup", permit: Permit) -> pb.AcquireResponse | None:
        """As `_acquire`, with the request's claim on its limits. Raises Refusal."""
        request, given = lookup.request, lookup.input_of_claim()
        if makes_claim := permit.limiter.is_shared:
            permit.fill_claim(request.claim, given)
        try:
            reply = await self._acquire(lookup)
            for seconds in _RECHECK_SECONDS:
                if not reply or reply.verdict.exceeded != LIMIT_CONCURRENCY:
                    break
                await asyncio.sleep(seconds)
                reply = await self._acquire(lookup)
        except asyncio.CancelledError:
            permit.abandon_claim()
            raise
        try:
            if reply and reply.HasField("verdict"):
                permit.accept(reply.verdict, given)
            else:
                permit.decide_alone(given, has_failed=makes_claim)
        except Refusal:
            if reply and reply.plan.num_blocks:
                self._index.release(request.tenant, reply.pool_id, request.lease_id)
            raise
        return reply if reply and reply.plans else None

    async def _acquire(self, lookup: "_Lookup") -> pb.AcquireResponse | None:
        """Asks the index for each worker's longest match. Returns None if there is no answer."""
        request = lookup.request
        # Even an empty chain is worth asking about: the answer may fill a run.
        if not (request.hashes or request.run_chains or request.HasField("claim")):
            return None
        with tracing.span("lookup", "CLIENT"):
            if trace := tracing.carrier():
                request.trace.update(trace)
            reply = await self._index.acquire(request, self._timeout_seconds)
            if reply and reply.needs_whole_chains:
                lookup.fill_gaps()
                reply = await self._index.acquire(request, self._timeout_seconds)
        if (
            reply
            and request.run_chains
            and reply.plans
            and not (reply.stored_runs or self._has_warned)
        ):
            self._has_warned = True
            problem = "workers have a store, but a cache service has none; give it their --kv-store"
            log.warning("store unused", error=problem)
        return reply


class _Lookup:
    """One question to the index, and the choice of a worker that follows from its answer."""

    def __init__(
        self, tenant: str, prompt: Prompt, block_size: int, workers: Mapping[str, Worker]
    ) -> None:
        self._prompt = prompt
        self._block_size = block_size
        self._workers = workers
        self._num_public = num_public = prompt.num_public_blocks
        self._num_private = max(0, len(prompt.hashes) - num_public)
        self._public = {i: worker.public_blocks(num_public) for i, worker in workers.items()}
        self._chains = RunChains(prompt, block_size, workers)
        self._lease_id = os.urandom(16)
        self._order = self._by_load = [*workers]
        if len(workers) > 1:
            # Between equals, a prefix always goes to the same worker, where it may be under way.
            affinity = prompt.hashes[num_public] if self._num_private else self._lease_id
            self._order = rendezvous(affinity, workers)
            # Of equal matches the first gets the lease. The least loaded is likeliest to be chosen.
            self._by_load = sorted(self._order, key=lambda i: workers[i].load)
        self.request = pb.AcquireRequest(tenant=tenant, lease_id=self._lease_id)
        for pool_id in self._by_load:
            self.request.candidates.add(pool_id=pool_id)
        self.gaps = NO_GAPS
        num_repeated = min(prompt.num_repeated_blocks, len(prompt.hashes))
        self._set_chains(num_repeated if num_repeated - num_public >= _MIN_THINNED_BLOCKS else 0)

    def fill_gaps(self) -> None:
        """Gives the request its whole chains."""
        self.request.ClearField("gaps")
        self._set_chains(0)

    def input_of_claim(self) -> Input:
        return Input(self._prompt.hashes, max(self._public.values()), self._block_size)

    def choose(self, reply: pb.AcquireResponse | None) -> tuple[Route, int]:
        """Returns the route to the cheapest worker, and the tokens that it will not compute."""
        workers, order, public, size = self._workers, self._order, self._public, self._block_size
        if reply:
            plans = dict(zip(self._by_load, reply.plans, strict=True))
            stored = self._chains.stored(reply)
        else:
            plans, stored = dict.fromkeys(order, _NO_PLAN), {}
        cached = {i: (public[i] + plans[i].num_blocks) * size for i in order}
        loadable = {i: s.num_tokens for i, s in stored.items() if not workers[i].store_is_slow}

        expected, best = cached, order[0]
        if index_unavailable := bool(self._num_private) and not reply:
            # Assume that the first in order has the prefix, since that is where it would have gone.
            expected = cached | {best: cached[best] + self._num_private * size}
        if len(order) > 1:
            best = cheapest({i: workers[i].load for i in order}, expected, loadable)

        elsewhere, own = Elsewhere(index_unavailable=index_unavailable), stored.get(best)
        if reply and (longest := reply.plan.num_blocks) > plans[best].num_blocks:
            elsewhere.cached_tokens = (public[best] + longest) * size
        if stored:
            most_stored = max(each.num_tokens for each in stored.values())
            if not own or own.num_tokens < most_stored:
                elsewhere.stored_tokens = most_stored
        else:
            elsewhere.unasked_tokens = self._chains.storable_tokens
        route = Route(
            workers[best], best, self._lease_id, public[best], plans[best], own, elsewhere
        )
        return route, max(cached[best], loadable.get(best, 0))

    def _set_chains(self, num_repeated: int) -> None:
        """Sets the request's chains, with gaps among the prompt's first `num_repeated` blocks."""
        request, self.gaps = self.request, NO_GAPS
        if num_repeated:
            self.gaps = Gaps.within(num_repeated - self._num_public)
            request.gaps.count, request.gaps.stride = self.gaps
        request.hashes = b"".join(self.gaps.thin(self._prompt.hashes, self._num_public))
        self._chains.add_to(request, num_repeated)
