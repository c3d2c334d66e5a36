"""The metric of how much of each budget is spent."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from prefixgate.internal.config.full_names import name_of
from prefixgate.internal.runtime.telemetry import OTHER_TENANTS


class BudgetUse(NamedTuple):
    ratio: float  # 1 when it is spent
    tenant: str
    is_keys: bool


class BudgetCollector(Collector):
    """Gives labels to the tenants that are nearest to a budget, so that an alert can name them."""

    def __init__(self, max_tenant_labels: int) -> None:
        self.source: Callable[[], Iterable[BudgetUse]] = tuple
        self._max_tenant_labels = max_tenant_labels

    def collect(self) -> Iterator[Metric]:
        family = GaugeMetricFamily(
            "prefixgate_budget_spent_ratio",
            "How much of a monthly budget is spent. `owner` is `tenant`, or `key` for the "
            "tenant's key that is nearest to its own budget.",
            labels=["tenant", "owner"],
        )
        named: set[str] = set()
        highest: dict[tuple[str, str], float] = {}
        for ratio, tenant, is_keys in sorted(self.source(), reverse=True):
            name = name_of(tenant)
            if len(named) < self._max_tenant_labels:
                named.add(name)
            label = name if name in named else OTHER_TENANTS
            highest.setdefault((label, "key" if is_keys else "tenant"), ratio)
        for labels, ratio in highest.items():
            family.add_metric(labels, ratio)
        yield family
