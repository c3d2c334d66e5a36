"""JSON logs, and what the services' metrics have in common."""

import logging
import sys
from collections.abc import Mapping

import structlog
from prometheus_client import CollectorRegistry, Metric, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from prefixgate.internal.config.full_names import id_of, name_of

# Tenants' names cannot start with an underscore.
OTHER_TENANTS = "_other"
NO_TENANT = "_unknown"

LATENCY_BUCKETS = (
    *(0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1, 2.5, 5, 10, 30, 60),
)


def configure_logging(service: str, level: str) -> None:
    """Sends one JSON object per line to stderr, for this package and for libraries."""
    structlog.contextvars.bind_contextvars(service=service)
    processors: list[structlog.typing.Processor] = [
        structlog.contextvars.merge_contextvars,
        _split_full_name,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,  # Without local variables, which hold prompts.
    ]
    render = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[*processors, render],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
        cache_logger_on_first_use=True,
    )
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: not _is_hang_up(record))
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(processor=render, foreign_pre_chain=processors)
    )
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)


def _is_hang_up(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if a write fails before it has seen that the caller is gone.

    A write that it refused to start, which would be a fault of ours, has another message.
    """
    error = record.exc_info[1] if record.exc_info else None
    return record.name.startswith("grpc.") and str(error).startswith('Failed "execute_batch"')


def _split_full_name(
    logger: object, method: str, line: structlog.typing.EventDict
) -> structlog.typing.EventDict:
    if tenant_id := id_of(line.get("tenant", "")):
        line["tenant"], line["tenant_id"] = name_of(line["tenant"]), tenant_id
    return line


def log_rejected_file(error: Exception) -> None:
    structlog.get_logger().error("tenants file rejected", error=str(error))


def new_registry() -> CollectorRegistry:
    disable_created_metrics()  # type: ignore[no-untyped-call]
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    return registry


def by_label(
    family: GaugeMetricFamily | CounterMetricFamily, values: Mapping[str, float]
) -> Metric:
    """Fills a family that has one label."""
    for label, value in values.items():
        family.add_metric([label], value)
    return family


class TenantLabels:
    """Caps the series per metric. A label is never taken back, so counters never fall."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._labelled: set[str] = set()

    def __call__(self, tenant: str) -> str:
        name = name_of(tenant)
        if len(self._labelled) < self._limit:
            self._labelled.add(name)
        return name if name in self._labelled else OTHER_TENANTS
