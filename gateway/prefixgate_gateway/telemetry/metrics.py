"""The gateway's Prometheus metrics."""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from typing import Protocol

import grpc
from prometheus_client import Counter, Gauge, Histogram

from prefixgate.internal.config.money import PICOS
from prefixgate.internal.rpc.refusals import Kind
from prefixgate.internal.runtime.telemetry import (
    LATENCY_BUCKETS,
    NO_TENANT,
    TenantLabels,
    new_registry,
)
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.request.job import Job
from prefixgate_gateway.request.rates import Bill
from prefixgate_gateway.telemetry.budget_use import BudgetCollector

NO_MODEL = "_unknown"
# The `reason` label of the refusals that count as rejections.
REJECTION_REASONS = {
    Kind.TOO_MANY_CALLS: "concurrency",
    Kind.OVER_REQUEST_RATE: "request_rate",
    Kind.OVER_TOKEN_RATE: "token_rate",
    Kind.ABOVE_TOKEN_RATE: "token_rate",
    Kind.BUDGET_SPENT: "budget",
    Kind.WORKER_FULL: "worker_full",
    Kind.DOES_NOT_FIT: "worker_full",
}


def miss_reason_name(reason: "pb.MissReason.ValueType") -> str:
    return str(pb.MissReason.Name(reason)).removeprefix("MISS_REASON_").lower()


class WorkerGroup(Protocol):
    @property
    def workers(self) -> Sized: ...

    @property
    def num_serving(self) -> int: ...


class Outcomes:
    """Counts how a tenant's requests ended.

    Every series starts at 0, because rate() misses the first increase of one that starts higher.
    """

    def __init__(self, metrics: "GatewayMetrics", labels: tuple[str, str]) -> None:
        self.rejections = {
            r: metrics.rejections.labels(*labels, r) for r in REJECTION_REASONS.values()
        }
        self._requests = metrics.requests
        self._labels = labels
        self._requests.labels(*labels, grpc.StatusCode.OK.name)

    def count_request(self, code: grpc.StatusCode) -> None:
        self._requests.labels(*self._labels, code.name).inc()


class TenantSeries:
    """Counts a tenant's tokens, cost, misses and latencies on one model, each from 0."""

    def __init__(self, metrics: "GatewayMetrics", labels: tuple[str, str]) -> None:
        self.prompt_tokens = metrics.prompt_tokens.labels(*labels)
        self.cached_tokens = metrics.cached_tokens.labels(*labels)
        self.loaded_tokens = metrics.loaded_tokens.labels(*labels)
        self.completion_tokens = metrics.completion_tokens.labels(*labels)
        self._cost = metrics.cost.labels(*labels)
        self._saved = metrics.saved.labels(*labels)
        self.first_token_seconds = metrics.first_token_seconds.labels(*labels)
        self.miss_reasons = {
            reason: metrics.miss_reasons.labels(*labels, miss_reason_name(reason))
            for reason in pb.MissReason.values()[1:]
        }

    def count_bill(self, bill: Bill) -> None:
        if bill.cost:
            self._cost.inc(bill.cost / PICOS)
        if bill.saved:
            self._saved.inc(bill.saved / PICOS)


