"""What each tenant has in the store and is entitled to, and so who is first to lose objects."""

import math
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from prefixgate.internal.cache.eviction import Eviction, Usage
from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.config.quotas import DEFAULT_QUOTA, Quota, quota_of_unlisted
from prefixgate_cache.store.index import Holding

_MAX_IN_LINE = 64
_ROW = np.dtype([(name, float) for name in ("held", "oldest", "weight", "ttl")])


class Ledger:
    """A row for each tenant with objects. It is an array, as a full store needs many searches."""

    def __init__(self, limit: int, protection_seconds: float, tenants: Mapping[str, Quota]) -> None:
        """After a change to `tenants`, `review` those concerned."""
        self.limit = limit
        self.total = 0
        self._protection_seconds = protection_seconds
        self._tenants = tenants
        self._names: list[str] = []
        self._numbers: dict[str, int] = {}
        self._table = np.zeros(16, _ROW)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def review(self, tenants: Iterable[str]) -> None:
        for tenant in tenants:
            if (number := self._numbers.get(tenant)) is not None:
                self._table["weight"][number] = self._terms(tenant).weight
                self._table["ttl"][number] = self.ttl(tenant)

    def knows(self, tenant: str) -> bool:
        return tenant == PUBLIC or tenant in self._tenants

    def ttl(self, tenant: str) -> float:
        return self._terms(tenant).idle_ttl_seconds or math.inf

    def note(self, tenant: str, holding: Holding) -> None:
        number = self._numbers.setdefault(tenant, len(self._names))
        if number == len(self._names):
            self._names.append(tenant)
            if number == len(self._table):
                self._table = np.concatenate([self._table, np.zeros_like(self._table)])
        else:
            self.total -= int(self._table["held"][number])
        self.total += holding.num_bytes
        if holding.oldest_leaf is None:
            self._remove(tenant)
        else:
            self._table[number] = (*holding, self._terms(tenant).weight, self.ttl(tenant))

    def pass_over(self, tenant: str) -> None:
        """Takes nothing from a tenant until it is next noted."""
        if tenant in self._numbers:
            self._table["oldest"][self._numbers[tenant]] = math.nan

    def expired(self, now: float) -> list[str]:
        """The tenants that may have objects past their TTL."""
        rows = self._rows
        return [self._names[n] for n in np.flatnonzero(rows["oldest"] <= now - rows["ttl"])]

    def eviction(self, now: float) -> tuple[Eviction, float]:
        """Returns a round among the first in line, and the oldest leaf of those it leaves out."""
        rows, shares, lapsed_before = self._rows, self._shares(), now - self._protection_seconds
        oldest = rows["oldest"]
        is_over = (rows["held"] > shares) & ~np.isnan(oldest)
        line, horizon = np.flatnonzero(is_over | (oldest <= lapsed_before)), math.inf
        if len(line) > _MAX_IN_LINE:
            line = line[np.argpartition(oldest[line], _MAX_IN_LINE)]
            line, horizon = line[:_MAX_IN_LINE], float(oldest[line[_MAX_IN_LINE]])
        usages = [self._usage(int(n), shares) for n in line]
        leaves = {self._names[n]: float(oldest[n]) for n in line}
        return Eviction(self.total - self.limit, usages, leaves, lapsed_before), horizon

    def usages(self) -> list[Usage]:
        """In bytes."""
        shares = self._shares()
        return [self._usage(n, shares) for n in range(len(self._names))]

    @property
    def _rows(self) -> NDArray[np.void]:
        return self._table[: len(self._names)]

    def _terms(self, tenant: str) -> Quota:
        if tenant == PUBLIC:
            return DEFAULT_QUOTA
        return self._tenants.get(tenant) or quota_of_unlisted(tenant)

    def _shares(self) -> NDArray[np.float64]:
        weights = self._rows["weight"]
        shares: NDArray[np.float64] = np.floor(self.limit * weights / weights.sum())
        return shares

    def _usage(self, number: int, shares: NDArray[np.float64]) -> Usage:
        held = int(self._table["held"][number])
        return Usage(self._names[number], held, 0, 0, int(shares[number]), ceiling=held)

    def _remove(self, tenant: str) -> None:
        """The last row takes its place."""
        number, last = self._numbers.pop(tenant), self._names.pop()
        if last != tenant:
            self._names[number], self._numbers[last] = last, number
            self._table[number] = self._table[len(self._names)]
