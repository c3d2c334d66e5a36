"""What the client takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict


class Input(TypedDict, total=False):
    """Give `messages` or `token_ids` in place of a prompt."""

    messages: Sequence[Mapping[str, str]] | None
    token_ids: Sequence[int] | None
    model: str | None
    """A name or alias from `models()`. By default, the first."""
    cache_scope: str | None


class GenerateOptions(Input, total=False):
    """The fields of prefixgate.v1.GenerateRequest. None is the same as leaving one out."""

    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: bool
    bypass_cache: bool


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    """The part of `prompt_tokens` that was not computed."""
    completion_tokens: int


@dataclass(frozen=True)
class Chunk:
    """What is new in a stream. The fields that may be None are set in the last chunk only."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    request_id: str
    finish_reason: str | None
    worker_id: str | None
    usage: Usage | None
    miss_reason: str | None


@dataclass(frozen=True)
class Completion:
    """A whole answer."""

    text: str
    token_ids: list[int]
    logprobs: list[float]
    request_id: str
    finish_reason: str
    """Either "stop" or "length"."""
    worker_id: str
    usage: Usage
    miss_reason: str
    """A prefixgate.v1.MissReason in lower case, such as "none" or "early_divergence"."""


@dataclass(frozen=True)
class Warmed:
    warmed_tokens: int
    """The input's whole blocks, which are now cached."""
    worker_id: str
    usage: Usage


@dataclass(frozen=True)
class Model:
    """See prefixgate.v1.Model."""

    id: str
    context_tokens: int
    """0 while the model has no worker."""
    block_size: int
    alias_of: str | None


@dataclass(frozen=True)
class ModelCacheStatus:
    """One model's part of a CacheStatus."""

    model: str
    held_tokens: int
    pinned_tokens: int
    share_tokens: int
    reserved_tokens: int
    prompt_tokens: int
    cached_tokens: int
    missing_workers: int


@dataclass(frozen=True)
class CacheStatus:
    """See prefixgate.v1.CacheStatus."""

    tenant: str
    held_tokens: int
    pinned_tokens: int
    share_tokens: int
    reserved_tokens: int
    prompt_tokens: int
    cached_tokens: int
    missing_workers: int = 0
    """Workers that did not answer in time. Above 0, the other figures lack their part."""
    models: tuple[ModelCacheStatus, ...] = ()
