"""Turns generated tokens into text, in whole characters."""

import codecs
from typing import Protocol

from tokenizers.decoders import ByteLevel, DecodeStream

from prefixgate_gateway.model.tokenizer import Tokenizer


class TextStream(Protocol):
    def push(self, token_id: int) -> str:
        """Adds a token, and returns the text that it completes."""

    def finish(self) -> str:
        """Returns all the text that is still held back. A cut character becomes U+FFFD."""


def text_stream(
    tokenizer: Tokenizer, *, continues: bool, marker_ids: frozenset[int] = frozenset()
) -> TextStream:
    """Starts decoding one answer.

    `continues` keeps a leading space, which some decoders drop at the start of a text. Special
    tokens give no text, except for those in `marker_ids`.
    """
    if isinstance(tokenizer.backend.decoder, ByteLevel):
        return _JoinedBytes(tokenizer, marker_ids)
    return _InContext(tokenizer, continues, marker_ids)


class _JoinedBytes:
    """For a byte-level vocabulary, in which a text is just its tokens' bytes in a row."""

    def __init__(self, tokenizer: Tokenizer, marker_ids: frozenset[int]) -> None:
        self._token_bytes, self._silent_ids = tokenizer.token_bytes, tokenizer.silent_ids
        self._marker_ids = marker_ids
        self._held = b""  # the start of a character

    def push(self, token_id: int) -> str:
        if token_id in self._silent_ids and token_id not in self._marker_ids:
            return ""
        data = self._held + self._token_bytes[token_id]
        text, num_decoded = codecs.utf_8_decode(data, "replace", False)
        self._held = data[num_decoded:]
        return text

    def finish(self) -> str:
        return self._held.decode(errors="replace")


class _InContext:
    """For any other decoder, which may read a token differently beside its neighbours."""

    def __init__(self, tokenizer: Tokenizer, continues: bool, marker_ids: frozenset[int]) -> None:
        self._tokenizer = tokenizer
        self._marker_ids = marker_ids
        self._decoder = DecodeStream(skip_special_tokens=False)
        self._token_ids = list(tokenizer.letter_ids) if continues else []
        self._num_fed = 0
        self._num_decoded = 0  # characters
        if continues:
            self._decode_new()

    def push(self, token_id: int) -> str:
        if token_id in self._tokenizer.silent_ids and token_id not in self._marker_ids:
            return ""
        self._token_ids.append(token_id)
        if token_id in self._tokenizer.byte_ids:  # Consecutive byte tokens are decoded together.
            return ""
        return self._decode_new()

    def finish(self) -> str:
        return self._tokenizer.decode(self._token_ids, with_special=True)[self._num_decoded :]

    def _decode_new(self) -> str:
        new, self._num_fed = self._token_ids[self._num_fed :], len(self._token_ids)
        text: str = self._decoder.step(self._tokenizer.backend, new) or ""
        self._num_decoded += len(text)
        return text
