"""Encodes JSON and server-sent events. In a value, an iterator stands for a list."""

import json
from collections.abc import Iterator

PIECE_CHARS = 2**20
COMMENT = b": generating\n\n"  # Clients skip it.

_dumps = json.JSONEncoder(default=list).encode
_dumps_compactly = json.JSONEncoder(separators=(",", ":")).encode


def encode(value: object) -> bytes:
    """Returns the value as JSON in ASCII, since some clients would end an event at U+2028."""
    return _dumps(value).encode()


def encode_compactly(value: object) -> bytes:
    """Returns the value as JSON in ASCII, without spaces."""
    return _dumps_compactly(value).encode()


def encode_in_pieces(value: object) -> Iterator[bytes]:
    """Yields the same bytes as `encode`, in pieces.

    A single call of the encoder would hold the GIL throughout, and all of the text in memory.
    """
    texts, size = [], 0
    for text in _texts(value):
        texts.append(text)
        if (size := size + len(text)) >= PIECE_CHARS:
            yield "".join(texts).encode()
            texts, size = [], 0
    if texts:
        yield "".join(texts).encode()


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        yield "{"
        for i, (name, item) in enumerate(value.items()):
            yield f"{', ' if i else ''}{_dumps(name)}: "
            yield from _texts(item)
        yield "}"
    elif isinstance(value, list | Iterator):
        yield "["
        for i, item in enumerate(value):
            yield ", " if i else ""
            # An iterator's items are many and small.
            yield from _texts(item) if isinstance(value, list) else [_dumps(item)]
        yield "]"
    else:
        yield _dumps(value)


def merge_objects(first: bytes, second: bytes) -> bytes:
    """Returns one JSON object with the fields of two encoded objects. Neither may be empty."""
    return b"".join([first[:-1], b", ", second[1:]])


def event(data: bytes, name: str = "") -> bytes:
    return b"%bdata: %b\n\n" % (f"event: {name}\n".encode() if name else b"", data)
