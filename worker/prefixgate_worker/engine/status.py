"""Reports what the engine holds at this moment. None of these functions changes anything."""

from prefixgate.v1.gateway_pb2 import CacheStatus
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.serving import Occupancy
from prefixgate_worker.stats import TenantOccupancy


def occupancy(engine: Engine) -> Occupancy:
    pool, quotas = engine.kv.pool, engine.kv.quotas
    return Occupancy(
        pool.num_blocks,
        pool.num_free,
        quotas.num_referenced(),
        engine.queues.num_running,
        len(engine.queues.waiting()) + len(engine.grammar_queue.requests()),
    )


def occupancy_by_label(engine: Engine) -> dict[str, TenantOccupancy]:
    size, on_host = engine.block_size, engine.kv.block_map.on_host
    return engine.stats.sum_by_label(
        (tenant, TenantOccupancy(held * size, share * size, on_host[tenant] * size))
        for tenant, (held, share) in engine.kv.quotas.holders().items()
    )


def cache_status(engine: Engine, tenant: str) -> CacheStatus:
    usage, size = engine.kv.quotas.usage(tenant), engine.block_size
    return CacheStatus(
        tenant=tenant,
        held_tokens=usage.held * size,
        pinned_tokens=len(engine.kv.pins.pinned_hashes(tenant)) * size,
        share_tokens=usage.share * size,
        reserved_tokens=usage.reserved * size,
        prompt_tokens=engine.stats.prompt_tokens[tenant],
        cached_tokens=engine.stats.cached_tokens[tenant],
    )


def num_leaked(engine: Engine) -> int:
    """Counts the blocks that are neither free, cached, pinned nor in a request's block table."""
    in_tables = [block for request in engine.requests() for block in request.blocks]
    return engine.kv.pool.count_leaked([*in_tables, *engine.kv.pins.block_ids()])
