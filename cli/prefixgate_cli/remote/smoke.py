"""`prefixgate smoke-test`."""

import secrets
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import grpc
from pydantic import Field

from prefixgate import Client, Completion, Error, Model
from prefixgate.internal.config.errors import ConfigError
from prefixgate_cli.common.output import printable
from prefixgate_cli.remote.options import RemoteOptions

Result = TypeVar("Result")

_TIMEOUT_SECONDS = 120
_RETRY_SECONDS = 1.0
_BLOCKS = 3  # A vLLM that speculates computes the last cached block again.


class SmokeTestOptions(RemoteOptions):
    request_model: tuple[str, ...] = Field(
        (), description="A served model's name or alias. May be repeated. By default, every model."
    )
    wait_seconds: float = Field(
        0,
        ge=0,
        description="How long to wait for a gateway, a model or a purge that is unavailable.",
    )
    skip_purge: bool = Field(
        False, description="Leave the prompts in the cache, for workers that cannot erase."
    )


def smoke_test(options: SmokeTestOptions) -> None:
    """Send a prompt twice to each model, and fail unless the second hits the cache.

    The prompts go to a new cache scope, which is purged afterwards.
    """
    scope = f"smoke-test-{secrets.token_hex(8)}"
    deadline = time.monotonic() + options.wait_seconds
    with options.client() as client:
        served = _when_available(lambda: client.models(timeout=_TIMEOUT_SECONDS), deadline)
        models = _chosen(served, options.request_model)
        problems = [problem for each in models if (problem := _try(client, each, scope, deadline))]
        if not options.skip_purge:
            try:
                # After a rollout, a purge is unavailable until the old workers have left DNS.
                purge = partial(client.purge, scope, timeout=_TIMEOUT_SECONDS)
                print(f"Purged {_when_available(purge, deadline)} tokens.")
            except Error as error:
                problems.append(f"the purge failed: {error}")
    if problems:
        raise ConfigError("\n".join(problems))


def _chosen(served: list[Model], names: tuple[str, ...]) -> list[str]:
    """Returns the models that `names` mean, each once, or else all of them."""
    targets = {model.id: model.alias_of or model.id for model in served}
    if unknown := [name for name in names if name not in targets]:
        raise ConfigError(f"the gateway serves {', '.join(targets)}, and not {unknown[0]}")
    return list(dict.fromkeys(targets[name] for name in names or targets))


def _try(client: Client, model: str, scope: str, deadline: float) -> str | None:
    """Sends one model a prompt twice. Returns the problem, if there is one."""

    def send() -> Completion:
        prompt = _prompt_for(client, model)
        return client.generate(
            prompt, model=model, max_tokens=1, cache_scope=scope, timeout=_TIMEOUT_SECONDS
        )

    try:
        _when_available(send, deadline)
        second = send()
    except Error as error:
        return f"{model}: {error}"
    usage = second.usage
    if not usage.cached_tokens:
        return f"{model}: the second request missed the cache ({second.miss_reason})"
    print(f"{printable(model)}: {usage.cached_tokens} of {usage.prompt_tokens} tokens hit.")
    return None


def _prompt_for(client: Client, name: str) -> str:
    """Returns a text of a few blocks. A model's sizes are known only while it has a worker."""
    for model in client.models(timeout=_TIMEOUT_SECONDS):
        if model.id == name and model.context_tokens:
            # A word is one or two tokens.
            return " a" * min(_BLOCKS * model.block_size + 1, model.context_tokens // 2 - 2)
    raise Error(grpc.StatusCode.UNAVAILABLE, "the model has no worker")


def _when_available(call: Callable[[], Result], deadline: float) -> Result:
    """Repeats a call while it gets UNAVAILABLE, until `deadline`."""
    while True:
        try:
            return call()
        except Error as error:
            if error.code != grpc.StatusCode.UNAVAILABLE or time.monotonic() >= deadline:
                raise
        time.sleep(_RETRY_SECONDS)
