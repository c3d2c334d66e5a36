"""Widens a varying span to what a person would move: "Sent at 10:42." and not just "42"."""

import re

_BOUNDARY = r"""\n\s*|[.!?]\s+|[\u3002\uff01\uff1f]\s*|[,{]\s*(?=")"""
_OPENING = re.compile(_BOUNDARY)
_CLOSING = re.compile(rf"{_BOUNDARY}|[\])>|]\s+|\Z")
_SPACE = re.compile(r"\s+")
# A label comes before its value, so there is more to take along on the left.
_REACH_LEFT = 64
_REACH_RIGHT = 20
_MAX_SPACE = 16


def widen(text: str, start: int, end: int) -> tuple[int, int]:
    """Goes out to the ends of the sentence or line if they are near, else to whitespace."""
    return _left(text, start), _right(text, start + len(text[start:end].rstrip()))


def _left(text: str, start: int) -> int:
    limit = max(0, start - _REACH_LEFT)
    for pattern in (_OPENING, _SPACE):
        ends = [m.end() for m in pattern.finditer(text, limit, start + 1) if m.end() <= start]
        if ends or not limit:
            return max(ends, default=0)
    return start


def _right(text: str, end: int) -> int:
    first = max(0, end - 1)  # The span's own last character may be the full stop.
    for pattern in (_CLOSING, _SPACE):
        found = pattern.search(text, first, end + _REACH_RIGHT + _MAX_SPACE)
        if found and found.start() <= end + _REACH_RIGHT:
            return max(end, found.end())
    return end
