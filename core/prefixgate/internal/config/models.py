"""What a gateway is to serve, from its repeated options. Bad ones raise ValueError."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NoReturn

from pydantic import BaseModel, Field, FilePath

from prefixgate.internal.config.per_model import ModelList

DEFAULT_BLOCK_SIZE = 16

BlockSize = Annotated[int, Field(ge=1, le=2**20)]
Repeated = Mapping[str, Sequence[str]]  # options, by the name of their field


@dataclass(frozen=True)
class ModelSpec:
    name: str
    source: str  # its --model
    aliases: tuple[str, ...]
    template_options: Mapping[str, object]
    revision: str | None
    block_size: int
    chat_template: Path | None
    sampling_defaults: Literal["openai", "model"]


class _OwnOptions(BaseModel):
    revision: str | None = None
    block_size: BlockSize = DEFAULT_BLOCK_SIZE
    chat_template: FilePath | None = None
    sampling_defaults: Literal["openai", "model"] = "openai"


def model_list(options: Repeated) -> ModelList:
    sources = options["model"]
    if not sources or not all(sources):
        raise ValueError("--model: must not be empty")
    # A flag that is only said again, as by a wrapper script, is not a second model.
    if all(len(set(options[field])) <= 1 for field in ("model", "model_name", "revision")):
        sources = sources[:1]
    return ModelList(sources, options["model_name"])


def model_specs(options: Repeated) -> list[ModelSpec]:
    models = model_list(options)
    own = models.read(_OwnOptions, options)
    aliases = _aliases(models, options["model_alias"])
    variables = _template_options(models, options["template_option"])
    return [
        ModelSpec(
            name,
            models.sources[i],
            tuple(alias for alias, target in aliases.items() if target == i),
            variables[i],
            **dict(own[i]),
        )
        for i, name in enumerate(models.names)
    ]


def _aliases(models: ModelList, values: Sequence[str]) -> dict[str, int]:
    flag = "--model-alias"
    aliases: dict[str, int] = {}
    for value in values:
        alias, _, target = value.partition("=")
        if not alias or not target:
            raise ValueError(f"{flag}: {value!r} is not NAME=MODEL")
        if not (found := models.find(target)):
            raise models.unknown(flag, target)
        if len(found) > 1:
            raise ValueError(f"{flag}: several models are {target!r}; use the name of one")
        if alias in models.names:
            raise ValueError(f"{flag}: {alias!r} is already the name of a model")
        if aliases.setdefault(alias, found[0]) != found[0]:
            raise ValueError(f"{flag}: {alias!r} is given for two models")
    return aliases


def _template_options(models: ModelList, values: Sequence[str]) -> list[dict[str, object]]:
    flag = "--template-option"
    common: dict[str, object] = {}
    own: list[dict[str, object]] = [{} for _ in models.names]
    for value in values:
        named, rest = models.split(value, ":")
        key, equals, text = rest.partition("=")
        if ":" in key:
            raise models.unknown(flag, value.partition("=")[0].rpartition(":")[0])
        if not equals or not key.isidentifier():
            raise ValueError(f"{flag}: {value!r} is not KEY=VALUE or MODEL:KEY=VALUE")
        for variables in [own[i] for i in named] or [common]:
            variables[key] = _json_or_text(text)
    return [common | variables for variables in own]


def _json_or_text(text: str) -> object:
    def not_json(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=not_json)
    except (ValueError, RecursionError):
        return text
