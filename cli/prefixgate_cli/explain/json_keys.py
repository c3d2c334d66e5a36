"""Finds JSON objects whose keys come in changing order, and sorts them without reformatting."""

import json
import re
from collections.abc import Callable, Iterable, Iterator

Keys = tuple[str, ...]

_OBJECT_START = re.compile(r'\{\s*"')
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_KEY = re.compile(_STRING)
_STRUCTURE = re.compile(rf"{_STRING}|[{{}}\[\],]")
_MAX_FAILURES = 64  # Each costs a pass over the text.
_DECODER = json.JSONDecoder(strict=False, parse_int=str)


def sorted_texts(texts: Iterable[str]) -> dict[str, str]:
    """Maps each text that has such an object to its sorted form, which is just as long."""
    orders: dict[Keys, set[Keys]] = {}
    key_sets: dict[str, set[Keys]] = {}
    for text in dict.fromkeys(texts):

        def note(keys: Keys, text: str = text) -> bool:
            key_set = tuple(sorted(keys))
            orders.setdefault(key_set, set()).add(keys)
            key_sets.setdefault(text, set()).add(key_set)
            return False

        _rewrite(text, note)
    unstable = {key_set for key_set, seen in orders.items() if len(seen) > 1}
    return {
        text: _rewrite(text, lambda keys: tuple(sorted(keys)) in unstable)
        for text, own in key_sets.items()
        if not own.isdisjoint(unstable)
    }


def _rewrite(text: str, should_sort: Callable[[Keys], bool]) -> str:
    pieces, done = [], 0
    for start, end in _objects(text):
        pieces += [text[done:start], _sort(text[start:end], should_sort)]
        done = end
    return "".join([*pieces, text[done:]])


def _objects(text: str) -> Iterator[tuple[int, int]]:
    position = failures = 0
    while failures < _MAX_FAILURES and (found := _OBJECT_START.search(text, position)):
        try:
            _, position = _DECODER.raw_decode(text, found.start())
        except (ValueError, RecursionError):
            position, failures = found.end(), failures + 1
        else:
            yield found.start(), position


def _sort(source: str, should_sort: Callable[[Keys], bool]) -> str:
    """`source` is valid JSON."""
    # For each open bracket its members so far, each as a list of pieces.
    stack: list[list[list[str]]] = [[[]]]
    done = 0
    for found in _STRUCTURE.finditer(source):
        if (mark := found.group())[0] == '"':
            continue
        stack[-1][-1].append(source[done : found.start()])
        done = found.end()
        if mark in "{[":
            stack.append([[]])
        elif mark == ",":
            stack[-1].append([])
        else:
            members = ["".join(pieces) for pieces in stack.pop()]
            if mark == "}" and len(members) > 1:
                members = _sort_members(members, should_sort)
            stack[-1][-1].append(("{" if mark == "}" else "[") + ",".join(members) + mark)
    return "".join(stack[0][0])


def _sort_members(members: list[str], should_sort: Callable[[Keys], bool]) -> list[str]:
    """The whitespace around each member stays where it is."""
    bodies = [member.strip() for member in members]
    keys = tuple(key.group() for body in bodies if (key := _KEY.match(body)))
    if not should_sort(keys):
        return members
    order = sorted(range(len(keys)), key=lambda i: keys[i][1:-1])
    return [members[at].replace(bodies[at], bodies[i], 1) for at, i in enumerate(order)]
