"""Prints to the terminal. Markup is off, so that users' text prints as it is."""

import sys
from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.console import Console

from prefixgate_cli.common.table_layout import table_lines

ERROR_PREFIX = "error: "  # It starts the message with which any command fails.

stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True, soft_wrap=True)


def printable(text: str) -> str:
    """Escapes control characters, which would drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> None:
    """Prints a table to stdout, fitted to the terminal. A pipe gets each row on one line."""
    cells = [[f"{c:,}" if isinstance(c, int) else printable(str(c)) for c in row] for row in rows]
    lines = table_lines(header, cells, stdout.width if stdout.is_terminal else sys.maxsize)
    if title:
        stdout.print(title, style="bold")
    print(*lines, "", sep="\n", flush=True)


def minute(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M}" if moment else "-"


def percent(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"
