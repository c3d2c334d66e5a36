"""The quotas of the database's tenants on the wire, and the service that takes them in."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import lru_cache
from typing import Any

import grpc

from prefixgate.internal.client.admin_wire import quotas_message, quotas_of
from prefixgate.internal.config.quotas import NAMES, Quota, QuotaChanges
from prefixgate.internal.rpc.calls import Context
from prefixgate.internal.v1 import quotas_pb2 as pb
from prefixgate.internal.v1 import quotas_pb2_grpc
from prefixgate.v1.admin_pb2 import Quotas


def message_of(quota: Quota) -> Quotas:
    return quotas_message({name: getattr(quota, name) for name in NAMES})


@lru_cache(1024)  # Most tenants are on one of a few plans.
def _quota_of(serialized: bytes) -> Quota:
    return Quota.model_validate(quotas_of(Quotas.FromString(serialized)))


class QuotaService(quotas_pb2_grpc.QuotaServiceServicer):
    """Merges what all gateways say, and hands `apply` only what is new, one batch at a time."""

    def __init__(self, apply: Callable[[QuotaChanges], Awaitable[None]]) -> None:
        self._apply = apply
        self._known: dict[str, tuple[float, Quota | None]] = {}
        self._lock = asyncio.Lock()

    def add_to(self, server: grpc.aio.Server) -> None:
        quotas_pb2_grpc.add_QuotaServiceServicer_to_server(self, server)

    def is_deleted(self, tenant: str) -> bool:
        return tenant in self._known and self._known[tenant][1] is None

    async def Follow(self, requests: Any, context: Context) -> None:  # type: ignore[override]
        await context.write(pb.FollowResponse())
        async for request in requests:
            # Shielded: what has been noted is not news when the next gateway says it.
            await asyncio.shield(self._merge(request))
            await context.write(pb.FollowResponse())

    async def _merge(self, request: pb.FollowRequest) -> None:
        async with self._lock:
            changes: dict[str, Quota | None] = {}
            for state in request.tenants:
                known = self._known.get(state.tenant)
                if known and state.version < known[0]:
                    continue
                is_live = state.HasField("quotas")
                quota = _quota_of(state.quotas.SerializeToString()) if is_live else None
                self._known[state.tenant] = state.version, quota
                if not known or quota != known[1]:
                    changes[state.tenant] = quota
            if changes:
                await self._apply(changes)
