"""The ledger's queries."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, select, tuple_
from sqlalchemy.dialects import postgresql, sqlite

from prefixgate.internal.config.full_names import id_of, name_of
from prefixgate_gateway.admin.requests import UsageQuery
from prefixgate_gateway.database.schema import storable, usage, usage_writers
from prefixgate_gateway.meter import Counts, Line

_KEY = tuple(usage.primary_key)


class Batch(NamedTuple):
    writer: str
    number: int  # A writer sends the next only when this one is known to be in.
    lines: Mapping[Line, Counts]


def add(connection: Connection, batch: Batch) -> None:
    """Adds nothing the second time. The writer's row also makes a repeat wait for the first try."""
    insert: Any = sqlite.insert if connection.dialect.name == "sqlite" else postgresql.insert
    claim = (
        insert(usage_writers)
        .values(id=batch.writer, last_batch=batch.number)
        .on_conflict_do_update(
            index_elements=[usage_writers.c.id],
            set_={"last_batch": batch.number},
            where=usage_writers.c.last_batch < batch.number,
        )
    )
    if connection.execute(claim.returning(usage_writers.c.id)).first():
        new = insert(usage)
        sums = {name: usage.c[name] + new.excluded[name] for name in Counts._fields}
        # In order, or two gateways could each hold a row that the other needs.
        rows = [row_of(line, counts) for line, counts in sorted(batch.lines.items())]
        connection.execute(new.on_conflict_do_update(index_elements=_KEY, set_=sums), rows)


def row_of(line: Line, counts: Counts) -> dict[str, Any]:
    return {
        "hour": datetime.fromtimestamp(line.hour, UTC),
        "tenant": name_of(line.tenant),
        "tenant_id": id_of(line.tenant),
        "key_id": storable(line.key_id),
        "model": storable(line.model),
        **counts._asdict(),
    }


def page(connection: Connection, query: UsageQuery) -> list[Row[Any]]:
    """With one row more than was asked for, if there is one."""
    rows = select(usage).filter_by(**query.matching).order_by(*_KEY).limit(query.page_size + 1)
    if query.start:
        rows = rows.where(usage.c.hour >= query.start)
    if query.end:
        rows = rows.where(usage.c.hour < query.end)
    if query.after:
        rows = rows.where(tuple_(*_KEY) > query.after)
    return [*connection.execute(rows)]
