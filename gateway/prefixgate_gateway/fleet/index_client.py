"""Calls the cache services, of which any replica will do."""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import Sequence
from typing import NamedTuple

import grpc
import structlog

from prefixgate.internal.rpc.calls import refusal_in
from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.rpc.discovery import discover
from prefixgate.internal.rpc.multiplex import Call, Multiplexer
from prefixgate.internal.rpc.protocol import check_protocol
from prefixgate.internal.rpc.refusals import Kind
from prefixgate.internal.rpc.stubs import CacheStub
from prefixgate.internal.runtime.outage import Outage
from prefixgate.internal.runtime.serving import Detached, cancel, is_cancelling
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate.internal.v1 import limits_pb2
from prefixgate.v1 import admin_pb2
from prefixgate_gateway.fleet.quota_feed import QuotaFeed
from prefixgate_gateway.telemetry.metrics import GatewayMetrics

_OPEN_SECONDS = 1.0
_RELEASE_SECONDS = 1.0
_LEAST_REPORT_SECONDS = 1.0  # A batch takes longer than a lookup, and no first token waits.

log = structlog.get_logger()


class _Replica(NamedTuple):
    channel: grpc.aio.Channel
    stub: CacheStub
    acquires: Multiplexer
    outage: Outage


class Breaker:
    """A circuit breaker. It skips each name that has failed, but for one trial call a second."""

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

    def has_failed(self, name: str) -> bool:
        return name in self._open_until

    def close(self, name: str) -> None:
        self._open_until.pop(name, None)


class IndexClient:
    def __init__(self, dialer: Dialer, metrics: GatewayMetrics, quotas: QuotaFeed | None) -> None:
        self._dialer = dialer
        self._quotas = quotas
        self._quota_tasks: dict[str, asyncio.Task[None]] = {}
        self._metrics = metrics
        self._replicas: dict[str, _Replica] = {}
        self._round_robin = itertools.count()
        self._by_replica = Breaker()
        self._by_tenant = Breaker()  # A lost Cluster shard takes out some tenants, not all.
        self._tasks = Detached()

    async def run(self, addresses: str) -> None:
        """Follows `addresses` in DNS, and keeps a channel to each replica."""
        try:
            async for found in discover(addresses):
                for address in self._replicas.keys() - found.keys():
                    self._by_replica.close(address)
                    if task := self._quota_tasks.pop(address, None):
                        cancel(task)
                    self._tasks.start(self._replicas.pop(address).channel.close(_RELEASE_SECONDS))
                for address in found.keys() - self._replicas.keys():
                    channel = self._dialer.open(address, found[address])
                    channel.get_state(try_to_connect=True)
                    acquires = Multiplexer(self._dialer, channel)
                    replica = _Replica(channel, CacheStub(channel), acquires, Outage())
                    self._replicas[address] = replica
                    if self._quotas:
                        self._quota_tasks[address] = self._tasks.start(
                            self._quotas.keep_sending(channel)
                        )
        finally:
            await self._tasks.close()
            for replica in self._replicas.values():
                await replica.channel.close()

    async def acquire(
        self, request: pb.AcquireRequest, seconds: float
    ) -> pb.AcquireResponse | None:
        """Looks a prompt up in the index, and leases its match. Returns None if that fails."""
        tenant = request.tenant
        deadline = time.monotonic() + seconds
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

    async def report_use(
        self, reports: Sequence[limits_pb2.Report], seconds: float
    ) -> Sequence[float]:
        """Tells Redis what requests have used of their limits. Returns ReportUseResponse.waits."""
        # A failed batch holds its tenants to this gateway's part of their limits. So it is the
        # trial call of a failed replica only if there is no other.
        if address := self._pick_working_replica() or self._pick_replica():
            try:
                reply = await self._replicas[address].stub.ReportUse(
                    limits_pb2.ReportUseRequest(reports=reports),
                    metadata=self._dialer.metadata,
                    timeout=max(seconds, _LEAST_REPORT_SECONDS),
                )
            except grpc.aio.AioRpcError:
                self._by_replica.fail(address)
            except asyncio.CancelledError:  # Also if the replica has left.
                if is_cancelling():
                    raise
            else:
                self._by_replica.close(address)
                waits: Sequence[float] = reply.waits
                return waits
        return [-1.0] * len(reports)

    def release(self, tenant: str, pool_id: str, lease_id: bytes) -> None:
        """Ends a lease in the background. A failure does no harm, since leases expire."""
        self._tasks.start(self._release(tenant, pool_id, lease_id))

    async def erase_objects(
        self, request: pb.EraseObjectsRequest, seconds: float, *, expects_store: bool
    ) -> str:
        """Erases stored objects. Returns why some may be left, for an operator, or else "".

        A cache service without a store has none left, unless the caller `expects_store`.
        """
        deadline, problem = time.monotonic() + seconds, "no cache service is known"
        for address in sorted(self._replicas, key=self._by_replica.has_failed):
            if (left := deadline - time.monotonic()) <= 0 or address not in self._replicas:
                continue
            try:
                reply = await self._replicas[address].stub.EraseObjects(
                    request, metadata=self._dialer.metadata, timeout=left
                )
                check_protocol(reply)
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.FAILED_PRECONDITION and not expects_store:
                    return ""
                problem = f"the cache service at {address} ({error.code().name}: {error.details()})"
                if (refusal := refusal_in(error)) and refusal.kind is Kind.STORE_UNAVAILABLE:
                    break
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    self._by_replica.fail(address)  # So that a retry starts with another.
            except asyncio.CancelledError:
                if is_cancelling():
                    raise
                problem = "the cache service left"
            else:
                return ""
        return problem

    async def describe_replicas(self, seconds: float) -> list[admin_pb2.CacheService]:
        """Asks every cache service for its version, and returns them in order of address."""
        replicas = sorted(self._replicas.items())
        return await asyncio.gather(*(self._describe(*each, seconds) for each in replicas))

    async def _describe(
        self, address: str, replica: _Replica, seconds: float
    ) -> admin_pb2.CacheService:
        described = admin_pb2.CacheService(address=address)
        try:
            reply = await replica.stub.GetVersion(
                pb.GetVersionRequest(), metadata=self._dialer.metadata, timeout=seconds
            )
            described.version = reply.version
        except grpc.aio.AioRpcError as error:
            if error.code() != grpc.StatusCode.UNIMPLEMENTED:  # An older release lacks the call.
                described.problem = f"{error.code().name}: {error.details()}"
        except asyncio.CancelledError:
            if is_cancelling():
                raise
            described.problem = "no longer in DNS"
        return described

    async def _call(
        self, address: str, request: pb.AcquireRequest, seconds: float
    ) -> pb.AcquireResponse:
        call = self._replicas[address].acquires.call(request, seconds)
        started = time.perf_counter()
        try:
            return await _reply(call)
        except asyncio.CancelledError:
            self._tasks.start(self._release_when_made(request, call))  # It may yet make a lease.
            raise
        finally:
            self._metrics.acquire_seconds.observe(time.perf_counter() - started)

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

    def _pick_working_replica(self) -> str | None:
        working = [each for each in self._replicas if not self._by_replica.has_failed(each)]
        return random.choice(working) if working else None

    def _pick_replica(self) -> str | None:
        addresses = list(self._replicas)
        start = next(self._round_robin) % max(1, len(addresses))
        return next(filter(self._by_replica.allows, addresses[start:] + addresses[:start]), None)


async def _reply(call: Call) -> pb.AcquireResponse:
    reply = pb.AcquireResponse.FromString(await call.read() or b"")
    check_protocol(reply)
    return reply
