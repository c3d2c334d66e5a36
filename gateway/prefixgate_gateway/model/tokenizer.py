"""The model's tokenizer and chat template."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from prefixgate.internal.cache.hashing import pack_tokens
from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate_gateway.model.chat_template import ChatTemplate
from prefixgate_gateway.model.encoders import ChatEncoder, Encoder
from prefixgate_gateway.model.markup import find_markup
from prefixgate_gateway.model.template_probe import probe, resumes_rightly
from prefixgate_gateway.model.template_traits import find_traits
from prefixgate_gateway.model.token_bytes import token_bytes_table

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_ROUND_TRIPS = ["a a", "Two plain words", "one\ntwo", "in 2048", "café", "中", "한", "🙂"]
_NOT_TEKKEN = ["<|begin_of_text|>", "<|endoftext|>"]  # Llama 3's and Qwen's


class Tokenizer(Encoder):
    """A model's tokenizer and chat template. Safe to call from several threads.

    Token ids are returned packed.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        template_file: Path | None = None,
        template_options: Mapping[str, object] = {},
    ) -> None:
        self.vocab_size = checkpoint.vocab_size()
        self.fingerprint = checkpoint.tokenizer_fingerprint()
        loaded = _load(checkpoint)
        super().__init__(loaded.backend_tokenizer)
        self.template = ChatTemplate(checkpoint, loaded, template_file, template_options)
        self.template.can_resume &= resumes_rightly(self.template)
        self.markup = find_markup(self.template, loaded.response_template)
        self.traits = find_traits(self.template, with_tools=False)
        self.traits_with_tools = find_traits(self.template, with_tools=True)
        self.template_problems = probe(self.template, self.traits)

        letter = self.backend.encode("a")
        first = letter.special_tokens_mask.index(0)
        self._bos = pack_tokens(letter.ids[:first])  # BOS, for a tokenizer that adds one
        self.letter_ids: list[int] = self.backend.encode("a", add_special_tokens=False).ids
        self.eos_ids = checkpoint.eos_ids() | ({loaded.eos_token_id} - {None})
        added = self.backend.get_added_tokens_decoder()
        vocabulary = self.backend.get_vocab()
        self.longest_token_chars = max(map(len, vocabulary))
        self.byte_ids = frozenset(i for t, i in vocabulary.items() if _BYTE_TOKEN.fullmatch(t))
        self.added_ids: dict[str, int] = {token.content: i for i, token in added.items()}
        self.special_ids = {token.content: i for i, token in added.items() if token.special}
        self.silent_ids = frozenset(self.special_ids.values())  # They decode to no text.
        self.chat_encoder = ChatEncoder(
            self.backend,
            self.template.control.texts,
            max(vocabulary.values()) + 1,
            loaded.unk_token,
        )
        self.chat_encoder.learn_constants(self.template.sample_texts())

    def with_bos(self, tokens: bytes) -> bytes:
        """Puts BOS before a raw prompt if the tokenizer would, unless the prompt starts with it."""
        return tokens if tokens.startswith(self._bos) else self._bos + tokens

    def decode(self, token_ids: Sequence[int], *, with_special: bool = False) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=not with_special))

    @cached_property
    def token_bytes(self) -> list[bytes]:
        """Each token's bytes, by its id. Only a gateway that serves needs this table."""
        return token_bytes_table(self.backend, self.letter_ids, self.vocab_size)


def _load(checkpoint: Checkpoint) -> Any:
    """Returns transformers' tokenizer, once sample texts survive a round trip.

    Raises ConfigError.
    """
    from transformers import AutoTokenizer, TokenizersBackend

    try:
        loaded = _load_as(AutoTokenizer, checkpoint)
        fault = _round_trip_fault(loaded)
        # The class that a checkpoint names replaces parts of tokenizer.json, and may be wrong.
        if fault and (checkpoint.folder / "tokenizer.json").is_file():
            loaded = _load_as(TokenizersBackend, checkpoint)
            fault = _round_trip_fault(loaded)
    except Exception as error:  # transformers raises many kinds.
        raise ConfigError(f"no usable tokenizer in {checkpoint.folder}: {error}") from error
    if fault:
        raise ConfigError(f"no usable tokenizer in {checkpoint.folder}: {fault}")
    return loaded


def _load_as(loader: Any, checkpoint: Checkpoint) -> Any:
    options = {"local_files_only": True, "trust_remote_code": False}
    loaded = loader.from_pretrained(checkpoint.folder, fix_mistral_regex=False, **options)
    if _is_uncorrected_tekken(checkpoint, loaded.backend_tokenizer):
        loaded = loader.from_pretrained(checkpoint.folder, fix_mistral_regex=True, **options)
    loaded.backend_tokenizer.no_truncation()
    loaded.backend_tokenizer.no_padding()
    return loaded


def _is_uncorrected_tekken(checkpoint: Checkpoint, backend: Any) -> bool:
    """Tells whether this is Mistral's Tekken tokenizer, with its wrong pattern for splitting words.

    transformers marks the tokenizers that it would correct. They are all the large ones beside a
    Mistral model or a model of no stated type, and the correction would damage any that is not
    Tekken.
    """
    if not hasattr(backend, "fix_mistral_regex"):
        return False

    def has(token: str) -> bool:
        return backend.token_to_id(token) is not None

    is_byte_level = type(backend.decoder).__name__ == "ByteLevel"
    is_mistral = "model_type" in checkpoint.read_json("config.json")
    return is_byte_level and (has("[INST]") or (is_mistral and not any(map(has, _NOT_TEKKEN))))


def _round_trip_fault(loaded: Any) -> str:
    """Returns how the tokenizer loses text in a round trip, or "" if it loses none.

    A tokenizer may normalise text, and may encode rarer characters as unknown.
    """
    backend = loaded.backend_tokenizer
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        return "it has no vocabulary"
    for text in _ROUND_TRIPS:
        try:
            ids = backend.encode(text, add_special_tokens=False).ids
        except Exception as error:  # tokenizers has no class of its own.
            return f"it cannot encode {text!r}: {error}"
        if loaded.unk_token_id in ids and text != _ROUND_TRIPS[0]:
            continue
        if _words(back := backend.decode(ids)) != _words(text):
            return f"it loses text in a round trip: {text!r} comes back as {back!r}"
    return ""


def _words(text: str) -> list[str]:
    """Returns the text's words, without what a normaliser may change: case, accents and spacing."""
    chars = unicodedata.normalize("NFKD", text.casefold())
    return "".join(char for char in chars if not unicodedata.combining(char)).split()
