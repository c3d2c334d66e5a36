"""Reads the ledger a page at a time, by the same rules for gRPC and HTTP."""

import asyncio
import base64
import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple, Protocol, TypeVar

from prefixgate.internal.config.full_names import id_of, name_of
from prefixgate.internal.config.money import money_text
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_gateway.tenants.caller import Caller
from prefixgate_gateway.tenants.usage import COUNTS, UsageQuery, money_in

Reply = TypeVar("Reply")

MAX_OWN_ROWS = 500  # in a page that a tenant's key reads
_ROW_KEY = ("hour", "tenant", "tenant_id", "key_id", "model")


class UsageSource(Protocol):
    async def read(self, query: UsageQuery, *, for_admin: bool) -> Sequence[Any]:
        """Returns the rows of a page, and one more row if there is another page."""


class UsagePage(NamedTuple):
    rows: list[dict[str, Any]]  # with the fields of prefixgate.v1.UsageRow
    next_token: str  # empty on the last page


async def read_for_admin(
    ledger: UsageSource, query: UsageQuery, reply_of: Callable[[UsagePage], Reply]
) -> Reply:
    """Reads a page of any tenants' usage. `reply_of` runs on a thread. Raises Refusal."""
    rows = await ledger.read(query, for_admin=True)
    return await asyncio.to_thread(lambda: reply_of(_page(rows, query.page_size)))


async def read_own(
    ledger: UsageSource, caller: Caller, query: UsageQuery, reply_of: Callable[[UsagePage], Reply]
) -> Reply:
    """Reads a page of the caller's own tenant's usage. `reply_of` runs on a thread.

    A tenant's reads are paced, and its pages are shorter than an admin's. Raises Refusal.
    """
    own = {"tenant": name_of(caller.job.tenant), "tenant_id": id_of(caller.job.tenant)}
    if not query.matching.items() <= own.items():
        raise Refusal(Kind.PERMISSION_DENIED, "a tenant's key reads that tenant's usage only")
    query = query._replace(matching=own, page_size=min(query.page_size, MAX_OWN_ROWS))
    async with caller.account.throttle.reading_usage():
        rows = await ledger.read(query, for_admin=False)
        return await asyncio.to_thread(lambda: reply_of(_page(rows, query.page_size)))


def row_before(token: str) -> tuple[Any, ...] | None:
    """Returns the key of the row that a page's token follows, or None if it is not a token."""
    try:
        seconds, *labels = json.loads(base64.urlsafe_b64decode(token))
        if len(labels) == len(_ROW_KEY) - 1 and b"\0" not in "".join(labels).encode():
            return datetime.fromtimestamp(seconds, UTC), *labels
    except (ValueError, TypeError, OverflowError, OSError, RecursionError):
        pass
    return None


def amount_text(picos: int) -> str:
    """Writes a sum from the ledger as a decimal number.

    It is never negative, although a restored database may have a correction without the usage
    that it corrects.
    """
    return money_text(max(0, picos))


def _page(rows: Sequence[Any], page_size: int) -> UsagePage:
    token = _token_after(rows[page_size - 1]) if len(rows) > page_size else ""
    return UsagePage([*map(_fields, rows[:page_size])], token)


def _fields(row: Any) -> dict[str, Any]:
    columns = row._mapping
    return (
        {name: columns[name] for name in _ROW_KEY}
        | {name: max(0, columns[name]) for name in COUNTS}  # See `amount_text`.
        | {name: amount_text(picos) for name, picos in money_in(columns).items()}
    )


def _token_after(row: Any) -> str:
    hour, *labels = (getattr(row, name) for name in _ROW_KEY)
    return base64.urlsafe_b64encode(json.dumps([hour.timestamp(), *labels]).encode()).decode()
