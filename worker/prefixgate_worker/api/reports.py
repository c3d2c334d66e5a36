"""What the worker tells operators: each tenant's part of the pool, and how the index compares."""

import asyncio
from collections.abc import Iterable, Sequence

from prefixgate.internal.runtime.serving import wait_for
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_worker.index_sync.link import Link
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.serving import ServingEngine

_FLUSH_SECONDS = 1.0
_COMPARED_AT_ONCE = 8


async def report(engine: ServingEngine, tenants: Sequence[str]) -> pb.ReportResponse:
    await engine.refresh(tenants)
    occupancy = engine.occupancy()
    statuses = [engine.cache_status(tenant) for tenant in tenants]
    engine.stats.recent_inputs.add_to(statuses)
    return pb.ReportResponse(
        total_blocks=occupancy.total_blocks,
        free_blocks=occupancy.free_blocks,
        running_requests=occupancy.running_requests,
        waiting_requests=occupancy.waiting_requests,
        tenants=statuses,
    )


async def compare(
    engine: ServingEngine, outbox: Outbox, link: Link, tenants: Iterable[str]
) -> pb.CompareResponse:
    """Raises Refusal if the index cannot be read."""
    await engine.refresh([], counts_leaks=True)
    response = pb.CompareResponse(leaked_blocks=engine.num_leaked())
    left = {*tenants, *outbox.holders()}

    async def compare_one(tenant: str) -> None:
        await wait_for(outbox.flush(tenant), _FLUSH_SECONDS)
        entries: set[tuple[bytes, int]] = set()
        leases: set[bytes] = set()
        async for page in link.inspect(tenant):
            entries.update((entry.hash, entry.block) for entry in page.entries)
            leases.update(page.lease_ids)
        cached = outbox.entries(tenant)
        response.leaked_blocks += len(cached - entries)  # The index would never evict these.
        response.stale_entries += len(entries - cached)
        response.stale_leases += len(leases - outbox.lease_ids(tenant))
        response.leases += len(leases)
        response.entries += len(entries)

    async def work() -> None:
        while left:
            await compare_one(left.pop())

    try:
        await asyncio.gather(*(work() for _ in range(_COMPARED_AT_ONCE)))
    finally:
        left.clear()  # One failure stops them all.
    return response
