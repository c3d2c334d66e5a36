"""Splits a read of many rows into statements that each take a moment, however large the table."""

from collections.abc import Iterator

from sqlalchemy import Column, ColumnElement, Connection, select

PAGE_ROWS = 2000


def pages(
    connection: Connection, key: Column[str], which: ColumnElement[bool]
) -> Iterator[ColumnElement[bool]]:
    """Yields conditions that together select the rows of `which`, in ranges of the unique `key`."""
    rest = which
    while True:
        last = connection.scalar(
            select(key).where(rest).order_by(key).offset(PAGE_ROWS - 1).limit(1)
        )
        if last is None:
            yield rest
            return
        yield rest & (key <= last)
        rest = which & (key > last)
