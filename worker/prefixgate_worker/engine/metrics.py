"""The native engine's metrics."""

from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from prefixgate_worker import engine_metrics
from prefixgate_worker.engine import status
from prefixgate_worker.engine.engine import Engine


def collect(engine: Engine) -> Iterator[Metric]:
    runner = engine.runner
    yield from engine_metrics.of_steps(engine.stats)
    yield GaugeMetricFamily(
        "prefixgate_worker_exact",
        "1 if the worker's answers are identical to the last bit.",
        runner.is_exact,
    )
    yield from engine_metrics.of_pool(
        status.occupancy_by_label(engine),
        engine.kv.quotas.reserved_ratio(),
        runner.num_blocks // engine.kv.width,
        runner.num_host_blocks // engine.kv.width,
    )
    if engine.store:
        yield from engine_metrics.of_store(engine.store)
