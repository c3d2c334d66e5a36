"""The worker's Prometheus metrics. A scrape reads the engine, and changes nothing."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Gauge, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from prefixgate_worker.engine import readings
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.index_sync.outbox import Outbox


def name_the_model(registry: CollectorRegistry, model: str) -> None:
    """A series to join on, since the worker's others have no label for the model."""
    info = Gauge("prefixgate_worker_info", "1, with its model.", ["model"], registry=registry)
    info.labels(model).set(1)


class EngineCollector(Collector):
    def __init__(self, engine: Engine, outbox: Outbox) -> None:
        self._engine = engine
        self._outbox = outbox

    def collect(self) -> Iterator[Metric]:
        yield from self._pool_and_queue()
        yield from self._work()
        parts = readings.parts_by_label(self._engine)
        yield from self._tenants(parts)
        yield from self._tiers(parts)
        yield from self._store()

    def _pool_and_queue(self) -> Iterator[Metric]:
        now = readings.occupancy(self._engine)
        cached = now.total_blocks - now.free_blocks - now.blocks_in_use
        yield _by(
            GaugeMetricFamily("prefixgate_worker_blocks", "The pool's blocks.", labels=["state"]),
            {"free": now.free_blocks, "cached": cached, "in_use": now.blocks_in_use},
        )
        yield _by(
            GaugeMetricFamily("prefixgate_worker_requests", "Requests held.", labels=["state"]),
            {"running": now.running_requests, "waiting": now.waiting_requests},
        )
        yield GaugeMetricFamily(
            "prefixgate_worker_reserved_ratio",
            "All tenants' reservations over the blocks that the pool has for them.",
            now.reserved_ratio,
        )
        yield GaugeMetricFamily(
            "prefixgate_worker_exact",
            "1 if the worker's answers are identical to the last bit.",
            self._engine.runner.is_exact,
        )
        yield GaugeMetricFamily(
            "prefixgate_worker_index_away",
            "1 while the worker cannot keep the index up to date.",
            self._outbox.away,
        )

    def _work(self) -> Iterator[Metric]:
        stats = self._engine.stats
        for name, description, value in [
            ("computed_tokens", "Tokens run through the model.", stats.computed_tokens),
            ("generated_tokens", "Tokens sampled.", stats.generated_tokens),
            ("drafted_tokens", "Tokens guessed from a request's context.", stats.drafted_tokens),
            ("accepted_tokens", "Drafted tokens that saved a step.", stats.accepted_tokens),
            ("steps", "Model steps.", stats.steps),
            ("busy_seconds", "Time spent in model steps.", stats.step_seconds),
            ("stale_plans", "Plans that named a block which had gone.", stats.stale_plans),
            ("preemptions", "Running requests sent back to wait.", stats.preemptions),
            ("inventories", "Tenants resent to the index.", self._outbox.num_inventories),
        ]:
            yield CounterMetricFamily(f"prefixgate_worker_{name}", description, value)
        yield _by(
            CounterMetricFamily(
                "prefixgate_worker_reused_blocks",
                "Blocks reused: planned by the index, extended by the worker, or public.",
                labels=["source"],
            ),
            stats.reused_blocks,
        )

    def _tenants(self, parts: Mapping[str, readings.Part]) -> Iterator[Metric]:
        for name, description in [
            ("held", "Tokens of the pool that a tenant's blocks take."),
            ("share", "Tokens of the pool that are protected for a tenant."),
        ]:
            family = GaugeMetricFamily(
                f"prefixgate_tenant_{name}_tokens", description, labels=["tenant"]
            )
            yield _by(family, {label: getattr(part, name) for label, part in parts.items()})
        evicted = CounterMetricFamily(
            "prefixgate_evicted_blocks",
            "Blocks dropped from the cache.",
            labels=["tenant", "cause"],
        )
        for label, counts in self._engine.stats.dropped_blocks.items():
            for cause, count in counts.items():
                evicted.add_metric([label, cause], count)
        yield evicted
        yield _by(
            CounterMetricFamily(
                "prefixgate_grammar_compile_seconds",
                "CPU time spent compiling a tenant's grammars.",
                labels=["tenant"],
            ),
            self._engine.stats.compile_seconds,
        )

    def _tiers(self, parts: Mapping[str, readings.Part]) -> Iterator[Metric]:
        runner, labels = self._engine.runner, ["tenant", "tier"]
        yield _by(
            GaugeMetricFamily(
                "prefixgate_worker_tier_blocks", "The pool's size in each tier.", labels=["tier"]
            ),
            {"device": runner.num_blocks, "host": runner.num_host_blocks},
        )
        held = GaugeMetricFamily(
            "prefixgate_tenant_tier_tokens", "Where a tenant's held tokens lie.", labels=labels
        )
        for label, part in parts.items():
            on_host = min(part.on_host, part.held)  # A freed block leaves at the next step.
            held.add_metric([label, "device"], part.held - on_host)
            held.add_metric([label, "host"], on_host)
        yield held
        reused = CounterMetricFamily(
            "prefixgate_reused_tokens", "Input tokens, by the tier that had them.", labels=labels
        )
        for label, counts in self._engine.stats.reused_tokens.items():
            for tier, count in counts.items():
                reused.add_metric([label, tier], count)
        yield reused

    def _store(self) -> Iterator[Metric]:
        if not (store := self._engine.store):
            return
        for name, description, outcomes in [
            ("loads", "Requests whose prefix was in the store.", store.reader.outcomes),
            ("writes", "Runs offered to the store.", store.writer.outcomes),
        ]:
            family = CounterMetricFamily(
                f"prefixgate_store_{name}", description, labels=["outcome"]
            )
            yield _by(family, outcomes)
        yield GaugeMetricFamily(
            "prefixgate_worker_store_slow",
            "1 while the store is away, or slower than computing.",
            store.speeds.is_slow,
        )
        yield GaugeMetricFamily(
            "prefixgate_worker_store_queued_writes",
            "Runs that wait for the store, or are being written.",
            store.writer.num_pending,
        )


def _by(family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]) -> Metric:
    for label, value in values.items():
        family.add_metric([label], value)
    return family
