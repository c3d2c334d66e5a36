"""The ledger's rows in memory, and a query for them."""

import operator
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple


class UsageKey(NamedTuple):
    """Identifies one row of the ledger."""

    hour: int  # when it begins, in seconds since 1970
    tenant: str  # its full name
    key_id: str
    model: str


class UsageCounts(NamedTuple):
    """The numbers in one row. prefixgate.v1.UsageRow describes them."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    warm_tokens: int = 0
    estimated_requests: int = 0


class UsageQuery(NamedTuple):
    """Asks for one page of rows."""

    matching: Mapping[str, str]  # by column
    start: datetime | None
    end: datetime | None
    after: tuple[Any, ...] | None  # the previous page's last key
    page_size: int


def add_counts(rows: dict[UsageKey, UsageCounts], key: UsageKey, counts: UsageCounts) -> None:
    """Adds `counts` to the row `key`, which need not exist yet."""
    before = rows.get(key)
    rows[key] = UsageCounts._make(map(operator.add, before, counts)) if before else counts
