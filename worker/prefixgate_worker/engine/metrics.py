"""The metrics that only our own engine has: of its steps, its shares and its tiers."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from prefixgate.internal.runtime.telemetry import by_label
from prefixgate_worker.engine import readings
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.store.tier import StoreTier


def collect(engine: Engine) -> Iterator[Metric]:
    yield from _steps(engine)
    yield from _pool(engine)
    if engine.store:
        yield from _store(engine.store)


def _steps(engine: Engine) -> Iterator[Metric]:
    stats = engine.stats
    for name, description, value in [
        ("drafted_tokens", "Tokens guessed from a request's context.", stats.drafted_tokens),
        ("accepted_tokens", "Drafted tokens that saved a step.", stats.accepted_tokens),
        ("steps", "Model steps.", stats.steps),
        ("busy_seconds", "Time spent in model steps.", stats.step_seconds),
        ("preemptions", "Running requests sent back to wait.", stats.preemptions),
    ]:
        yield CounterMetricFamily(f"prefixgate_worker_{name}", description, value)
    yield GaugeMetricFamily(
        "prefixgate_worker_exact",
        "1 if the worker's answers are identical to the last bit.",
        engine.runner.is_exact,
    )


def _pool(engine: Engine) -> Iterator[Metric]:
    parts = readings.parts_by_label(engine)
    yield GaugeMetricFamily(
        "prefixgate_worker_reserved_ratio",
        "All tenants' reservations over the blocks that the pool has for them.",
        engine.kv.quotas.reserved_ratio(),
    )
    yield by_label(
        GaugeMetricFamily(
            "prefixgate_tenant_share_tokens",
            "Tokens of the pool that are protected for a tenant.",
            labels=["tenant"],
        ),
        {label: part.share for label, part in parts.items()},
    )
    yield by_label(
        GaugeMetricFamily(
            "prefixgate_worker_tier_blocks", "The pool's size in each tier.", labels=["tier"]
        ),
        {"device": engine.runner.num_blocks, "host": engine.runner.num_host_blocks},
    )
    held = GaugeMetricFamily(
        "prefixgate_tenant_tier_tokens",
        "Where a tenant's held tokens lie.",
        labels=["tenant", "tier"],
    )
    for label, part in parts.items():
        on_host = min(part.on_host, part.held)  # A freed block leaves at the next step.
        held.add_metric([label, "device"], part.held - on_host)
        held.add_metric([label, "host"], on_host)
    yield held


def _store(store: StoreTier) -> Iterator[Metric]:
    for name, description, outcomes in [
        ("loads", "Requests whose prefix was in the store.", store.reader.outcomes),
        ("writes", "Runs offered to the store.", store.writer.outcomes),
    ]:
        family = CounterMetricFamily(f"prefixgate_store_{name}", description, labels=["outcome"])
        yield by_label(family, outcomes)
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
