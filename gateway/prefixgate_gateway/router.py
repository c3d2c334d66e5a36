"""Chooses a request's worker, by its load and by what the index says that it has cached."""

import asyncio
import contextlib
import itertools
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import grpc
import structlog

from prefixgate.internal.cache.routing import cheapest, load_tokens, rendezvous
from prefixgate.internal.rpc import released
from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.rpc.discovery import discover
from prefixgate.internal.rpc.multiplex import Call, Multiplexer
from prefixgate.internal.rpc.stubs import CacheStub
from prefixgate.internal.runtime.outage import Outage
from prefixgate.internal.runtime.serving import Detached
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate.internal.v1.worker_pb2 import ABILITY_PUBLIC_PREFIXES
from prefixgate_gateway.metrics import GatewayMetrics
from prefixgate_gateway.prompts import Prompt
from prefixgate_gateway.worker import Worker

_OPEN_SECONDS = 1.0
_RELEASE_SECONDS = 1.0

log = structlog.get_logger()


@dataclass(slots=True)
class Route:
    """Where one run of a request goes, and what it can reuse there."""

    worker: Worker
    worker_id: str  # when it was chosen; a restart gives it another
    lease_id: bytes
    num_public_blocks: int
    plan: pb.Plan
    longest_match: int  # on any worker
    index_away: bool
    _load: int = 0

    def book(self, load: int) -> None:
        """Sets the run's part of its worker's load."""
        self.worker.own_load += load - self._load
        self._load = load


class _Replica(NamedTuple):
    channel: grpc.aio.Channel
    stub: CacheStub
    acquires: Multiplexer
    outage: Outage


class Breaker:
    """Skips what has failed, and lets one call a second try it again."""

    def __init__(self) -> None:
        self._open_until: dict[str, float] = {}

    def allows(self, name: str) -> bool:
        if name not in self._open_until:
            return True
        if time.monotonic() < self._open_until[name]:
            return False
        self.fail(name)
        return True

    def fail(self, name: str) -> None:
        self._open_until[name] = time.monotonic() + _OPEN_SECONDS

    def close(self, name: str) -> None:
        self._open_until.pop(name, None)


