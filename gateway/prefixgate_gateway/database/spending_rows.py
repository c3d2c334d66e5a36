"""The queries on each month's totals, which budgets are checked against.

The totals are kept beside the usage, in the same transactions. Each write gives the rows that it
changes a higher revision, so a gateway reads only what has changed since it last looked.
"""

import time
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from prefixgate.internal.config.money import joined, split
from prefixgate_gateway.database.paging import pages
from prefixgate_gateway.database.schema import spending
from prefixgate_gateway.database.upserts import add_to
from prefixgate_gateway.tenants.spending import Costs, SpendingKey, oldest_month

_LOCK = int.from_bytes(b"pgspend8")
_LAST_REVISION = select(func.coalesce(func.max(spending.c.revision), 0))
_TOTALS = select(spending)


class Totals(NamedTuple):
    revision: int
    costs: Costs
    is_snapshot: bool  # If true, a total that `costs` leaves out is 0.


def add(connection: Connection, costs: Costs) -> None:
    """Adds to the totals. Call it in a transaction that has already written, as its last step."""
    if not costs:
        return
    if connection.dialect.name != "sqlite":  # So that revisions commit in order, as in SQLite.
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_LOCK})")
    # By the clock, so that the writes after a restore do not repeat revisions that gateways know.
    revision = max(connection.execute(_LAST_REVISION).scalar_one() + 1, time.time_ns() // 1000)
    rows = [(*key, *split(cost), revision) for key, cost in costs.items()]
    add_to(connection, spending, rows, replacing="revision")


def read(connection: Connection, known: int | None) -> Totals:
    """Returns the totals that have changed since the revision `known`.

    If `known` is None, or a restore has lost it, the result is a snapshot of all totals.
    """
    revision = connection.execute(_LAST_REVISION).scalar_one()
    if is_snapshot := known is None or revision < known:
        month = spending.c.month
        months = connection.scalars(select(month).distinct().where(month >= oldest_month())).all()
        parts = [p for each in months for p in pages(connection, spending.c.tenant, month == each)]
    else:
        parts = [] if revision == known else [spending.c.revision > known]
    costs = {
        SpendingKey(month, tenant, key_id): joined(micros, picos)
        for part in parts
        for month, tenant, key_id, micros, picos, _ in connection.execute(_TOTALS.where(part)).all()
    }
    return Totals(revision, costs, is_snapshot)
