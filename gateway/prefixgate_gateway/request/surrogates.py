"""Mends JSON that has half of a surrogate pair, as JavaScript leaves when it cuts an emoji in two.

A half is no character, so it becomes U+FFFD. Two ids that differ only in a half would then be
equal, so a request's own id that has a half becomes a digest of itself instead.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from hashlib import blake2b
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixgate_gateway.request import inline

_DIGEST_PREFIX = "lone-surrogate:"
_CACHE_IDS = ("cache_scope", "cache_salt", "user", "safety_identifier", "user_id")
_CALL_IDS = ("id", "call_id", "tool_call_id", "tool_use_id")
# How many objects enclose the deepest id: the body, a message and a call. A field named "id" below
# that is in a call's input, which is text for the model.
_MAX_ID_DEPTH = 3
_ID_FIELD = re.compile(
    rf'"(?:{"|".join(_CACHE_IDS + _CALL_IDS)})"\s*+:\s*+'
    rf'("(?={_DIGEST_PREFIX}|[^"\\]*+\\)[^"]*+")'.encode()
)
_TEMPLATE_VARIABLES = re.compile(rb'"chat_template_kwargs"\s*+:\s*+(?=\{)')
_HALF = re.compile(r"[\ud800-\udfff]")
_ESCAPE_BYTES = len(r"\ud83d")
_REPLACEMENT = np.frombuffer(rb"\ufffd", np.uint8)
_DIGITS = np.array(
    [int(c, 16) if c in "0123456789abcdefABCDEF" else -1 for c in map(chr, range(256))]
)
# Passing over this many bytes, or this many escapes, takes as long as tokenising one byte.
_BYTES_PER_BYTE, _ESCAPES_PER_BYTE = 128, 2
_ID_COST_IN_BYTES = 20


def mend(text: bytes, *, is_body: bool = True) -> bytes | None:
    """Returns the JSON without lone surrogates, or None if it has none. It need not be valid.

    Only a request's body has ids. Other JSON, such as a call's arguments, is all text.
    """
    inline.spend(len(text) // _BYTES_PER_BYTE)
    # In this copy, each quote begins or ends a string, and each backslash begins an escape.
    plain = text.replace(b"\\\\", b"__").replace(b'\\"', b"__")
    if not len(halves := _find_halves(plain)):
        return None
    octets = np.frombuffer(text, np.uint8).copy()
    for offset, octet in enumerate(_REPLACEMENT):
        octets[halves + offset] = octet
    mended, at = octets.tobytes(), 0
    pieces: list[bytes] = []
    for start, end in _find_ids(plain) if is_body else ():
        with contextlib.suppress(ValueError):  # The parser will name the fault.
            given = json.loads(text[start:end].decode())
            pieces += mended[at:start], json.dumps(_as_id(given)).encode()
            at = end
    return b"".join([*pieces, mended[at:]])


def keep_ids_apart(body: dict[str, Any]) -> None:
    """Changes the cache's ids in a body that needed no mending, if they imitate a mended id."""
    metadata = body.get("metadata")
    for owner in (body, metadata) if isinstance(metadata, dict) else (body,):
        for name in _CACHE_IDS:
            if isinstance(given := owner.get(name), str) and given.startswith(_DIGEST_PREFIX):
                owner[name] = _as_id(given)


def _as_id(given: str) -> str:
    if not (given.startswith(_DIGEST_PREFIX) or _HALF.search(given)):
        return given
    digest = blake2b(given.encode(errors="surrogatepass"), digest_size=16)
    return _DIGEST_PREFIX + digest.hexdigest()


def _find_ids(plain: bytes) -> Iterator[tuple[int, int]]:
    """Yields the span of each id that may need a digest, with its quotes."""
    outside_strings, depth, at = b"", 0, 0
    variables = range(0)
    for field in _ID_FIELD.finditer(plain):
        inline.spend(_ID_COST_IN_BYTES)
        if not outside_strings:
            outside_strings = _blank_strings(plain)
            variables = _find_variables(plain, outside_strings)
        start = field.start()
        depth += outside_strings.count(b"{", at, start) - outside_strings.count(b"}", at, start)
        at = start
        if depth <= _MAX_ID_DEPTH and start not in variables:
            yield field.span(1)


def _find_variables(plain: bytes, outside_strings: bytes) -> range:
    """Returns where the template's variables lie. Those are text, whatever their names."""
    if not (found := _TEMPLATE_VARIABLES.search(plain)):
        return range(0)
    octets = np.frombuffer(outside_strings, np.uint8, offset=found.end())
    braces = np.flatnonzero((octets == ord("{")) | (octets == ord("}")))
    inline.spend(len(braces) // _BYTES_PER_BYTE)
    depths = np.where(octets[braces] == ord("{"), 1, -1).cumsum()
    ends = braces[depths == 0]
    return range(found.end(), found.end() + int(ends[0])) if len(ends) else range(0)


def _blank_strings(plain: bytes) -> bytes:
    inline.spend(len(plain) // _BYTES_PER_BYTE)
    octets = np.frombuffer(plain, np.uint8).copy()
    octets[np.logical_xor.accumulate(octets == ord('"'))] = 0
    return octets.tobytes()


def _find_halves(plain: bytes) -> NDArray[np.intp]:
    """Returns where each escape of a lone surrogate starts."""
    octets = np.frombuffer(plain + b" " * _ESCAPE_BYTES, np.uint8)
    starts = np.flatnonzero((octets[:-1] == ord("\\")) & (octets[1:] == ord("u")))
    inline.spend(len(starts) // _ESCAPES_PER_BYTE)
    first, second, third, fourth = (_DIGITS[octets[starts + i]] for i in range(2, _ESCAPE_BYTES))
    is_surrogate = (first == 0xD) & (second >= 0x8) & (third >= 0) & (fourth >= 0)
    starts, is_high = starts[is_surrogate], second[is_surrogate] < 0xC
    begins_pair = is_high[:-1] & ~is_high[1:] & (np.diff(starts) == _ESCAPE_BYTES)
    is_paired = np.zeros(len(starts), bool)
    is_paired[:-1] |= begins_pair
    is_paired[1:] |= begins_pair
    return np.compress(~is_paired, starts)