class Router:
    def __init__(self, dialer: Dialer, timeout_seconds: float, metrics: GatewayMetrics) -> None:
        self._dialer = dialer
        self._timeout_seconds = timeout_seconds
        self._metrics = metrics
        self._replicas: dict[str, _Replica] = {}
        self._turn = itertools.count()
        self._by_replica = Breaker()
        self._by_tenant = Breaker()  # A lost Cluster shard takes out some tenants, not all.
        self._tasks = Detached()

    async def run(self, addresses: str) -> None:
        try:
            async for found in discover(addresses):
                for address in self._replicas.keys() - found.keys():
                    self._by_replica.close(address)
                    self._tasks.start(self._replicas.pop(address).channel.close(_RELEASE_SECONDS))
                for address in found.keys() - self._replicas.keys():
                    channel = self._dialer.open(address, found[address])
                    channel.get_state(try_to_connect=True)
                    acquires = Multiplexer(self._dialer, channel)
                    replica = _Replica(channel, CacheStub(channel), acquires, Outage())
                    self._replicas[address] = replica
        finally:
            await self._tasks.close()
            for replica in self._replicas.values():
                await replica.channel.close()

    async def route(
        self,
        tenant: str,
        prompt: Prompt,
        block_size: int,
        workers: Mapping[str, Worker],
        num_generated: int,
        num_to_generate: int,
    ) -> Route:
        """Never fails. Book 0 when the run ends, and `release` it unless its worker ended it."""
        hashes, lease_id, size = prompt.private_hashes, os.urandom(16), block_size
        # Between equals, a prefix always goes to the same worker, where it may be under way.
        order = list(workers)
        if len(order) > 1:
            order = rendezvous(hashes[0] if hashes else lease_id, order)
        # Of equal matches the first gets the lease, and the least loaded is likeliest to be chosen.
        candidates = [pb.Candidate(pool_id=i) for i in sorted(order, key=lambda i: workers[i].load)]
        request = pb.AcquireRequest(
            tenant=tenant,
            lease_id=lease_id,
            hashes=b"".join(hashes),
            block_size=size,
            candidates=candidates,
        )
        reply = await self._acquire(request) if hashes else None

        # No await from here on, so each request of a burst sees the load of those before it.
        plans = released.plans_of(request, reply) if reply else dict.fromkeys(order, pb.Plan())
        public = {i: _public_blocks(prompt, workers[i]) for i in order}
        cached = {i: (public[i] + plans[i].num_blocks) * size for i in order}
        expected = cached
        if index_away := bool(hashes) and not reply:
            self._metrics.unplanned.inc()
            # Assume that the first in order has the prefix, since that is where it would have gone.
            expected = cached | {order[0]: cached[order[0]] + len(hashes) * size}
        best = cheapest({i: workers[i].load for i in order}, expected)
        longest = reply.plan.num_blocks if reply else 0
        route = Route(workers[best], best, lease_id, public[best], plans[best], longest, index_away)
        route.book(load_tokens(prompt.num_tokens + num_generated - cached[best], num_to_generate))
        if reply and longest and best != reply.pool_id:  # The chosen worker takes its own lease.
            self._tasks.start(self._release(tenant, reply.pool_id, lease_id))
        return route

    def release(self, tenant: str, route: Route) -> None:
        """Ends the route's lease now, in case its worker never saw it. It would expire anyway."""
        if route.plan.num_blocks:
            self._tasks.start(self._release(tenant, route.worker_id, route.lease_id))

    async def _acquire(self, request: pb.AcquireRequest) -> pb.AcquireResponse | None:
        tenant = request.tenant
        deadline = time.monotonic() + self._timeout_seconds
        if self._by_tenant.allows(tenant):
            while (left := deadline - time.monotonic()) > 0 and (address := self._pick_replica()):
                outage = self._replicas[address].outage
                try:
                    reply = await self._call(address, request, left)
                except grpc.aio.AioRpcError as error:
                    if error.code() == grpc.StatusCode.ABORTED:  # Redis failed, not the replica.
                        self._by_replica.close(address)
                        self._by_tenant.fail(tenant)
                        outage.end()
                        break
                    self._by_replica.fail(address)
                    if outage.is_news(str(error.details())):
                        log.warning("cache service away", address=address, error=error.details())
                else:
                    self._by_replica.close(address)
                    self._by_tenant.close(tenant)
                    outage.end()
                    return reply
        return None

    async def _call(
        self, address: str, request: pb.AcquireRequest, seconds: float
    ) -> pb.AcquireResponse:
        call = self._replicas[address].acquires.call(request, seconds)
        try:
            with self._metrics.acquire_seconds.time():
                return await _reply(call)
        except asyncio.CancelledError:
            self._tasks.start(self._release_when_made(request, call))  # It may yet make a lease.
            raise

    async def _release_when_made(self, request: pb.AcquireRequest, call: Call) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError):
            reply = await _reply(call)
            await self._release(request.tenant, reply.pool_id, request.lease_id)

    async def _release(self, tenant: str, pool_id: str, lease_id: bytes) -> None:
        if address := self._pick_replica():
            request = pb.ReleaseRequest(tenant=tenant, pool_id=pool_id, lease_id=lease_id)
            with contextlib.suppress(grpc.aio.AioRpcError):
                await self._replicas[address].stub.Release(
                    request, metadata=self._dialer.metadata, timeout=_RELEASE_SECONDS
                )
                self._by_replica.close(address)

    def _pick_replica(self) -> str | None:
        addresses = list(self._replicas)
        start = next(self._turn) % max(1, len(addresses))
        return next(filter(self._by_replica.allows, addresses[start:] + addresses[:start]), None)


def _public_blocks(prompt: Prompt, worker: Worker) -> int:
    """A worker that holds no public prefixes caches the whole prompt as the tenant's own."""
    return prompt.num_public_blocks if ABILITY_PUBLIC_PREFIXES in worker.abilities else 0


async def _reply(call: Call) -> pb.AcquireResponse:
    return pb.AcquireResponse.FromString(await call.read() or b"")
