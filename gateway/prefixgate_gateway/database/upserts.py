"""Adds many rows' numbers to a table, whether it has those rows yet or not."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from sqlalchemy import (
    JSON,
    Connection,
    Executable,
    Table,
    Text,
    bindparam,
    cast,
    column,
    func,
    select,
    true,
)
from sqlalchemy.dialects import postgresql, sqlite

ROWS_PER_STATEMENT = 1000  # Each statement must beat the timeout, also after a long outage.


def add_to(
    connection: Connection, table: Table, rows: Sequence[Sequence[Any]], replacing: str = ""
) -> None:
    """Inserts rows, which have the table's columns in order.

    Where the table has a row's key already, each other column is added to the one that is there.
    The column `replacing` is overwritten instead.
    """
    statement = _statement(connection.dialect.name, table, replacing)
    for start in range(0, len(rows), ROWS_PER_STATEMENT):
        part = rows[start : start + ROWS_PER_STATEMENT]
        connection.execute(statement, {"rows": json.dumps(part, ensure_ascii=False)})


def insert_in(dialect: str) -> Any:
    """Returns the dialect's own `insert`, which has ON CONFLICT."""
    return sqlite.insert if dialect == "sqlite" else postgresql.insert


@cache
def _statement(dialect: str, table: Table, replacing: str) -> Executable:
    """The rows go as one JSON array. A statement for each would keep taking the GIL."""
    is_sqlite = dialect == "sqlite"
    array = bindparam("rows", type_=Text)
    each = func.json_each(array) if is_sqlite else func.json_array_elements(cast(array, JSON))
    row = each.table_valued(column("value", JSON)).c.value
    values = [row[number].as_string() for number in range(len(table.c))]
    types = (Text if isinstance(own.type, Text) else own.type for own in table.c)
    typed = values if is_sqlite else map(cast, values, types)
    # SQLite needs a WHERE, to tell the ON that follows from a join's.
    merge = insert_in(dialect)(table).from_select([*table.c], select(*typed).where(true()))
    changes = {
        own.name: new if own.name == replacing else own + new
        for own, new in zip(table.c, merge.excluded, strict=True)
        if not own.primary_key
    }
    merged: Executable = merge.on_conflict_do_update(index_elements=table.primary_key, set_=changes)
    return merged
