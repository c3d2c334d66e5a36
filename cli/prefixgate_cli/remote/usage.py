"""`prefixgate usage`."""

import csv
import json
import sys
from collections.abc import Iterable
from dataclasses import fields
from itertools import chain, islice
from typing import Any, Self

from pydantic import Field, model_validator

from prefixgate import UsageRow
from prefixgate_cli.common.output import minute, print_table
from prefixgate_cli.remote.options import Moment, RemoteOptions

_COLUMNS = [field.name for field in fields(UsageRow)]
_COUNTS = _COLUMNS[_COLUMNS.index("requests") :]
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class UsageOptions(RemoteOptions):
    tenant: str | None = Field(
        None, min_length=1, description="Only the tenant that has this name now."
    )
    tenant_id: str | None = Field(
        None, min_length=1, description="Only the tenant with this id, even if it is deleted."
    )
    since: Moment | None = Field(
        None, description="From this date or time, such as 2026-12-01. UTC, unless it has a zone."
    )
    until: Moment | None = Field(None, description="Up to this date or time, and not including it.")
    csv: bool = Field(False, description="Print CSV.")
    json_: bool = Field(False, description="Print JSON.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.csv and self.json_:
            raise ValueError("give --csv or --json, not both")
        if self.since and self.until and self.since >= self.until:
            raise ValueError("--since must be before --until, which is not included")
        return self


def usage(options: UsageOptions) -> None:
    """Show usage by hour, tenant, key and model. A tenant's key shows that tenant only."""
    with options.admin() as admin:
        rows = admin.iter_usage(
            options.tenant, start=options.since, end=options.until, tenant_id=options.tenant_id
        )
        first = [*islice(rows, 1)]  # So that a refusal prints no header.
        write = _print_csv if options.csv else _print_json if options.json_ else _print_table
        write(chain(first, rows))


def _print_csv(rows: Iterable[UsageRow]) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    print(",".join(_COLUMNS))
    for row in rows:
        writer.writerow(map(_escape_formula, _values(row).values()))


def _escape_formula(value: str | int) -> str | int:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_risky else value


def _print_json(rows: Iterable[UsageRow]) -> None:
    """Prints a JSON array one row at a time, since a month may have millions of rows."""
    print("[", end="")
    for number, row in enumerate(rows):
        print("," if number else "", f"  {json.dumps(_values(row))}", sep="\n", end="")
    print("\n]")


def _values(row: UsageRow) -> dict[str, Any]:
    return vars(row) | {"hour": f"{row.hour:%Y-%m-%dT%H:%M:%SZ}"}


def _print_table(rows: Iterable[UsageRow]) -> None:
    lines: list[list[Any]] = [
        [minute(row.hour), *(getattr(row, column) for column in _COLUMNS[1:])] for row in rows
    ]
    totals = [sum(line[column] for line in lines) for column in range(-len(_COUNTS), 0)]
    header = ["hour (UTC)", "tenant", "id", "key", "model"]
    header += [column.partition("_")[0] for column in _COUNTS]
    print_table(header, [*lines, ["total", "", "", "", "", *totals]], "Requests and tokens")
