"""Finds a Hugging Face checkpoint, and reads what gateway and worker must agree on."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefixgate.internal.config.errors import ConfigError, first_line
from prefixgate.internal.config.text import decode

_TEXT_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_VOCABULARY_FILES = ["tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt"]
_HUB_FOLDER = re.compile(r"/models--([^/]+)/snapshots/[^/]+/?$")


@dataclass(frozen=True)
class Checkpoint:
    folder: Path

    @classmethod
    def find(cls, model: str, revision: str | None = None, *, weights: bool) -> "Checkpoint":
        """Returns the folder `model`, or downloads the hub model of that name."""
        if Path(model).is_dir():
            folder = Path(model)
        elif model.startswith((".", "/", "~")):
            raise ConfigError(f"model folder {model} does not exist")
        else:
            folder = _download(model, revision, weights)
        if not (folder / "config.json").is_file():
            raise ConfigError(f"{model} is not a Hugging Face checkpoint: it has no config.json")
        return cls(folder)

    def read_json(self, name: str) -> dict[str, Any]:
        """Returns the object in one of the checkpoint's files; empty if there is no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(decode(path.read_bytes(), path))) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise ConfigError(f"{path} is not a JSON object: {error}") from None

    def vocab_size(self) -> int:
        """Of the text model, in a multimodal checkpoint."""
        config = self.read_json("config.json")
        size = (_nested_text_config(config) or config).get("vocab_size")
        if size is None:
            size = self._resolved("vocab_size") or config.get("vocab_size")
        if type(size) is not int or size < 1:
            raise ConfigError(f"{self.folder} is not a text model: config.json has no vocab_size")
        return size

    def eos_ids(self) -> frozenset[int]:
        """The tokens that end an answer, by the model's and the generation's configuration."""
        name, config = "eos_token_id", self.read_json("config.json")
        of_model = [config.get(name), _nested_text_config(config).get(name)]
        stated = [
            next((value for value in of_model if value is not None), None),
            self.read_json("generation_config.json").get(name),
        ]
        values = [value for value in stated if value is not None] or [self._resolved(name)]
        ids = [each for value in values for each in (value if isinstance(value, list) else [value])]
        if odd := [each for each in ids if each is not None and type(each) is not int]:
            raise ConfigError(f"{self.folder}: {name} has {odd[0]!r}, which is not a token id")
        return frozenset(each for each in ids if each is not None and each >= 0)

    def tokenizer_fingerprint(self) -> str:
        """Equal for two checkpoints only if a token id means the same in both."""
        digest = hashlib.blake2b(digest_size=8)
        for name in _VOCABULARY_FILES:
            if (path := self.folder / name).is_file():
                digest.update(path.read_bytes())
        return digest.hexdigest()

    def _resolved(self, name: str) -> Any:
        """A setting of the text model that its family names otherwise, or leaves at its default."""
        from transformers import AutoConfig  # Slow, so the files are asked first.

        try:
            config = AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            return getattr(config.get_text_config(decoder=True), name, None)
        except Exception:  # An unknown family. transformers raises many kinds.
            return None


def canonical_source(model: str) -> str:
    """One spelling for a folder, and for a hub model and the folder that it is downloaded to."""
    # Path.is_dir would raise for another machine's path that this user may not look into.
    is_folder = os.path.isdir(model)  # noqa: PTH112
    source = os.path.realpath(model) if is_folder else model.rstrip("/")
    found = _HUB_FOLDER.search(model) or _HUB_FOLDER.search(source)
    return found[1].replace("--", "/") if found else source


def _nested_text_config(config: dict[str, Any]) -> dict[str, Any]:
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else {}


def _download(model: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's errors have no common base.
        reason = first_line(error)
        raise ConfigError(
            f"model {model} is not a folder, and could not be downloaded: {reason}"
        ) from error
