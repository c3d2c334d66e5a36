"""The Prometheus metrics of any worker. A scrape reads the engine, and changes nothing."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from prefixgate.internal.runtime.telemetry import by_label
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.serving import ServingEngine


def name_the_model(registry: CollectorRegistry, model: str) -> None:
    """A series to join on, since the worker's others have no label for the model."""
    info = Gauge(
        "prefixgate_worker_info", "Always 1. Names the model.", ["model"], registry=registry
    )
    info.labels(model).set(1)


class EngineCollector(Collector):
    def __init__(self, engine: ServingEngine, outbox: Outbox) -> None:
        self._engine = engine
        self._outbox = outbox

    def collect(self) -> Iterator[Metric]:
        yield from self._pool_and_queue()
        yield from self._work()
        yield from self._tenants()
        yield from self._engine.metrics()

    def _pool_and_queue(self) -> Iterator[Metric]:
        now = self._engine.occupancy()
        cached = now.total_blocks - now.free_blocks - now.blocks_in_use
        yield by_label(
            GaugeMetricFamily(
                "prefixgate_worker_blocks",
                "The pool's blocks: `free`, `cached` or `in_use`.",
                labels=["state"],
            ),
            {"free": now.free_blocks, "cached": cached, "in_use": now.blocks_in_use},
        )
        yield by_label(
            GaugeMetricFamily(
                "prefixgate_worker_requests",
                "Requests that are `running` or `waiting`.",
                labels=["state"],
            ),
            {"running": now.running_requests, "waiting": now.waiting_requests},
        )
        yield GaugeMetricFamily(
            "prefixgate_worker_index_away",
            "1 while the worker cannot keep the index up to date.",
            self._outbox.is_unavailable,
        )

    def _work(self) -> Iterator[Metric]:
        stats = self._engine.stats
        yield CounterMetricFamily(
            "prefixgate_worker_computed_tokens",
            "Tokens run through the model, without wrong drafts.",
            stats.computed_tokens,
        )
        yield CounterMetricFamily(
            "prefixgate_worker_generated_tokens", "Tokens sampled.", stats.generated_tokens
        )
        yield CounterMetricFamily(
            "prefixgate_worker_stale_plans",
            "Requests for which the index named a block that had gone.",
            stats.stale_plans,
        )
        yield CounterMetricFamily(
            "prefixgate_worker_inventories",
            "Times that a tenant's blocks were sent again, to repair the index.",
            self._outbox.num_inventories,
        )
        yield by_label(
            CounterMetricFamily(
                "prefixgate_worker_reused_blocks",
                "Blocks reused: `planned` by the index, `extended` by the worker, or `public`.",
                labels=["source"],
            ),
            stats.reused_blocks,
        )

    def _tenants(self) -> Iterator[Metric]:
        stats = self._engine.stats
        yield by_label(
            GaugeMetricFamily(
                "prefixgate_tenant_held_tokens",
                "Tokens in a tenant's blocks, cached or in use.",
                labels=["tenant"],
            ),
            self._engine.held_tokens(),
        )
        evicted = CounterMetricFamily(
            "prefixgate_evicted_blocks",
            "Blocks dropped: for space by the `index` or the `worker`, by `ttl` or `purge`, or as "
            "part of a `superseded` snapshot.",
            labels=["tenant", "cause"],
        )
        for label, causes in stats.dropped_blocks.items():
            for cause, count in causes.items():
                evicted.add_metric([label, cause], count)
        yield evicted
        reused = CounterMetricFamily(
            "prefixgate_reused_tokens",
            "Reused tokens, by where they were: `device`, `host` or `store`.",
            labels=["tenant", "tier"],
        )
        for label, tiers in stats.reused_tokens.items():
            for tier, count in tiers.items():
                reused.add_metric([label, tier], count)
        yield reused
        yield by_label(
            CounterMetricFamily(
                "prefixgate_grammar_compile_seconds",
                "CPU time spent compiling a tenant's schemas, refused ones included.",
                labels=["tenant"],
            ),
            stats.compile_seconds,
        )
