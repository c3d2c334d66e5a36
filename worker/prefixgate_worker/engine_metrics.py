"""The metrics of steps, shares and the store. The native engine and vLLM's plug-in have them."""

from collections.abc import Iterator, Mapping

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from prefixgate.internal.runtime.telemetry import by_label
from prefixgate_worker.stats import Stats, TenantOccupancy
from prefixgate_worker.store.tier import StoreTier


def of_steps(stats: Stats) -> Iterator[Metric]:
    yield CounterMetricFamily(
        "prefixgate_worker_drafted_tokens", "Tokens guessed by speculation.", stats.drafted_tokens
    )
    yield CounterMetricFamily(
        "prefixgate_worker_accepted_tokens",
        "Guessed tokens that were right.",
        stats.accepted_tokens,
    )
    yield CounterMetricFamily("prefixgate_worker_steps", "Model steps.", stats.steps)
    yield CounterMetricFamily(
        "prefixgate_worker_busy_seconds", "Time spent in model steps.", stats.step_seconds
    )
    yield CounterMetricFamily(
        "prefixgate_worker_preemptions", "Running requests sent back to wait.", stats.preemptions
    )


def of_pool(
    occupancies: Mapping[str, TenantOccupancy], reserved_ratio: float, on_device: int, on_host: int
) -> Iterator[Metric]:
    """`occupancies` is by label. The last two arguments are the tiers' sizes in blocks."""
    yield GaugeMetricFamily(
        "prefixgate_worker_reserved_ratio",
        "All reservations, divided by the part of the pool that can be reserved.",
        reserved_ratio,
    )
    yield by_label(
        GaugeMetricFamily(
            "prefixgate_tenant_share_tokens",
            "Tokens of the pool that are protected for a tenant.",
            labels=["tenant"],
        ),
        {label: each.share for label, each in occupancies.items()},
    )
    yield by_label(
        GaugeMetricFamily(
            "prefixgate_worker_tier_blocks",
            "The pool's size: its blocks on the `device`, and in `host` memory.",
            labels=["tier"],
        ),
        {"device": on_device, "host": on_host},
    )
    held = GaugeMetricFamily(
        "prefixgate_tenant_tier_tokens",
        "Tokens in a tenant's blocks, on the `device` or in `host` memory.",
        labels=["tenant", "tier"],
    )
    for label, each in occupancies.items():
        swapped = min(each.on_host, each.held)  # A freed block is unmapped only in the next step.
        held.add_metric([label, "device"], each.held - swapped)
        held.add_metric([label, "host"], swapped)
    yield held


def of_store(store: StoreTier) -> Iterator[Metric]:
    yield by_label(
        CounterMetricFamily(
            "prefixgate_store_loads",
            "Requests for which the store had more of the prompt than the worker.",
            labels=["outcome"],
        ),
        store.reader.outcomes,
    )
    yield by_label(
        CounterMetricFamily(
            "prefixgate_store_writes",
            "Runs of blocks that the worker meant to store.",
            labels=["outcome"],
        ),
        store.writer.outcomes,
    )
    yield GaugeMetricFamily(
        "prefixgate_worker_store_slow",
        "1 while the store is unavailable, or slower than computing.",
        store.speeds.is_slow,
    )
    yield GaugeMetricFamily(
        "prefixgate_worker_store_queued_writes",
        "Runs that wait for the store, or are being written.",
        store.writer.num_pending,
    )
