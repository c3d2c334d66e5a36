"""Reports what the engine holds at this moment. None of these functions changes anything."""

from prefixgate.v1.gateway_pb2 import CacheStatus
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.serving import Occupancy
from prefixgate_worker.stats import TenantOccupancy


def occupancy(engine: Engine) -> Occupancy:
    pool, quotas, width = engine.kv.pool, engine.kv.quotas, engine.kv.width
    return Occupancy(
        pool.num_blocks // width,
        pool.num_free // width,
        quotas.num_referenced() // width,
        engine.queues.num_running,
        len(engine.queues.waiting()) + len(engine.grammar_queue.requests()),
    )


def occupancy_by_label(engine: Engine) -> dict[str, TenantOccupancy]:
    tokens_in, on_host = engine.kv.quotas.tokens_in, engine.kv.block_map.on_host
    return engine.stats.sum_by_label(
        (tenant, TenantOccupancy(tokens_in(held), tokens_in(share), tokens_in(on_host[tenant])))
        for tenant, (held, share) in engine.kv.quotas.holders().items()
    )


def cache_status(engine: Engine, tenant: str) -> CacheStatus:
    usage, tokens_in = engine.kv.quotas.usage(tenant), engine.kv.quotas.tokens_in
    return CacheStatus(
        tenant=tenant,
        held_tokens=tokens_in(usage.held),
        pinned_tokens=tokens_in(len(engine.kv.pins.pinned_hashes(tenant))),
        share_tokens=tokens_in(usage.share),
        reserved_tokens=tokens_in(usage.reserved),
        prompt_tokens=engine.stats.prompt_tokens[tenant],
        cached_tokens=engine.stats.cached_tokens[tenant],
    )


def num_leaked(engine: Engine) -> int:
    """Counts the blocks that are neither free, cached, pinned nor in a request's tables."""
    in_tables = [block for request in engine.requests() for block in request.blocks]
    in_tables += [page for each in engine.requests() if each.pages for page in each.pages.ids()]
    return engine.kv.pool.count_leaked([*in_tables, *engine.kv.pins.block_ids()])
