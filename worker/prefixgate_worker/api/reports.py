"""What the worker tells operators: each tenant's part of the pool, and how the index compares."""

from collections.abc import AsyncIterator, Callable, Iterable

from prefixgate.internal.runtime.serving import wait_for
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.internal.v1.cache_pb2 import InspectResponse
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.kv.blocks import PUBLIC

_FLUSH_SECONDS = 1.0


def report(engine: Engine, tenants: list[str]) -> pb.ReportResponse:
    num_running = sum(1 for _ in engine.scheduler.running())
    response = pb.ReportResponse(
        total_blocks=engine.pool.num_blocks,
        free_blocks=engine.pool.num_free,
        running_requests=num_running,
        waiting_requests=len(engine.requests()) - num_running,
    )
    pinning = {request.tenant for request in engine.pins.requests()}
    size = engine.block_size
    for tenant in tenants:
        standing = engine.quotas.standing(tenant)
        response.tenants.add(
            tenant=tenant,
            held_tokens=standing.held * size,
            pinned_tokens=len(engine.pins.pinned_hashes(tenant)) * size if tenant in pinning else 0,
            share_tokens=standing.share * size,
            reserved_tokens=standing.reserved * size,
            prompt_tokens=engine.stats.prompt_tokens[tenant],
            cached_tokens=engine.stats.cached_tokens[tenant],
        )
    return response


async def compare(
    engine: Engine,
    tenants: Iterable[str],
    inspect: Callable[[str], AsyncIterator[InspectResponse]],
) -> pb.CompareResponse:
    users = [*engine.requests(), *engine.pins.requests()]
    leaked = engine.pool.count_leaked(block for request in users for block in request.blocks)
    response = pb.CompareResponse(leaked_blocks=leaked)
    for tenant in {*tenants, *engine.pool.holdings} - {PUBLIC}:
        if tenant in engine.pool.holdings:
            await wait_for(engine.outbox.flush(tenant), _FLUSH_SECONDS)
        entries: set[tuple[bytes, int]] = set()
        leases: set[bytes] = set()
        async for page in inspect(tenant):
            entries.update((entry.hash, entry.block) for entry in page.entries)
            leases.update(page.lease_ids)
        listed = {(block.hash, block.id) for block in engine.pool.listed(tenant).values()}
        response.leaked_blocks += len(listed - entries)  # The index would never evict these.
        response.stale_entries += len(entries - listed)
        response.stale_leases += len(leases - engine.outbox.leases.get(tenant, {}).keys())
        response.leases += len(leases)
        response.entries += len(entries)
    return response
