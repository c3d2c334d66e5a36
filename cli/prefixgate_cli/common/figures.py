"""Tables that stay narrow: rounded figures, and only the columns that say something."""

from collections.abc import Mapping, Sequence
from decimal import Decimal

from prefixgate_cli.common.output import print_table

Cell = str | int | Decimal | None  # text, a count, money, or unset

_SCALES = (("T", 10**12), ("B", 10**9), ("M", 10**6))


def print_set_columns(rows: Sequence[Mapping[str, Cell]], title: str = "") -> None:
    """Prints rows that map headings to cells, without the columns that are all unset or 0.

    Without rows it prints nothing.
    """
    if rows:
        header = [name for name in rows[0] if any(row[name] for row in rows)]
        print_table(header, [[_text(row[name]) for name in header] for row in rows], title)


def _text(cell: Cell) -> str:
    if isinstance(cell, Decimal):
        return _money(cell)
    return _count(cell) if isinstance(cell, int) else cell or "-"


def _money(amount: Decimal) -> str:
    """Rounds to cents, or to two significant digits if that is finer. Only 0 is written as 0."""
    return f"{amount:,.{max(2, 1 - amount.adjusted())}f}" if amount else "0"


def _count(count: int) -> str:
    """Writes a count in full below a million, and from there on as in 12.3 M."""
    for suffix, scale in _SCALES:
        if count >= scale:
            decimals = max(0, 3 - len(str(count // scale)))  # for three digits
            return f"{count / scale:,.{decimals}f} {suffix}"
    return f"{count:,}"
