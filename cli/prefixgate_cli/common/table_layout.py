"""Fits a table into a width. No word is ever split, so ids and numbers can be copied."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len

_GAP = "  "
_UNWRAPPED_WIDTH = 24  # Only a longer cell wraps. A time, or "1,024 / 4,096", stays on one line.
_NUMBER = re.compile(r"-?([\d,]+(\.\d+)?([%x ].*)?)?")  # with any unit; or blank, or a hyphen

_Rows = Sequence[Sequence[str]]


def table_lines(header: Sequence[str], rows: _Rows, width: int) -> list[str]:
    """Returns the lines of a table, with columns of numbers aligned to the right.

    To fit into `width`, the headings wrap first, and then the long cells. If that is not enough,
    each row becomes a list of its fields.
    """
    columns = [[row[i] for row in rows] for i in range(len(header))]
    widths = _column_widths(header, columns, width - len(_GAP) * (len(header) - 1))
    if widths is None:
        return [line for row in rows for line in _listed(header, row, width)]
    numeric = [_holds_numbers(column) for column in columns]

    def line(cells: Sequence[str]) -> str:
        return _GAP.join(map(_padded, cells, widths, numeric)).rstrip()

    def wrapped(row: Sequence[str]) -> Iterator[str]:
        return map(line, zip_longest(*map(_wrapped, row, widths), fillvalue=""))

    rule = line(["─" * each for each in widths])
    return [*wrapped(header), rule, *(each for row in rows for each in wrapped(row))]


def _column_widths(header: Sequence[str], columns: _Rows, room: int) -> list[int] | None:
    """Shares `room` among the columns. Returns None if they cannot fit into it."""
    widths = [_widest([name, *cells]) for name, cells in zip(header, columns, strict=True)]
    for needed_by in (cell_len, _narrowest):
        floors = [
            max([_widest(name.split()), *map(needed_by, cells)])
            for name, cells in zip(header, columns, strict=True)
        ]
        spare = [width - floor for width, floor in zip(widths, floors, strict=True)]
        while sum(widths) > room and any(spare):
            roomiest = spare.index(max(spare))
            widths[roomiest] -= 1
            spare[roomiest] -= 1
    return widths if sum(widths) <= room or not any(columns) else None


def _widest(texts: Iterable[str]) -> int:
    return max(map(cell_len, texts), default=0)


def _narrowest(cell: str) -> int:
    """Returns the least width into which the cell may be wrapped."""
    if len(words := cell.split()) == 1:  # It keeps its indent too.
        return cell_len(cell)
    return max(min(cell_len(cell), _UNWRAPPED_WIDTH), _widest(words))


def _holds_numbers(column: Sequence[str]) -> bool:
    return bool(column) and all(map(_NUMBER.fullmatch, column))


def _padded(text: str, width: int, to_the_right: bool) -> str:
    padding = " " * (width - cell_len(text))
    return padding + text if to_the_right else text + padding


def _wrapped(text: str, width: int) -> list[str]:
    return [text] if cell_len(text) <= width else _packed(text.split(), " ", width)


def _packed(parts: Iterable[str], separator: str, width: int) -> list[str]:
    """Joins the parts into as few lines as fit. A part that is too long gets a line to itself."""
    lines: list[str] = []
    for part in parts:
        if lines and cell_len(lines[-1] + separator + part) <= width:
            lines[-1] += separator + part
        else:
            lines.append(part)
    return lines


def _listed(header: Sequence[str], row: Sequence[str], width: int) -> list[str]:
    """Returns the row's first field, and below it the other fields that have a value."""
    first, *others = (
        f"{name}: {cell}" if name else cell
        for i, (name, cell) in enumerate(zip(header, row, strict=True))
        if i == 0 or cell not in ("", "-")
    )
    room = width - len(_GAP)
    parts = (part for field in others for part in _wrapped(field, room))
    return [first, *(_GAP + line for line in _packed(parts, "   ", room))]
