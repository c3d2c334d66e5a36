"""The bytes of a token, which decoding loses where they are only a part of a character."""

import re

from tokenizers import Tokenizer

_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's
# A byte-level vocabulary spells a visible Latin-1 byte as itself, and the others, in their order,
# as the characters from U+0100 on.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(0x100)).difference(_VISIBLE))
_BYTE_OF = {chr(b): b for b in _VISIBLE} | {chr(0x100 + i): b for i, b in enumerate(_HIDDEN)}


def token_bytes_table(backend: Tokenizer, letter_ids: list[int], num_rows: int) -> list[bytes]:
    """Returns each token's bytes as they read in the middle of a text, also for a special token.

    The table is built whole. If it filled as tokens were used, the time of a look-up would show
    one tenant which tokens the others had been sent. A model's rows beyond its tokens are empty.
    """
    vocabulary, letter = backend.get_vocab(), backend.decode(letter_ids)
    table = [b""] * max(num_rows, max(vocabulary.values()) + 1)
    for piece, token_id in vocabulary.items():
        text = backend.decode([*letter_ids, token_id], skip_special_tokens=False)
        table[token_id] = _bytes(piece, text.removeprefix(letter))
    return table


def _bytes(piece: str, text: str) -> bytes:
    """Returns the bytes of the token that the vocabulary spells `piece`, and that reads `text`."""
    if "\ufffd" in text:
        if fallback := _FALLBACK_BYTE.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        if all(char in _BYTE_OF for char in piece):  # Or the token is that very character.
            return bytes(_BYTE_OF[char] for char in piece)
    return text.encode()
