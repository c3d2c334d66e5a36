"""The ledger's rows in memory, and a query for them."""

import hashlib
import operator
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from prefixgate.internal.config.money import joined

_HOUR = 3600
_MAX_LABEL_CHARS = 256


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
    cost: int = 0  # in picos
    saved: int = 0  # in picos


MONEY = ("cost", "saved")
COUNTS = UsageCounts._fields[: -len(MONEY)]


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


def hour_of(moment: float) -> int:
    """Returns when the hour of a time begins. Both are in seconds since 1970."""
    return int(moment) // _HOUR * _HOUR


def money_in(row: Mapping[str, Any]) -> dict[str, int]:
    """Returns the cost and the savings in a row of the ledger's table, in picos."""
    return {name: joined(row[f"{name}_micros"], row[f"{name}_picos"]) for name in MONEY}


def storable(label: str) -> str:
    """Returns a label, such as a file's key id or a model's name, in a form that can be stored.

    PostgreSQL takes no NUL, and no long index key. A long label is cut, and ends in a digest of the
    whole, so that two with the same start stay apart.
    """
    text = label.replace("\0", r"\0").encode(errors="backslashreplace").decode()
    if len(text) <= _MAX_LABEL_CHARS:
        return text
    digest = "~" + hashlib.sha256(text.encode()).hexdigest()[:16]
    return text[: _MAX_LABEL_CHARS - len(digest)] + digest
