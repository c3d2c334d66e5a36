"""The ledger's queries."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache, lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from sqlalchemy import Connection, Executable, Row, bindparam, select, tuple_

from prefixgate.internal.config.full_names import id_of, name_of
from prefixgate.internal.config.money import split
from prefixgate_gateway.database import spending_rows
from prefixgate_gateway.database.schema import HAS_TENANT_ID, usage, usage_writers
from prefixgate_gateway.database.upserts import add_to, insert_in
from prefixgate_gateway.tenants.spending import costs_of
from prefixgate_gateway.tenants.usage import UsageCounts, UsageKey, UsageQuery, storable

COLUMNS = tuple(usage.c.keys())
_KEY = tuple(usage.primary_key)
_IS_WRITER = usage_writers.c.id == bindparam("writer")
_LAST_BATCH = select(usage_writers.c.last_batch).where(_IS_WRITER)
_ADVANCE = usage_writers.update().where(_IS_WRITER)


class Batch(NamedTuple):
    number: int  # A writer sends the next only when this one is known to be in the ledger.
    rows: Mapping[UsageKey, UsageCounts]


def last_batch(connection: Connection, writer: str) -> int | None:
    """Returns the number of the writer's last batch, or None if the database lacks the writer."""
    last: int | None = connection.scalar(_LAST_BATCH, {"writer": writer})
    return last


def add(connection: Connection, writer: str, batches: Sequence[Batch]) -> int:
    """Adds those of a writer's batches, given in order, that the ledger does not have yet.

    Returns the number of the last batch that it had before. The writer's row is locked first, so
    a repeat waits for the first try, and then adds nothing.
    """
    claim = _claim(connection.dialect.name)
    last: int = connection.execute(claim, {"id": writer, "last_batch": 0}).scalar_one()
    if missing := [*takewhile(lambda batch: batch.number > last, reversed(batches))]:
        # In order, or two gateways could each hold a row that the other needs.
        rows = sorted(table_rows(each for batch in missing for each in batch.rows.items()))
        add_to(connection, usage, rows)
        connection.execute(_ADVANCE, {"writer": writer, "last_batch": batches[-1].number})
        spending_rows.add(connection, costs_of(*(batch.rows for batch in missing)))
    return last


def table_rows(usage_counts: Iterable[tuple[UsageKey, UsageCounts]]) -> list[tuple[Any, ...]]:
    """Returns the usage as tuples, in the order of the table's columns.

    Labels that `storable` makes equal share a row.
    """
    rows: dict[tuple[str, ...], Sequence[int]] = {}
    for (hour, tenant, key_id, model), counts in usage_counts:
        key = _text_of(hour), name_of(tenant), id_of(tenant), storable(key_id), storable(model)
        rows[key] = [*map(operator.add, rows[key], counts)] if key in rows else counts
    return [
        (*key, *counts, *split(cost), *split(saved)) for key, (*counts, cost, saved) in rows.items()
    ]


@lru_cache(16)
def _text_of(hour: int) -> str:
    """Returns an hour as the text in which SQLAlchemy keeps times in SQLite.

    PostgreSQL reads it too.
    """
    return f"{datetime.fromtimestamp(hour, UTC):%Y-%m-%d %H:%M:%S.%f}"


@cache
def _claim(dialect: str) -> Executable:
    """Returns the statement that locks a writer's row, and gives the number of its last batch."""
    claim = insert_in(dialect)(usage_writers).on_conflict_do_update(
        index_elements=[usage_writers.c.id], set_={"last_batch": usage_writers.c.last_batch}
    )
    returning: Executable = claim.returning(usage_writers.c.last_batch)
    return returning


def page(connection: Connection, query: UsageQuery) -> list[Row[Any]]:
    """Returns a page of usage, and one more row if there is one."""
    rows = select(usage).filter_by(**query.matching).order_by(*_KEY).limit(query.page_size + 1)
    if query.matching.get("tenant_id"):
        rows = rows.where(HAS_TENANT_ID)  # SQLite uses a partial index only if told its condition.
    if query.start:
        rows = rows.where(usage.c.hour >= query.start)
    if query.end:
        rows = rows.where(usage.c.hour < query.end)
    if query.after:
        rows = rows.where(tuple_(*_KEY) > query.after)
    return [*connection.execute(rows)]
