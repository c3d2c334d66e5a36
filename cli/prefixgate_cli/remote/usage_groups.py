"""Adds up the ledger's rows by time, tenant, key or model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, fields
from decimal import Decimal

from prefixgate import UsageRow
from prefixgate.internal.config.money import money_text, picos_of

Labels = tuple[str, ...]  # one dimension's values in a row, such as a tenant's name and id
Group = tuple[Labels, ...]  # for each dimension


@dataclass(frozen=True)
class Dimension:
    columns: tuple[str, ...]  # its names in CSV and JSON
    labels_of: Callable[[UsageRow], Labels]


DIMENSIONS = {
    "month": Dimension(("month",), lambda row: (f"{row.hour:%Y-%m}",)),
    "day": Dimension(("day",), lambda row: (f"{row.hour:%Y-%m-%d}",)),
    "hour": Dimension(("hour",), lambda row: (f"{row.hour:%Y-%m-%dT%H:%M:%SZ}",)),
    "tenant": Dimension(("tenant", "tenant_id"), lambda row: (row.tenant, row.tenant_id)),
    "key": Dimension(("key_id",), lambda row: (row.key_id,)),
    "model": Dimension(("model",), lambda row: (row.model,)),
}


@dataclass(slots=True)
class Totals:
    """Sums of rows. Money is added in whole picos, since Decimal rounds a sum to 28 digits."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    warm_tokens: int = 0
    estimated_requests: int = 0
    cost_picos: int = 0
    saved_picos: int = 0

    @property
    def cost(self) -> Decimal:
        return Decimal(money_text(self.cost_picos))

    @property
    def saved(self) -> Decimal:
        return Decimal(money_text(self.saved_picos))

    def add(self, usage: "UsageRow | Totals") -> None:
        for name in COUNTS:
            setattr(self, name, getattr(self, name) + getattr(usage, name))
        self.cost_picos += picos_of(usage.cost)
        self.saved_picos += picos_of(usage.saved)


COUNTS = tuple(field.name for field in fields(Totals) if not field.name.endswith("_picos"))


def read_dimensions(given: Iterable[str]) -> tuple[str, ...]:
    """Returns the dimensions that values of --by name, in their order. Raises ValueError.

    A key's id is unique only within its tenant, so "key" always comes after "tenant".
    """
    names = [name.strip().lower() for value in given for name in value.split(",")]
    if not DIMENSIONS.keys() >= set(names):
        raise ValueError(f"must be one or more of {', '.join(DIMENSIONS)}")
    if "key" in names:
        names.insert(names.index("key"), "tenant")
    return tuple(dict.fromkeys(names))


def group(rows: Iterable[UsageRow], by: Sequence[str]) -> list[tuple[Group, Totals]]:
    """Returns the totals of each group, in order. Only the groups are held in memory."""
    dimensions = [DIMENSIONS[name] for name in by]
    groups: defaultdict[Group, Totals] = defaultdict(Totals)
    for row in rows:
        groups[tuple(dimension.labels_of(row) for dimension in dimensions)].add(row)
    return sorted(groups.items())


def total_of(parts: Iterable[Totals]) -> Totals:
    total = Totals()
    for part in parts:
        total.add(part)
    return total
