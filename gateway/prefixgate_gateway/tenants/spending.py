"""What each tenant and each key has spent in a month, as far as this gateway knows."""

import time
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from prefixgate_gateway.tenants.usage import UsageCounts, UsageKey, hour_of, storable

_KEPT_SECONDS = 7 * 86_400  # A month's last requests run on into the next month.


class SpendingKey(NamedTuple):
    month: str  # as in "2026-12"
    tenant: str  # its full name
    key_id: str  # as the ledger stores it


Costs = Mapping[SpendingKey, int]  # in picos


@lru_cache(64)
def month_of(hour: int) -> str:
    return time.strftime("%Y-%m", time.gmtime(hour))


def this_month() -> str:
    return month_of(hour_of(time.time()))


def oldest_month() -> str:
    """Returns the earliest month whose spending can still end a request."""
    return month_of(hour_of(time.time() - _KEPT_SECONDS))


def costs_of(*usage: Mapping[UsageKey, UsageCounts]) -> Costs:
    """Adds up the cost of these rows of usage, leaving out what is free."""
    costs: defaultdict[SpendingKey, int] = defaultdict(int)
    for rows in usage:
        for (hour, tenant, key_id, _), counts in rows.items():
            if counts.cost:
                costs[SpendingKey(month_of(hour), tenant, storable(key_id))] += counts.cost
    return costs


class Spending:
    """The ledger's totals as last read, plus this gateway's usage that they did not include."""

    def __init__(self) -> None:
        self._in_ledger: dict[SpendingKey, int] = {}
        # By SpendingKey, and by its month and tenant alone for the sum over a tenant's keys.
        self._totals: defaultdict[tuple[str, ...], int] = defaultdict(int)
        self._oldest_month = ""

    def of_tenant(self, month: str, tenant: str) -> int:
        return self._totals.get((month, tenant), 0)

    def of_key(self, month: str, tenant: str, key_id: str) -> int:
        return self._totals.get((month, tenant, storable(key_id)), 0)

    def add(self, costs: Costs) -> None:
        """Counts this gateway's new usage."""
        for key, cost in costs.items():
            self._change(key, cost)

    def settle(self, costs: Costs) -> None:
        """Takes back an `add`, because the ledger's totals now include that usage."""
        for key, cost in costs.items():
            self._change(key, -cost)

    def set_ledger(self, totals: Costs, *, is_snapshot: bool) -> None:
        """Takes in the ledger's totals that have changed. A snapshot has every total."""
        if is_snapshot:
            totals = dict.fromkeys(self._in_ledger, 0) | dict(totals)
        for key, total in totals.items():
            self._change(key, total - self._in_ledger.get(key, 0))
        self._in_ledger.update(totals)
        if (oldest := oldest_month()) != self._oldest_month:
            self._oldest_month = oldest
            for key_or_sum in [each for each in self._totals if each[0] < oldest]:
                del self._totals[key_or_sum]
            self._in_ledger = {k: n for k, n in self._in_ledger.items() if k.month >= oldest}

    def _change(self, key: SpendingKey, amount: int) -> None:
        self._totals[key] += amount
        self._totals[key[:2]] += amount
