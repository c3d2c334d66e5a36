"""Picks a request's worker: by asking the index, or by hashing while the index is away."""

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

from prefixgate.internal.cache.routing import UNCACHED_WEIGHT, rendezvous
from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.rpc.discovery import discover
from prefixgate.internal.rpc.multiplex import Call, Multiplexer
from prefixgate.internal.rpc.stubs import CacheStub
from prefixgate.internal.runtime.outage import Outage
from prefixgate.internal.runtime.serving import Detached
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate_gateway.fleet import Worker
from prefixgate_gateway.metrics import GatewayMetrics
from prefixgate_gateway.prompts import Prompt

_OPEN_SECONDS = 1.0
_RELEASE_SECONDS = 1.0

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Route:
    worker: Worker
    pool_id: str
    lease_id: bytes
    plan: pb.Plan | None = None
    longest_match: int = 0  # on any worker
    index_away: bool = False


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
    def __init__(
        self, dialer: Dialer, block_size: int, timeout_seconds: float, metrics: GatewayMetrics
    ) -> None:
        self._dialer = dialer
        self._block_size = block_size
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

    async def route(self, tenant: str, prompt: Prompt, workers: Mapping[str, Worker]) -> Route:
        """Never fails. Pass the route to `release` unless its worker ends the request."""
        hashes, lease_id = prompt.private_hashes, os.urandom(16)
        # Between equals, a prefix always goes to the same worker, so a cold burst is computed once.
        order = list(workers)
        if len(order) > 1:
            order = rendezvous(hashes[0] if hashes else lease_id, order)
        if hashes:
            request = pb.AcquireRequest(
                tenant=tenant,
                lease_id=lease_id,
                hashes=b"".join(hashes),
                block_size=self._block_size,
                candidates=[pb.Candidate(pool_id=i, load_tokens=workers[i].load) for i in order],
            )
            if reply := await self._acquire(request):
                worker = workers[reply.pool_id]
                return Route(worker, reply.pool_id, lease_id, reply.plan, reply.longest_match)
            self._metrics.unplanned.inc()
        # Assume that the first in order has the prefix, since that is where it would have gone.
        elsewhere = UNCACHED_WEIGHT * len(hashes) * self._block_size
        best = min(order, key=lambda i: workers[i].load + (0 if i == order[0] else elsewhere))
        return Route(workers[best], best, lease_id, index_away=bool(hashes))

    def release(self, tenant: str, route: Route) -> None:
        """Ends the route's lease now, in case its worker never saw it. It would expire anyway."""
        if route.plan and route.plan.num_blocks:
            self._tasks.start(self._release(tenant, route.pool_id, route.lease_id))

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


async def _reply(call: Call) -> pb.AcquireResponse:
    return pb.AcquireResponse.FromString(await call.read() or b"")
