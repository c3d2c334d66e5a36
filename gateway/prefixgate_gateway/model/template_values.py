"""Compares and measures the values in a chat template, for loops that go on from earlier ones."""

import operator
import sys
from collections.abc import Container, Sequence
from itertools import compress, count
from typing import Any

import jinja2
import jinja2.utils

_MAX_COMPARED_VALUES = 2**16
_MAX_PLAIN_VALUES = 1024
_ATOMS = (str, int, float, type(None), range)


class Namespace(jinja2.utils.Namespace):
    """A template's `namespace()`, whose attributes can be saved and restored."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        attributes_of(self).update(dict(*args, **kwargs))

    def __getattribute__(self, name: str) -> Any:
        if name == "__class__":  # for isinstance
            return Namespace
        try:
            return attributes_of(self)[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setitem__(self, name: str, value: object) -> None:
        attributes_of(self)[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {attributes_of(self)!r}>"


def attributes_of(namespace: Namespace) -> dict[str, object]:
    attributes: dict[str, object] = object.__getattribute__(namespace, "__dict__")
    return attributes


def is_same(first: Any, second: Any) -> bool:
    """Tells whether no template can tell two values apart.

    Unlike `==`, it tells 1 from true, and minds the order of keys. Two objects with a state, such
    as namespaces or iterators, are never the same. Nor are two values of very many parts.
    """
    unread = [(first, second)]
    for _ in range(_MAX_COMPARED_VALUES):
        if not unread:
            return True
        first, second = unread.pop()
        if first is second:
            continue
        if type(first) is not type(second):
            return False
        if isinstance(first, dict):
            first, second = [*first, *first.values()], [*second, *second.values()]
        if isinstance(first, list | tuple):
            if len(first) != len(second):
                return False
            unread += zip(first, second, strict=True)
        elif isinstance(first, str):
            if first != second:
                return False
        elif not isinstance(first, (*_ATOMS, jinja2.Undefined)) or repr(first) != repr(second):
            return False
    return False


def num_identical(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns how many leading items of the two are the very same objects."""
    differing = compress(count(), map(operator.is_not, first, second))
    return next(differing, min(len(first), len(second)))


def num_same(first: Sequence[object], second: Sequence[object]) -> int:
    """Returns how many leading items of the two are the same."""
    differing = compress(count(), map(operator.is_not, first, second))
    changed = (i for i in differing if not is_same(first[i], second[i]))
    return next(changed, min(len(first), len(second)))


def size_of(value: object, known: Container[int] = ()) -> int:
    """Returns the bytes that a value takes with all its items, but those with `known` ids."""
    seen, num_bytes, unread = set(), 0, [value]
    while unread:
        if (address := id(each := unread.pop())) in seen or address in known:
            continue
        seen.add(address)
        num_bytes += sys.getsizeof(each)
        if isinstance(each, dict):
            unread += (*each, *each.values())
        elif isinstance(each, list | tuple):
            unread += [item for item in each if id(item) not in known] if known else each
    return num_bytes


def is_plain(value: object) -> bool:
    """Tells whether a value has no state, such as an iterator's, and not very many parts."""
    unread = [value]
    for _ in range(_MAX_PLAIN_VALUES):
        if isinstance(each := unread.pop(), dict):
            unread += (*each, *each.values())
        elif isinstance(each, list | tuple):
            unread += each
        elif not isinstance(each, (*_ATOMS, jinja2.Undefined)):
            return False
        if not unread:
            return True
    return False
