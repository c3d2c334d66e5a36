"""Tells workers and cache services the quotas of the database's tenants, and of their deletion."""

import asyncio
import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import grpc

from prefixgate.internal.config.quotas import QuotaChanges
from prefixgate.internal.rpc.calls import Metadata
from prefixgate.internal.rpc.quotas import message_of
from prefixgate.internal.rpc.stubs import QuotaStub
from prefixgate.internal.v1 import quotas_pb2 as pb

_AT_ONCE = 500  # The peer's other work runs between messages.
_RETRY_SECONDS = 0.1
_UNWANTED_RETRY_SECONDS = 2.0
_DELIVERY_SECONDS = 2.0


@dataclass(eq=False)
class _Peer:
    unsent: set[str] = field(default_factory=set)
    has_changes: asyncio.Event = field(default_factory=asyncio.Event)
    is_current: asyncio.Event = field(default_factory=asyncio.Event)


class QuotaFeed:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._states: dict[str, pb.TenantState] = {}
        self._peers: set[_Peer] = set()  # those that are connected

    def publish(self, quotas: QuotaChanges, vanished: Collection[str], version: float) -> None:
        """Queues these tenants' quotas, or their deletion, for every peer.

        Peers are not told of tenants that have `vanished`, as in a restore, so they erase nothing.
        """
        for tenant in vanished:
            self._states.pop(tenant, None)
        distinct = {id(quota): quota for quota in quotas.values() if quota}  # A plan's are one.
        messages = {key: message_of(quota) for key, quota in distinct.items()}
        for tenant, quota in quotas.items():
            self._states[tenant] = pb.TenantState(
                tenant=tenant, version=version, quotas=messages.get(id(quota))
            )
        for peer in self._peers:
            peer.unsent.difference_update(vanished)
            peer.unsent.update(quotas)
            peer.is_current.clear()
            peer.has_changes.set()

    async def delivered(self) -> None:
        """Waits up to a few seconds, until the connected peers have applied every change."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DELIVERY_SECONDS):
                for peer in [*self._peers]:
                    await peer.is_current.wait()

    async def keep_sending(
        self, channel: grpc.aio.Channel, report: Callable[[bool], object] = lambda _: None
    ) -> None:
        """Keeps one peer current until cancelled. `report` is told whether the peer is current."""
        stub = QuotaStub(channel)
        while True:
            needs_none = False
            try:
                await self._follow(stub, report)
            except grpc.aio.AioRpcError as error:
                # As from a cache service without a store.
                needs_none = error.code() == grpc.StatusCode.UNIMPLEMENTED
            report(needs_none)
            await asyncio.sleep(_UNWANTED_RETRY_SECONDS if needs_none else _RETRY_SECONDS)

    async def _follow(self, stub: QuotaStub, report: Callable[[bool], object]) -> None:
        """Sends every tenant, since the peer may have restarted, and then each change."""
        peer, call = _Peer(), stub.Follow(metadata=self._metadata)
        call.add_done_callback(lambda _: peer.has_changes.set())
        try:
            # Before any write, which could hide the status of a refusal.
            await call.read()
            peer.unsent = set(self._states)
            self._peers.add(peer)
            while not call.done():
                if peer.unsent:
                    count = min(len(peer.unsent), _AT_ONCE)
                    states = [self._states[peer.unsent.pop()] for _ in range(count)]
                    await call.write(pb.FollowRequest(tenants=states))
                    await call.read()
                else:
                    report(True)
                    peer.is_current.set()
                    peer.has_changes.clear()
                    await peer.has_changes.wait()
        except (asyncio.InvalidStateError, grpc.aio.UsageError):
            pass  # The call has ended, or its channel has.
        finally:
            self._peers.discard(peer)
            peer.is_current.set()  # Nobody should wait for it now.
            call.cancel()
