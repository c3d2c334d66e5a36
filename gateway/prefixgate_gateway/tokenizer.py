"""The model's tokenizer and chat template."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from prefixgate.internal.cache.hashing import TOKEN_BYTES, pack_tokens
from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError

NO_LIMIT = 2**60

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_MAX_QUOTED_CHARS = 500
_UNCHECKED_BYTES_PER_TOKEN = 5  # above that of prose, which is so spared a second pass
_TRIAL_CHARS = 4096
_TRIAL_MARGIN = 1.5  # A cut may add a few tokens, though never half as many as a slice has.


class ChatMessage(Protocol):
    @property
    def role(self) -> str: ...

    @property
    def content(self) -> str: ...


class TemplateError(Exception):
    """The chat template is missing, or rejects the messages. The text may quote them."""


class TooManyTokens(Exception):
    """A text is sure to have more tokens than the limit."""


class Tokenizer:
    """Safe to call from several threads. Token ids are returned packed."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        from transformers import AutoTokenizer

        self.vocab_size = checkpoint.vocab_size()
        self.fingerprint = checkpoint.tokenizer_fingerprint()
        try:
            self._hf: Any = AutoTokenizer.from_pretrained(checkpoint.folder)
            self.backend: Any = self._hf.backend_tokenizer
        except Exception as error:  # transformers raises many kinds.
            raise ConfigError(f"no usable tokenizer in {checkpoint.folder}: {error}") from error
        self.backend.no_truncation()
        self.backend.no_padding()

        probe = self.backend.encode("a")
        first = probe.special_tokens_mask.index(0) if 0 in probe.special_tokens_mask else None
        if first is None:
            raise ConfigError(f"no usable tokenizer in {checkpoint.folder}: it has no vocabulary")
        self._opening = pack_tokens(probe.ids[:first])  # BOS, for a tokenizer that adds one
        self.letter_ids: list[int] = self.backend.encode("a", add_special_tokens=False).ids
        self.eos_ids = _eos_ids(checkpoint, self._hf.eos_token_id)
        added = self.backend.get_added_tokens_decoder()
        self._cut_points = _cut_points(list(added.values()))
        vocabulary = self.backend.get_vocab()
        self.longest_token_chars = max(map(len, vocabulary))
        # Decoding judges a run of byte tokens as a whole, and skips special tokens inside it.
        self.undecided_ids = frozenset(
            [i for token, i in vocabulary.items() if _BYTE_TOKEN.fullmatch(token)]
            + [i for i, token in added.items() if token.special]
        )

    def render(self, messages: Iterable[ChatMessage], *, for_answer: bool) -> str:
        """Applies the chat template, which adds BOS itself where the model wants one."""
        if not self._hf.chat_template:
            raise TemplateError("this model has no chat template; send a prompt")
        chat = [{"role": message.role, "content": message.content} for message in messages]
        try:
            return str(
                self._hf.apply_chat_template(chat, tokenize=False, add_generation_prompt=for_answer)
            )
        except Exception as error:  # A template is a program, and can raise anything.
            reason = str(error)[:_MAX_QUOTED_CHARS]
            raise TemplateError(f"the chat template rejects them: {reason}") from None

    def split(self, text: str, limit: int = NO_LIMIT) -> list[str]:
        """Cuts `text` where encoding the pieces apart provably gives the same tokens."""
        markers = self._cut_points.finditer(text) if self._cut_points else ()
        cuts = [marker.start() for marker in itertools.islice(markers, limit + 1)]
        if len(cuts) > limit:
            raise TooManyTokens
        return [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]

    def check_length(self, texts: Sequence[str], limit: int) -> None:
        """Raises TooManyTokens for texts far over the limit, at a cost in proportion to the limit.

        Encoding takes hundreds of bytes for each token, and cannot be stopped once it has begun.
        """
        whole, unchecked = "".join(texts), limit * _UNCHECKED_BYTES_PER_TOKEN
        if len(whole) <= unchecked and len(whole.encode()) <= unchecked:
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

    def encode(self, text: str) -> bytes:
        return self.encode_each([text])[0]

    def with_bos(self, tokens: bytes) -> bytes:
        """Opens a plain prompt as the tokenizer would, unless its author already has."""
        return tokens if tokens.startswith(self._opening) else self._opening + tokens

    def decode(self, token_ids: Sequence[int]) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=True))

    def token_text(self, token_id: int) -> str:
        """One token as it reads in the middle of a text, a special one included."""
        text = self.backend.decode([*self.letter_ids, token_id], skip_special_tokens=False)
        return str(text).removeprefix(self.decode(self.letter_ids))


def _eos_ids(checkpoint: Checkpoint, tokenizer_eos: int | None) -> frozenset[int]:
    ids: set[int | None] = {tokenizer_eos}
    for name in ("config.json", "generation_config.json"):
        value = checkpoint.read_json(name).get("eos_token_id")
        ids.update(value if isinstance(value, list) else [value])
    return frozenset(each for each in ids if each is not None)


def _cut_points(added: list[Any]) -> re.Pattern[str] | None:
    """Matches each added token before which the tokenizer is sure to cut the text too.

    It takes added tokens out of the raw text first, and encodes what lies between them piece by
    piece. So a cut is safe before one that ignores its left side and that no other can overlap.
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
