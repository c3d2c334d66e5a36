"""Erasing a tenant's KV: on request, when it is removed, and when it has been idle too long."""

import asyncio
from collections.abc import Mapping

import grpc
import structlog

from prefixgate.internal.config.tenants import Tenant
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.serving import wait_for
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.kv.blocks import PUBLIC, Cause
from prefixgate_worker.request import Request

SLICE_BLOCKS = 2048  # Other tenants' steps run between slices.
_SWEEP_SECONDS = 0.25
_INDEX_WAIT_SECONDS = 1.0

log = structlog.get_logger()


def purged() -> Refusal:
    return Refusal(grpc.StatusCode.ABORTED, "the tenant's cache was purged")


async def purge(engine: Engine, tenant: str, scope_id: bytes = b"") -> int:
    """Returns, when the blocks are zero, how many were cached. An empty scope means all."""

    def matches(request: Request) -> bool:
        return request.tenant == tenant and scope_id in (b"", request.spec.scope_id)

    # A request admitted now could take a reference to an old block, and keep it from being zeroed.
    engine.scheduler.paused[tenant] += 1
    try:
        for request in filter(matches, engine.requests()):
            engine.end(request, purged())
        engine.pins.remove(matches)
        # Children come first, so each call unlists one block.
        listed = reversed(engine.pool.listed(tenant).values())
        blocks = [block for block in listed if scope_id in (b"", block.scope_id)]
        for start in range(0, max(1, len(blocks)), SLICE_BLOCKS):
            for block in blocks[start : start + SLICE_BLOCKS]:
                if block.hash:
                    engine.pool.unlist(block, Cause.PURGE)
            await engine.erase_freed()
        engine.misses.purged(tenant, scope_id, had_blocks=bool(blocks))
    finally:
        engine.scheduler.paused[tenant] -= 1
        if not engine.scheduler.paused[tenant]:
            del engine.scheduler.paused[tenant]
        engine.wake()
    await wait_for(engine.outbox.flush(tenant), _INDEX_WAIT_SECONDS)
    log.info("purged", tenant=tenant, blocks=len(blocks))
    return len(blocks)


async def set_tenants(engine: Engine, tenants: Mapping[str, Tenant]) -> None:
    """Applies new quotas, and purges the tenants that are gone."""
    removed = engine.quotas.tenants.keys() - tenants.keys()
    engine.quotas.set(tenants)
    engine.wake()
    for tenant in removed:
        await purge(engine, tenant)
        del engine.stats.prompt_tokens[tenant], engine.stats.cached_tokens[tenant]


def expire(engine: Engine) -> None:
    """Ends expired pins, and frees a slice of each tenant's blocks that have outlived its TTL."""
    engine.pins.refresh()
    now = engine.pool.clock()
    for tenant in list(engine.pool.holdings):
        # A public prefix is pinned for as long as it is declared.
        ttl = 0 if tenant == PUBLIC else engine.quotas.of(tenant).idle_ttl_seconds
        if ttl is not None:
            engine.pool.evict(tenant, SLICE_BLOCKS, now - ttl, Cause.TTL)


async def expire_periodically(engine: Engine) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        expire(engine)
        await engine.room.top_up()  # An ended pin may leave its tenant over a ceiling.
