"""From a request's public fields to the one message that the worker's sampler reads."""

import random
from dataclasses import dataclass

from pydantic import BaseModel, Field, ValidationError

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate.v1.gateway_pb2 import GenerateRequest

_FILE = "generation_config.json"


@dataclass(frozen=True)
class SamplingDefaults:
    """For the fields that a request leaves unset."""

    temperature: float = 1
    top_p: float | None = None  # None keeps every token
    top_k: int = 0  # so does 0


OPENAI_DEFAULTS = SamplingDefaults()


class _GenerationConfig(BaseModel, strict=True):
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**31)  # Some write -1 for 0.


def defaults_of(checkpoint: Checkpoint) -> SamplingDefaults:
    """The model's own, and OpenAI's for what it does not state. Raises ConfigError."""
    try:
        config = _GenerationConfig.model_validate(checkpoint.read_json(_FILE))
    except ValidationError as error:
        first = error.errors()[0]
        raise ConfigError(
            f"{checkpoint.folder / _FILE}: {first['loc'][0]} is {first['input']!r}: {first['msg']}"
        ) from None
    temperature = OPENAI_DEFAULTS.temperature if config.temperature is None else config.temperature
    return SamplingDefaults(
        temperature=0 if config.do_sample is False else temperature,
        top_p=config.top_p,
        top_k=max(config.top_k or 0, 0),
    )


def sampling_for(
    request: GenerateRequest, eos_ids: frozenset[int], defaults: SamplingDefaults
) -> Sampling:
    has = request.HasField
    return Sampling(
        temperature=request.temperature if has("temperature") else defaults.temperature,
        top_p=request.top_p if has("top_p") else defaults.top_p,
        top_k=request.top_k if has("top_k") else defaults.top_k,
        # Chosen here, so that a worker which resumes the answer draws the same tokens.
        seed=request.seed if has("seed") else random.getrandbits(63),
        stop_token_ids=() if request.ignore_eos else eos_ids,
    )
