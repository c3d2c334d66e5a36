"""The models that this gateway serves, each with all that a request for it passes through."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import structlog

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.models import ModelSpec
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime.log_events import LogEvent
from prefixgate_gateway.answer import sampling
from prefixgate_gateway.answer.parser import AnswerParserFactory
from prefixgate_gateway.answer.sampling import SamplingDefaults
from prefixgate_gateway.fleet.dispatch import Dispatcher
from prefixgate_gateway.fleet.model_fleet import ModelFleet
from prefixgate_gateway.model.tokenizer import Tokenizer
from prefixgate_gateway.prompt.builder import PromptBuilder
from prefixgate_gateway.request import shape
from prefixgate_gateway.tenants.caller import Caller

log = structlog.get_logger()


class LoadedModel(NamedTuple):
    """What a gateway reads of a checkpoint."""

    spec: ModelSpec
    tokenizer: Tokenizer
    sampling_defaults: SamplingDefaults


def load_model(spec: ModelSpec) -> LoadedModel:
    """Loads a checkpoint's tokenizer and template, downloading if need be. Raises ConfigError."""
    checkpoint = Checkpoint.find(spec.source, spec.revision, weights=False)
    tokenizer = Tokenizer(checkpoint, spec.chat_template, spec.template_options)
    _ = tokenizer.token_bytes  # It is built now, so that no request waits for it.
    for each in tokenizer.template_problems:
        log.warning(
            LogEvent.CHAT_TEMPLATE_PROBLEM, model=spec.name, cause=each.cause, error=each.message
        )
    for warning in tokenizer.template.option_warnings:
        log.warning(LogEvent.TEMPLATE_OPTION_UNUSED, model=spec.name, error=warning)
    if not tokenizer.template.exists:
        log.info(LogEvent.NO_CHAT_TEMPLATE, model=spec.name)
    if spec.sampling_defaults == "model":
        return LoadedModel(spec, tokenizer, sampling.defaults_of(checkpoint))
    return LoadedModel(spec, tokenizer, sampling.OPENAI_DEFAULTS)


@dataclass(frozen=True, eq=False)
class ServedModel:
    name: str
    aliases: tuple[str, ...]
    tokenizer: Tokenizer  # with the chat template
    sampling_defaults: SamplingDefaults
    prompts: PromptBuilder
    parser_factory: AnswerParserFactory
    fleet: ModelFleet
    dispatcher: Dispatcher

    def context_tokens(self) -> int:
        """Returns the most tokens that a request may hold. Raises Refusal if no worker serves."""
        if not self.fleet.serving:
            raise self.fleet.no_worker()
        return self.fleet.context_tokens


class ServedModels:
    def __init__(self, models: Sequence[ServedModel]) -> None:
        self._models = models
        self.by_id = {model.name: model for model in models}  # the names, and then the aliases
        self.by_id |= {alias: model for model in models for alias in model.aliases}
        self._subsets = lru_cache(1024)(self._subset)

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._models)

    def of(self, caller: Caller) -> "ServedModels":
        """Returns the models that a caller may use. Answer it from these alone.

        Each reply is then the same as from a deployment that lacks the other models.
        """
        return self._subsets(caller.models)

    @property
    def max_values(self) -> int:
        """The most values that a body may hold. A body is counted before its model is known."""
        return shape.max_values(max((m.fleet.context_tokens for m in self._models), default=0))

    def find(self, name: str) -> ServedModel:
        """Returns the model with this name or alias, or the first for "". Raises Refusal."""
        if not name and self._models:
            return self._models[0]
        if name not in self.by_id:
            message = f"unknown model; this deployment serves {', '.join(self.by_id) or 'none'}"
            raise Refusal(Kind.NOT_FOUND, message)
        return self.by_id[name]

    def _subset(self, names: frozenset[str]) -> "ServedModels":
        return ServedModels([model for model in self._models if model.name in names])
