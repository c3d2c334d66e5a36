"""The gateway's Prometheus metrics."""

import grpc
from prometheus_client import Counter, Gauge, Histogram

from prefixgate.internal.runtime.telemetry import (
    LATENCY_BUCKETS,
    NO_TENANT,
    TenantLabels,
    new_registry,
)
from prefixgate.v1 import gateway_pb2 as pb

REJECTION_REASONS = ("concurrency", "token_rate", "worker_full")


def miss_reason_name(reason: "pb.MissReason.ValueType") -> str:
    return str(pb.MissReason.Name(reason)).removeprefix("MISS_REASON_").lower()


class TenantSeries:
    """One tenant's series. Made at 0, because rate() misses a series that starts higher."""

    def __init__(self, metrics: "GatewayMetrics", labels: tuple[str, str]) -> None:
        self.prompt_tokens = metrics.prompt_tokens.labels(*labels)
        self.cached_tokens = metrics.cached_tokens.labels(*labels)
        self.completion_tokens = metrics.completion_tokens.labels(*labels)
        self.first_token_seconds = metrics.first_token_seconds.labels(*labels)
        self.rejections = {r: metrics.rejections.labels(*labels, r) for r in REJECTION_REASONS}
        self.miss_reasons = {
            reason: metrics.miss_reasons.labels(*labels, miss_reason_name(reason))
            for reason in pb.MissReason.values()[1:]
        }
        self._requests = metrics.requests
        self._labels = labels
        self._requests.labels(*labels, grpc.StatusCode.OK.name)

    def count_request(self, code: grpc.StatusCode) -> None:
        self._requests.labels(*self._labels, code.name).inc()


class GatewayMetrics:
    def __init__(self, model: str, max_tenant_labels: int) -> None:
        self.registry = registry = new_registry()
        self._model = model
        self._label = TenantLabels(max_tenant_labels)
        self._series: dict[str, TenantSeries] = {}

        def per_tenant(name: str, description: str, *more: str) -> Counter:
            labels = ["tenant", "model", *more]
            return Counter(f"prefixgate_{name}", description, labels, registry=registry)

        self.prompt_tokens = per_tenant("prompt_tokens", "Input tokens that a worker took up.")
        self.cached_tokens = per_tenant("cached_tokens", "Input tokens that were not computed.")
        self.completion_tokens = per_tenant("completion_tokens", "Tokens generated.")
        self.requests = per_tenant("requests", "Generation requests, by gRPC status.", "code")
        self.rejections = per_tenant("rejections", "Requests refused over a limit.", "reason")
        self.miss_reasons = per_tenant("miss_reasons", "Requests, by why they missed.", "reason")
        self.first_token_seconds = Histogram(
            "prefixgate_time_to_first_token_seconds",
            "From a request's arrival to its first token.",
            ["tenant", "model"],
            buckets=LATENCY_BUCKETS[3:],
            registry=registry,
        )
        self.acquire_seconds = Histogram(
            "prefixgate_acquire_seconds",
            "Time that a request waited for the index.",
            buckets=LATENCY_BUCKETS[:10],
            registry=registry,
        )
        self.unplanned = Counter(
            "prefixgate_unplanned_requests", "Requests routed without the index.", registry=registry
        )
        self.resumed = Counter(
            "prefixgate_resumed_requests", "Requests moved off a failed worker.", registry=registry
        )
        self.workers = Gauge(
            "prefixgate_workers", "Workers that this gateway knows.", ["state"], registry=registry
        )
        self.tenants_file_rejected = Gauge(
            "prefixgate_tenants_file_rejected",
            "1 while the tenants file is invalid, and its last good version is in use.",
            registry=registry,
        )

    def of(self, tenant: str) -> TenantSeries:
        label = self._label(tenant)
        if label not in self._series:
            self._series[label] = TenantSeries(self, (label, self._model))
        return self._series[label]

    def count_refused_key(self, code: grpc.StatusCode) -> None:
        self.requests.labels(NO_TENANT, self._model, code.name).inc()
