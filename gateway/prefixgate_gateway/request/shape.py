"""Counts what a body holds without building it.

Parsers hold the interpreter while they run, and a few bytes can stand for an object, so a limit on
bytes alone would let one body stop the gateway for a second, on whichever thread it was parsed.
"""

from functools import cache
from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message
from numpy.typing import NDArray

from prefixgate.internal.rpc.refusals import Refusal
from prefixgate_gateway.request import inline
from prefixgate_gateway.request.refusals import bad_field, invalid
from prefixgate_gateway.request.validation import MAX_MESSAGES

SPARE_VALUES = 10 * MAX_MESSAGES

_LONGEST_CONTEXT = 2**20
_SLICE = 2**14
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type
_MAX_VARINT_BYTES = 10
_CONTINUATION_BYTES = bytes(range(0x80, 0x100))


def max_values(context_tokens: int) -> int:
    """Returns the most values that a body may hold. `context_tokens` is 0 if it is unknown.

    Token ids are values too, so the limit grows with the context.
    """
    return SPARE_VALUES + (context_tokens or _LONGEST_CONTEXT)


def check_json(body: bytes, limit: int) -> None:
    """Raises Refusal if there are more than `limit` values. The body need not be valid."""
    # Each value but the outermost follows a comma, or the bracket that it is first in.
    octets = np.frombuffer(body, np.uint8)
    if sum(np.count_nonzero(octets == mark) for mark in b",[{") < limit:
        return  # Even with those in strings, which take much longer to tell apart.
    inline.spend(len(body))
    opens, closes, num_commas = _punctuation(body)
    if 1 + np.count_nonzero(opens[:-1] & ~closes[1:]) + num_commas > limit:
        raise _too_many(limit)


def is_json_deeper(body: bytes, limit: int) -> bool:
    """Tells whether lists and objects nest more than `limit` deep. The body need not be valid."""
    opens, closes, _ = _punctuation(body)
    depth = 0
    for start in range(0, len(opens), _SLICE):  # Each depth takes eight bytes.
        part = slice(start, start + _SLICE)
        depths = depth + opens[part].cumsum() - closes[part].cumsum()
        if depths.max() > limit:
            return True
        if (depth := int(depths[-1])) <= 0:  # The outermost value has ended.
            break
    return False


def _punctuation(body: bytes) -> tuple[NDArray[np.bool_], NDArray[np.bool_], int]:
    """Finds the opening brackets, the closing brackets and the commas outside JSON's strings."""
    if b"\\" in body:
        body = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    octets = np.frombuffer(body, np.uint8)  # NumPy lets the event loop run while it works.
    in_string = np.logical_xor.accumulate(octets == ord('"'))
    structure = octets[~in_string & (octets > ord(" "))]  # A string leaves its closing quote.
    opens = (structure == ord("[")) | (structure == ord("{"))
    closes = (structure == ord("]")) | (structure == ord("}"))
    return opens, closes, int(np.count_nonzero(structure == ord(",")))


def check_protobuf(data: bytes, message_type: type[Message], limit: int) -> None:
    """Raises Refusal if a serialised message holds more than `limit` values.

    A malformed message is left to the decoder.
    """
    descriptor = message_type.DESCRIPTOR
    if len(data) > limit or (len(data) > 2 * MAX_MESSAGES and _may_have_many(data, descriptor)):
        inline.spend(len(data))
        _count(data, 0, len(data), descriptor, 0, limit)


def _may_have_many(data: bytes, message_type: Any) -> bool:
    """Tells whether more than MAX_MESSAGES bytes could each start an inner message."""
    octets = np.frombuffer(data, np.uint8)
    counts = (int(np.count_nonzero(octets == byte)) for byte in _first_bytes(message_type))
    return sum(counts) > MAX_MESSAGES


@cache
def _first_bytes(message_type: Any) -> set[int]:
    """Returns the bytes with which the tag of an inner message can start, at any depth."""
    found = set()
    for field in message_type.fields:
        if field.message_type:
            tag = field.number << 3 | _LENGTH_DELIMITED
            found |= {tag & 0x7F | 0x80, *[tag] * (tag < 0x80), *_first_bytes(field.message_type)}
    return found


def _count(data: bytes, at: int, end: int, message_type: Any, total: int, limit: int) -> int:
    """Returns `total` plus the values in `data[at:end]`. Raises Refusal above `limit`."""
    repeats: dict[str, int] = {}
    while at < end:
        tag, at = _varint(data, at)
        wire_type, total = tag & 7, total + 1
        if wire_type == _VARINT:
            _, at = _varint(data, at)
        elif wire_type != _LENGTH_DELIMITED:
            at += _FIXED_BYTES.get(wire_type, 0)
        else:
            length, start = _varint(data, at)
            at = start + length
            field = message_type.fields_by_number.get(tag >> 3)
            if field and field.message_type:
                repeats[field.name] = repeats.get(field.name, 0) + 1
                if repeats[field.name] > MAX_MESSAGES:
                    raise bad_field(field.name, f"takes at most {MAX_MESSAGES} items")
                total = _count(data, start, min(at, end), field.message_type, total, limit)
            elif field and field.type == FieldDescriptor.TYPE_UINT32:  # packed
                total += len(data[start:at].translate(None, _CONTINUATION_BYTES))
        if total > limit:
            raise _too_many(limit)
    return total


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for n, byte in enumerate(data[at : at + _MAX_VARINT_BYTES]):
        value |= (byte & 0x7F) << (7 * n)
        if byte < 0x80:
            return value, at + n + 1
    return 0, len(data)


def _too_many(limit: int) -> Refusal:
    return invalid(
        f"the request holds more than {limit} values, counting each message, field and token id"
    )
