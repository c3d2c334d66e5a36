"""Prints usage as CSV or JSON, one record at a time. Money is exact, and has no exponent."""

import csv
import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from decimal import Decimal
from itertools import chain
from typing import Any, NamedTuple

from prefixgate import UsageRow
from prefixgate_cli.remote.usage_groups import COUNTS, DIMENSIONS, Group, Totals

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Records(NamedTuple):
    columns: Sequence[str]
    rows: Iterable[Sequence[Any]]


class _Amount(Decimal):
    """A Decimal that is written as 0.0000001, and never as 1E-7."""

    def __str__(self) -> str:
        return f"{self:f}"


def of_rows(rows: Iterable[UsageRow]) -> Records:
    def values(row: UsageRow) -> list[Any]:
        [hour] = DIMENSIONS["hour"].labels_of(row)
        written = {"hour": hour, "cost": _Amount(row.cost), "saved": _Amount(row.saved)}
        return [*(vars(row) | written).values()]

    return Records([field.name for field in fields(UsageRow)], map(values, rows))


def of_groups(groups: Iterable[tuple[Group, Totals]], by: Sequence[str]) -> Records:
    def values(group: Group, totals: Totals) -> list[Any]:
        counts, prompt = (getattr(totals, name) for name in COUNTS), totals.prompt_tokens
        hit_rate = round(totals.cached_tokens / prompt, 4) if prompt else None
        return [*chain(*group), *counts, hit_rate, _Amount(totals.cost), _Amount(totals.saved)]

    labels = [column for name in by for column in DIMENSIONS[name].columns]
    return Records([*labels, *COUNTS, "hit_rate", "cost", "saved"], (values(*g) for g in groups))


def print_csv(records: Records) -> None:
    writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    print(",".join(records.columns))
    for row in records.rows:
        writer.writerow(map(_escape_formula, row))


def print_json(records: Records) -> None:
    """Prints an array of objects. Money is in strings, which no parser turns into floats."""
    print("[", end="")
    for number, row in enumerate(records.rows):
        line = json.dumps(dict(zip(records.columns, row, strict=True)), default=str)
        print("," if number else "", f"  {line}", sep="\n", end="")
    print("\n]")


def _escape_formula(value: object) -> object:
    """Puts an apostrophe before text that a spreadsheet would run as a formula."""
    is_risky = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if is_risky else value
