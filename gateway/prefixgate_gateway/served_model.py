"""The models that this gateway serves, each with all that a request for it passes through."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import grpc

from prefixgate.internal.rpc.calls import Refusal
from prefixgate_gateway.dispatch import Dispatcher
from prefixgate_gateway.fleet import Fleet
from prefixgate_gateway.prompts import Prompts
from prefixgate_gateway.tokenizer import Tokenizer


@dataclass(frozen=True, eq=False)
class ServedModel:
    name: str
    tokenizer: Tokenizer  # with the chat template
    prompts: Prompts
    fleet: Fleet
    dispatcher: Dispatcher

    def context_tokens(self) -> int:
        """The most that one request may hold. Raises Refusal if no worker is there to say."""
        if not self.fleet.serving:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, self.fleet.why_none_serve())
        return self.fleet.context_tokens


class ServedModels:
    def __init__(self, models: Iterable[ServedModel]) -> None:
        self._by_name = {model.name: model for model in models}

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(self._by_name.values())

    def find(self, name: str) -> ServedModel:
        """The first answers a request that names none. Raises Refusal."""
        if not name:
            return next(iter(self))
        if name not in self._by_name:
            message = f"unknown model; this deployment serves {', '.join(self._by_name)}"
            raise Refusal(grpc.StatusCode.NOT_FOUND, message)
        return self._by_name[name]
