"""Turns raw prompts and rendered chats into packed token ids."""

import itertools
import re
import secrets
import string
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from prefixgate.internal.cache.hashing import TOKEN_BYTES, pack_tokens
from prefixgate_gateway.model.control_tokens import MARK

NO_LIMIT = 2**60

_UNCHECKED_BYTES_PER_TOKEN = 5  # more than prose has, so that prose needs no second pass
_TRIAL_CHARS = 4096
_TRIAL_MARGIN = 1.5  # A cut may add a few tokens, though never half as many as a slice has.
_SECRET_LETTERS = 14  # 80 bits


class TooManyTokens(Exception):
    """A text is sure to have more tokens than the limit."""


class Encoder:
    """Encodes text in which every added token counts. Safe to call from several threads."""

    kind = b"prompt"  # Encoders of different kinds give one text different tokens.

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        # The tokens of pieces that the chat template writes itself, such as a turn's opening.
        self.constants: dict[str, bytes] = {}
        self._cut_points = _cut_points(list(backend.get_added_tokens_decoder().values()))

    def split(self, text: str, limit: int = NO_LIMIT) -> list[str]:
        """Cuts `text` where encoding the pieces separately is sure to give the same tokens."""
        markers = self._cut_points.finditer(text) if self._cut_points else ()
        cuts = [marker.start() for marker in itertools.islice(markers, limit + 1)]
        if len(cuts) > limit:
            raise TooManyTokens
        return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]

    def can_cut(self, text: str, at: int) -> bool:
        """Tells whether `split` cuts the text at this index."""
        return bool(self._cut_points and self._cut_points.match(text, at))

    def check_length(self, texts: Sequence[str], limit: int) -> None:
        """Raises TooManyTokens for texts far over the limit, at a cost in proportion to the limit.

        Encoding takes hundreds of bytes for each token, and cannot be stopped once it has begun.
        """
        whole, unchecked = "".join(texts), limit * _UNCHECKED_BYTES_PER_TOKEN
        if len(whole) <= unchecked and len(whole.encode(errors="replace")) <= unchecked:
            return
        num_tokens = 0
        for start in range(0, len(whole), _TRIAL_CHARS):
            num_tokens += len(self.encode(whole[start : start + _TRIAL_CHARS])) // TOKEN_BYTES
            if num_tokens > limit * _TRIAL_MARGIN:
                raise TooManyTokens

    def encode_each(self, texts: Sequence[str]) -> list[bytes]:
        # This call releases the GIL; `encode` does not.
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [pack_tokens(encoding.ids) for encoding in encodings]

    def learn_constants(self, samples: Iterable[str]) -> None:
        """Fills `constants`. No caller may have written the samples, or speed would show them."""
        pieces = [*{piece for text in samples for piece in self.split(text)}]
        self.constants = dict(zip(pieces, self.encode_each(pieces), strict=True))

    def encode(self, text: str) -> bytes:
        return self.encode_each([text])[0]


class ChatEncoder(Encoder):
    """Encodes a rendered chat, in which a control token counts only after a mark.

    It is a second tokenizer around the same model, whose control tokens start with a secret. The
    text around them is thus split and merged exactly as the model's own tokenizer does it.
    """

    kind = b"chat"

    def __init__(self, original: Any, control: Collection[str], num_ids: int, unknown: str) -> None:
        """Builds the encoder from `original`, the model's tokenizer, with ids below `num_ids`."""
        from tokenizers import AddedToken, Tokenizer

        letters = (secrets.choice(string.ascii_letters) for _ in range(_SECRET_LETTERS))
        self._secret = "\x01" + "".join(letters)
        backend: Any = Tokenizer(original.model)
        backend.normalizer, backend.pre_tokenizer = original.normalizer, original.pre_tokenizer
        # New ids count on from the vocabulary's size, and these lift them past any gap in it.
        unused = [f"{self._secret}\x02{i}" for i in range(backend.get_vocab_size(), num_ids)]
        backend.add_tokens([AddedToken(text, normalized=False) for text in (*unused, self._secret)])
        added = original.get_added_tokens_decoder()
        renamed = {
            i: AddedToken(
                self._secret + token.content,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=False,
            )
            for i, token in added.items()
            if token.content in control
        }
        backend.add_tokens([*(added | renamed).values()])
        super().__init__(backend)
        if self._cut_points:
            pattern = self._cut_points.pattern.replace(re.escape(self._secret), MARK)
            self._cut_points = re.compile(pattern)

        self._model_ids = np.arange(num_ids + len(added) + 1, dtype="<u4")
        for i, token in (added | renamed).items():
            self._model_ids[backend.token_to_id(token.content)] = i
        # Some models reach a control token from plain text. It is then spelt letter by letter.
        self._rewrites: dict[int, list[int]] = {backend.token_to_id(self._secret): []}
        for text in control:
            if text != unknown and (i := original.model.token_to_id(text)) is not None:
                self._rewrites[i] = [
                    t.id for letter in text for t in original.model.tokenize(letter)
                ]

    def encode_each(self, texts: Sequence[str]) -> list[bytes]:
        with_secret = [text.replace(MARK, self._secret) for text in texts]
        encodings = self.backend.encode_batch_fast(with_secret, add_special_tokens=False)
        return [self._to_model_ids(encoding.ids) for encoding in encodings]

    def _to_model_ids(self, ids: list[int]) -> bytes:
        if self._rewrites.keys().isdisjoint(ids):
            return self._model_ids.take(np.array(ids, np.intp)).tobytes()
        return pack_tokens(
            [j for i in ids for j in self._rewrites.get(i, [int(self._model_ids[i])])]
        )


def _cut_points(added: list[Any]) -> re.Pattern[str] | None:
    """Returns a pattern for the added tokens before which the tokenizer is sure to cut the text.

    The tokenizer takes added tokens out of the raw text first, and encodes what lies between them
    piece by piece. So a cut is safe before a token that ignores its left side and that no other
    token can overlap.
    """
    inner = {char for token in added for char in token.content[1:]}
    markers = [
        re.escape(token.content)
        for token in added
        if not token.normalized and token.content[0] not in inner and not token.content[0].isspace()
    ]
    if not markers or any(token.single_word or token.lstrip for token in added):
        return None
    return re.compile("|".join(markers))
