"""The worker's Prometheus metrics, read from the engine at each scrape."""

from collections import Counter
from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from prefixgate.internal.runtime.telemetry import TenantLabels
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.kv.blocks import PUBLIC, Cause


class EngineCollector(Collector):
    def __init__(self, engine: Engine, max_tenant_labels: int) -> None:
        self._engine = engine
        self._max_tenant_labels = max_tenant_labels
        self._label = TenantLabels(max_tenant_labels)
        self._evicted: Counter[tuple[str, str]] = Counter()

    def collect(self) -> Iterator[Metric]:
        yield from self._pool_and_queue()
        yield from self._work()
        yield from self._tenants()

    def _pool_and_queue(self) -> Iterator[Metric]:
        engine, pool = self._engine, self._engine.pool
        in_use = sum(holding.num_referenced for holding in pool.holdings.values())
        cached = pool.num_blocks - pool.num_free - in_use
        yield _by(
            GaugeMetricFamily("prefixgate_worker_blocks", "The pool's blocks.", labels=["state"]),
            {"free": pool.num_free, "cached": cached, "in_use": in_use},
        )
        running = sum(1 for _ in engine.scheduler.running())
        yield _by(
            GaugeMetricFamily("prefixgate_worker_requests", "Requests held.", labels=["state"]),
            {"running": running, "waiting": len(engine.requests()) - running},
        )
        yield GaugeMetricFamily(
            "prefixgate_worker_reserved_ratio",
            "All tenants' reservations over the pool's room for them.",
            engine.quotas.reserved_ratio(),
        )
        yield GaugeMetricFamily(
            "prefixgate_worker_index_away",
            "1 while the worker cannot keep the index up to date.",
            engine.outbox.away,
        )

    def _work(self) -> Iterator[Metric]:
        engine, stats = self._engine, self._engine.stats
        for name, description, value in [
            ("computed_tokens", "Tokens run through the model.", stats.computed_tokens),
            ("generated_tokens", "Tokens sampled.", stats.generated_tokens),
            ("steps", "Model steps.", stats.steps),
            ("busy_seconds", "Time spent in model steps.", stats.step_seconds),
            ("stale_plans", "Plans that named a block which had gone.", stats.stale_plans),
            (
                "preemptions",
                "Running requests sent back to wait.",
                engine.scheduler.num_preemptions,
            ),
            ("inventories", "Tenants resent to the index.", engine.outbox.num_inventories),
        ]:
            yield CounterMetricFamily(f"prefixgate_worker_{name}", description, value)
        yield _by(
            CounterMetricFamily(
                "prefixgate_worker_reused_blocks",
                "Blocks reused: planned by the index, extended by the worker, or public.",
                labels=["source"],
            ),
            {source: stats.reused_blocks[source] for source in ("planned", "extended", "public")},
        )

    def _tenants(self) -> Iterator[Metric]:
        engine = self._engine
        held: Counter[str] = Counter()
        share: Counter[str] = Counter()
        # If every tenant can have a label, none waits for its first block to get one.
        if len(engine.quotas.tenants) <= self._max_tenant_labels:
            held.update(dict.fromkeys(map(self._label, engine.quotas.tenants), 0))
        for tenant, standing in engine.quotas.standings().items():
            label = self._label(tenant)
            held[label] += standing.held * engine.block_size
            share[label] += standing.share * engine.block_size
        for label in held:
            for cause in Cause:
                self._evicted[label, cause] += 0  # rate() misses a series that starts above 0.
        # Moved under the capped labels, so that tenants who come and go leave nothing behind.
        for (tenant, cause), count in engine.stats.unlisted_blocks.items():
            if tenant != PUBLIC:
                self._evicted[self._label(tenant), cause] += count
        engine.stats.unlisted_blocks.clear()

        for name, description, values in [
            ("held", "Room that a tenant's blocks take.", held),
            ("share", "Room protected for a tenant.", share),
        ]:
            family = GaugeMetricFamily(
                f"prefixgate_tenant_{name}_tokens", description, labels=["tenant"]
            )
            yield _by(family, values)
        evicted = CounterMetricFamily(
            "prefixgate_evicted_blocks",
            "Blocks dropped from the cache.",
            labels=["tenant", "cause"],
        )
        for labels, count in self._evicted.items():
            evicted.add_metric(labels, count)
        yield evicted


def _by(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, int]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