class GatewayMetrics:
    def __init__(self, presumed_model: str, max_tenant_labels: int) -> None:
        """`presumed_model` labels a request that is refused before its model is known."""
        self.registry = registry = new_registry()
        self._presumed_model = presumed_model
        self._max_tenant_labels = max_tenant_labels
        self._label = TenantLabels(max_tenant_labels)
        self._outcomes: dict[tuple[str, str], Outcomes] = {}
        self._series: dict[tuple[str, str], TenantSeries] = {}

        self.prompt_tokens = Counter(
            "prefixgate_prompt_tokens",
            "Input tokens, cached or computed. Cancelled requests count, and warm calls do not.",
            ["tenant", "model"],
            registry=registry,
        )
        self.cached_tokens = Counter(
            "prefixgate_cached_tokens",
            "Input tokens that came from the cache.",
            ["tenant", "model"],
            registry=registry,
        )
        self.loaded_tokens = Counter(
            "prefixgate_loaded_tokens",
            "Cached tokens that were read from the store.",
            ["tenant", "model"],
            registry=registry,
        )
        self.completion_tokens = Counter(
            "prefixgate_completion_tokens",
            "Tokens generated.",
            ["tenant", "model"],
            registry=registry,
        )
        self.cost = Counter(
            "prefixgate_cost",
            "What requests and warm calls cost, in the currency of the prices. Bill by the ledger.",
            ["tenant", "model"],
            registry=registry,
        )
        self.saved = Counter(
            "prefixgate_saved",
            "How much more the cached tokens would have cost without the cache.",
            ["tenant", "model"],
            registry=registry,
        )
        self.budgets = BudgetCollector(max_tenant_labels)
        registry.register(self.budgets)
        self.requests = Counter(
            "prefixgate_requests",
            "Generation requests, by gRPC status. HTTP requests count too.",
            ["tenant", "model", "code"],
            registry=registry,
        )
        self.rejections = Counter(
            "prefixgate_rejections",
            "Calls refused or ended over a limit: `concurrency`, `request_rate`, `token_rate`, "
            "`budget` or `worker_full`.",
            ["tenant", "model", "reason"],
            registry=registry,
        )
        self.miss_reasons = Counter(
            "prefixgate_miss_reasons",
            "Requests that a worker began, by miss reason.",
            ["tenant", "model", "reason"],
            registry=registry,
        )
        self.first_token_seconds = Histogram(
            "prefixgate_time_to_first_token_seconds",
            "Time from a request's arrival to its first token.",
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
            "prefixgate_workers",
            "Workers of all models: `serving` or `not_serving`.",
            ["state"],
            registry=registry,
        )
        self.model_workers = Gauge(
            "prefixgate_model_workers",
            "Each model's workers: `serving` or `not_serving`.",
            ["model", "state"],
            registry=registry,
        )
        self.template_problem = Gauge(
            "prefixgate_template_problem",
            "1 for each way in which a model's chat template defeats the cache.",
            ["model", "cause"],
            registry=registry,
        )
        self.empty_public_prefixes = Gauge(
            "prefixgate_empty_public_prefixes",
            "Public prefixes in the tenants file that cache nothing on a model.",
            ["model"],
            registry=registry,
        )
        self.prompt_memory_bytes = Gauge(
            "prefixgate_prompt_memory_bytes",
            "Memory that holds recent prompts. `--prompt-memory-bytes` is its bound.",
            registry=registry,
        )
        self.tenants_file_rejected = Gauge(
            "prefixgate_tenants_file_rejected",
            "1 while the tenants file is invalid, and its last good version is in use.",
            registry=registry,
        )
        self.tenant_name_clashes = Gauge(
            "prefixgate_tenant_name_clashes",
            "Names that are both in the tenants file and in the database.",
            registry=registry,
        )
        self.tenants_without_plan = Gauge(
            "prefixgate_tenants_without_plan",
            "Tenants that are refused, because the tenants file no longer has their plan.",
            registry=registry,
        )
        self.unshared_limits = Gauge(
            "prefixgate_unshared_limits",
            "Tenants that this gateway holds to its own part of their limits, for lack of Redis.",
            registry=registry,
        )
        self.database_unavailable = Gauge(
            "prefixgate_database_away",
            "1 while the database cannot be read or written.",
            registry=registry,
        )
        self.usage_journal_failing = Gauge(
            "prefixgate_usage_journal_failing",
            "1 while the usage journal cannot be written to disk.",
            registry=registry,
        )
        self.usage_unwritten_seconds = Gauge(
            "prefixgate_usage_unwritten_seconds",
            "Age of the oldest usage that is not in the database yet. Normally 0.",
            registry=registry,
        )
        self.pending_erasures = Gauge(
            "prefixgate_pending_erasures",
            "Deleted tenants whose erasure is not confirmed yet.",
            registry=registry,
        )

    def of(self, tenant: str, model: str = "") -> TenantSeries:
        """Returns the tenant's series on a model."""
        labels = (self._label(tenant), model or self._presumed_model)
        if labels not in self._series:
            self._series[labels] = TenantSeries(self, labels)
            self.outcomes(tenant, model)
        return self._series[labels]

    def outcomes(self, tenant: str, model: str) -> Outcomes:
        """Returns the tenant's counters of outcomes. `model` is "" if it is not known."""
        labels = (self._label(tenant), model or self._presumed_model)
        if labels not in self._outcomes:
            self._outcomes[labels] = Outcomes(self, labels)
        return self._outcomes[labels]

    def count_request(self, job: Job, code: grpc.StatusCode) -> None:
        """Counts a finished generation: its outcome, its tokens and its miss reasons."""
        self.outcomes(job.tenant, job.model).count_request(code)
        if not job.has_reached_a_worker:
            return
        series, usage = self.of(job.tenant, job.model), job.usage()
        series.prompt_tokens.inc(usage.prompt_tokens)
        series.cached_tokens.inc(usage.cached_tokens)
        series.loaded_tokens.inc(usage.loaded_tokens)
        series.completion_tokens.inc(usage.completion_tokens)
        series.count_bill(job.bill(usage))
        for leader in job.leaders:
            if leader.worker_id:
                series.miss_reasons[leader.miss_reason].inc()

    def count_warm(self, job: Job) -> None:
        if job.has_reached_a_worker:
            self.of(job.tenant, job.model).count_bill(job.bill(job.usage()))

    def count_refusal(self, job: Job, kind: Kind) -> None:
        """Counts a rejection, if the refusal was over a limit."""
        if reason := REJECTION_REASONS.get(kind):
            self.outcomes(job.tenant, job.model).rejections[reason].inc()

    def count_refused_key(self, code: grpc.StatusCode) -> None:
        self.requests.labels(NO_TENANT, self._presumed_model, code.name).inc()

    def start_series(self, tenants: Collection[str], models: Sequence[str]) -> None:
        """Starts these tenants' series at 0, if there are labels enough for all of them."""
        if len(tenants) <= self._max_tenant_labels:
            for tenant in tenants:
                self.outcomes(tenant, "")
                for model in models:
                    self.of(tenant, model)

    def count_workers(self, everyone: WorkerGroup, by_model: Mapping[str, WorkerGroup]) -> None:
        """Has each scrape count these groups' workers."""
        for state, count in _by_state(everyone).items():
            self.workers.labels(state).set_function(count)
        for model, group in by_model.items():
            for state, count in _by_state(group).items():
                self.model_workers.labels(model, state).set_function(count)


def _by_state(group: WorkerGroup) -> dict[str, Callable[[], int]]:
    return {
        "serving": lambda: group.num_serving,
        "not_serving": lambda: len(group.workers) - group.num_serving,
    }
