"""Tokenises only the parts of a text that earlier requests did not have."""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from hashlib import sha256
from itertools import accumulate, pairwise
from typing import AnyStr, NamedTuple

from prefixgate_gateway.model.encoders import NO_LIMIT, Encoder
from prefixgate_gateway.prompt.memory import Memory, Recalled
from prefixgate_gateway.request import inline

_MIN_REMEMBERED_CHARS = 256  # of a piece


class EncodedText(NamedTuple):
    """A text and its packed tokens, with where each of its pieces starts in both."""

    text: str = ""
    tokens: bytes = b""
    text_starts: Sequence[int] = ()
    token_starts: Sequence[int] = ()

    @property
    def num_bytes(self) -> int:
        return sum(map(sys.getsizeof, self))


def encode(
    encoder: Encoder, text: str, earlier: EncodedText, memory: Memory | None, limit: int = NO_LIMIT
) -> EncodedText:
    """Encodes `text`. The pieces that `earlier` has too are reused, at no cost if they lead.

    Raises TooManyTokens instead of working far past `limit`.
    """
    starts = earlier.text_starts
    num_reused = bisect_right(starts, common_length(text, earlier.text)) - 1
    while num_reused > 0 and not encoder.can_cut(text, starts[num_reused]):
        num_reused -= 1
    num_reused = max(num_reused, 0)
    num_chars = starts[num_reused] if num_reused else 0
    num_bytes = earlier.token_starts[num_reused] if num_reused else 0

    inline.spend(len(text) - num_chars)
    pieces = encoder.split(text[num_chars:], limit)
    known = {piece: encoder.constants[piece] for piece in pieces if piece in encoder.constants}
    if earlier.text:
        known |= _moved(earlier, num_reused, pieces)
    encoded = _encode_pieces(encoder, pieces, known, memory, limit)
    return EncodedText(
        text,
        b"".join([memoryview(earlier.tokens)[:num_bytes], *encoded]),
        _extended(starts[:num_reused], num_chars, pieces),
        _extended(earlier.token_starts[:num_reused], num_bytes, encoded),
    )


def common_length(first: AnyStr, second: AnyStr) -> int:
    """Returns the length of the longest prefix that the two share."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first.startswith(second[low:middle], low):
            low = middle
        else:
            high = middle - 1
    return low


def _moved(earlier: EncodedText, first: int, pieces: list[str]) -> dict[str, bytes]:
    """Returns the earlier pieces from `first` on that may be among `pieces`, with their tokens."""
    lengths = set(map(len, pieces))
    in_text = pairwise([*earlier.text_starts[first:], len(earlier.text)])
    in_tokens = pairwise([*earlier.token_starts[first:], len(earlier.tokens)])
    return {
        earlier.text[start:end]: earlier.tokens[slice(*span)]
        for (start, end), span in zip(in_text, in_tokens, strict=True)
        if end - start in lengths
    }


def _encode_pieces(
    encoder: Encoder, pieces: list[str], known: dict[str, bytes], memory: Memory | None, limit: int
) -> list[bytes]:
    """Returns each piece's tokens. A long piece is remembered, wherever a later text has it."""
    recalled: dict[str, Recalled[bytes]] = {
        piece: memory.recall(encoder.kind, [_digest(piece)])
        for piece in pieces
        if memory and len(piece) >= _MIN_REMEMBERED_CHARS
    }
    tokens = known | {p: each.value for p, each in recalled.items() if each.value is not None}
    unknown = [piece for piece in pieces if piece not in tokens]
    encoder.check_length(unknown, limit)
    distinct = [*dict.fromkeys(unknown)]  # A chat repeats the markers of its turns.
    tokens.update(zip(distinct, encoder.encode_each(distinct), strict=True))
    for piece, each in recalled.items():
        each.keep(tokens[piece], len(tokens[piece]))
    return [tokens[piece] for piece in pieces]


def _digest(text: str) -> bytes:
    return sha256(text.encode(errors="surrogatepass")).digest()


def _extended(starts: Sequence[int], start: int, pieces: Sequence[AnyStr]) -> "array[int]":
    extended = array("L", starts)
    extended.extend(accumulate(map(len, pieces[:-1]), initial=start))
    return extended
