"""Prints grouped usage as tables.

The last dimension makes a table's rows, and the other dimensions make its title. So a table has
one column of labels, and fits 80 columns however the usage is grouped.
"""

from collections.abc import Sequence
from itertools import groupby

from prefixgate_cli.common.figures import Cell, print_set_columns
from prefixgate_cli.common.output import percent, printable
from prefixgate_cli.remote.usage_groups import Group, Labels, Totals, total_of

_TIMES = ("month", "day", "hour")
_MONEY = ("cost", "saved")
_WIDTH = 80
_LONG_LABEL = 24  # Beside a longer word, such as a model's name, money needs a table of its own.


def print_usage(groups: Sequence[tuple[Group, Totals]], by: Sequence[str]) -> None:
    """Prints the groups, which are in order, without those that are all zeros."""
    groups = [(group, totals) for group, totals in groups if totals != Totals()]
    if not groups:
        print("There is no usage.")
        return
    sections = [(outer, [*rows]) for outer, rows in groupby(groups, lambda each: each[0][:-1])]
    for outer, rows in sections:
        title = _title(by[:-1], outer)
        _print_section(by[-1], [(group[-1], totals) for group, totals in rows], title)
    total = total_of(totals for _, totals in groups)
    if len(sections) > 1:
        print_set_columns([{"": "total", **_figures(total)}])
    if total.estimated_requests:
        print(f"Calls whose cached tokens are an estimate: {total.estimated_requests:,}")


def _title(dimensions: Sequence[str], group: Group) -> str:
    parts = [printable(f"{d} {_text(d, each)}") for d, each in zip(dimensions, group, strict=True)]
    one_line = "   ".join(parts)
    return one_line if len(one_line) <= _WIDTH else "\n".join(parts)


def _print_section(dimension: str, rows: Sequence[tuple[Labels, Totals]], title: str) -> None:
    heading = f"{dimension} (UTC)" if dimension in _TIMES else dimension
    width = max(len(labels[0]) for labels, _ in rows)
    lines = [(_text(dimension, labels, width), totals) for labels, totals in rows]
    if len(rows) > 1:
        lines.append(("total", total_of(totals for _, totals in rows)))
    table = [{heading: label, **_figures(totals)} for label, totals in lines]
    has_long_label = any(len(word) > _LONG_LABEL for label, _ in lines for word in label.split())
    if has_long_label and any(row[name] for row in table for name in _MONEY):
        print_set_columns([{n: row[n] for n in row if n not in _MONEY} for row in table], title)
        print_set_columns([{n: row[n] for n in (heading, *_MONEY)} for row in table])
    else:
        print_set_columns(table, title)


def _text(dimension: str, labels: Labels, name_width: int = 0) -> str:
    """Writes a dimension's labels. A tenant's name is padded to `name_width`, to align the ids."""
    if dimension == "tenant":
        name, tenant_id = labels
        return f"{name.ljust(name_width)} {tenant_id}".rstrip()
    return labels[0].replace("T", " ").removesuffix(":00Z") if dimension == "hour" else labels[0]


def _figures(totals: Totals) -> dict[str, Cell]:
    prompt = totals.prompt_tokens
    return {
        "requests": totals.requests,
        "input": prompt,
        "hit rate": percent(totals.cached_tokens, prompt) if prompt else None,
        "output": totals.completion_tokens,
        "warm": totals.warm_tokens,
        "cost": totals.cost,
        "saved": totals.saved,
    }
