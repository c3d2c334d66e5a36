"""Encodes JSON and server-sent events. In a value, an iterator stands for a list."""

import json
import re
from collections.abc import Iterator

import msgspec

PIECE_BYTES = 2**20
COMMENT = b": generating\n\n"  # Clients skip it.

_in_utf8 = msgspec.json.Encoder(enc_hook=list).encode
_in_ascii = json.JSONEncoder(default=list, separators=(",", ":")).encode
_NOT_ASCII = re.compile(r'[^\x00-\x7f][^"\\]*')  # and on, while nothing else needs an escape


def encode(value: object) -> bytes:
    """Returns the value as JSON in ASCII, since some clients would end an event at U+2028."""
    try:
        data = _in_utf8(value)
    except UnicodeEncodeError:  # A caller's text may have a lone surrogate, which UTF-8 lacks.
        return _in_ascii(value).encode()
    return data if data.isascii() else _NOT_ASCII.sub(_escaped, data.decode()).encode()


def _escaped(run: re.Match[str]) -> str:
    return _in_ascii(run[0])[1:-1]


def encode_in_pieces(value: object) -> Iterator[bytes]:
    """Yields the same bytes as `encode`, in pieces.

    A single call of the encoder would hold the GIL throughout, and all of the text in memory.
    """
    parts, size = [], 0
    for part in _parts(value):
        parts.append(part)
        if (size := size + len(part)) >= PIECE_BYTES:
            yield b"".join(parts)
            parts, size = [], 0
    if parts:
        yield b"".join(parts)


def _parts(value: object) -> Iterator[bytes]:
    if isinstance(value, dict):
        yield b"{"
        for i, (name, item) in enumerate(value.items()):
            yield b"%b%b:" % (b"," if i else b"", encode(name))
            yield from _parts(item)
        yield b"}"
    elif isinstance(value, list | Iterator):
        yield b"["
        for i, item in enumerate(value):
            yield b"," if i else b""
            # An iterator's items are many and small.
            yield from _parts(item) if isinstance(value, list) else [encode(item)]
        yield b"]"
    else:
        yield encode(value)


def merge_objects(first: bytes, second: bytes) -> bytes:
    """Returns one JSON object with the fields of two encoded objects. Neither may be empty."""
    return b"".join([first[:-1], b",", second[1:]])


def open_object(fields: object) -> bytes:
    """Returns the start of an object with these fields, as a pattern that `%` can add more to."""
    return encode(fields)[:-1].replace(b"%", b"%%") + b","


def event(data: bytes, name: str = "") -> bytes:
    return b"%bdata: %b\n\n" % (f"event: {name}\n".encode() if name else b"", data)
