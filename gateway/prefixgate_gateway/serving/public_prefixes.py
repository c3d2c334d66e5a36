"""Renders the tenants file's public prefixes for each model, and reports those that are empty."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field

import structlog

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.tenants import PublicPrefix
from prefixgate.internal.runtime.log_events import LogEvent
from prefixgate.internal.v1.worker_pb2 import CAPABILITY_PUBLIC_PREFIXES
from prefixgate_gateway.fleet.capabilities import PLUGIN_ADVICE
from prefixgate_gateway.serving.served_model import ServedModel, ServedModels
from prefixgate_gateway.telemetry.metrics import GatewayMetrics

_RENDER_AGAIN_SECONDS = 10
_NO_BLOCK = "less than one block of it is sure to start a chat that begins with these messages"
_NO_HOLDER = (
    f"no serving worker can share it, so each tenant computes it for itself. {PLUGIN_ADVICE}"
)

log = structlog.get_logger()


@dataclass
class Rendering:
    """The prefixes on one model, by name."""

    tokens: dict[str, bytes] = field(default_factory=dict)  # empty for one that caches nothing
    rejections: dict[str, str] = field(default_factory=dict)  # by the chat template


Renderings = dict[ServedModel, Rendering]


class PublicPrefixes:
    def __init__(
        self, models: ServedModels, metrics: GatewayMetrics, prefixes: Sequence[PublicPrefix]
    ) -> None:
        """Raises ConfigError for a prefix that every model rejects."""
        self._models = models
        self._metrics = metrics
        self._empty: dict[ServedModel, set[str]] = {model: set() for model in models}
        self._declare(prefixes, _checked(self._render(prefixes)))
        for model in models:
            model.fleet.on_serving_changed.append(self._report_empty)

    async def replace(self, prefixes: Sequence[PublicPrefix]) -> None:
        """Makes `prefixes` the public ones. Raises ConfigError if every model rejects one."""
        self._declare(prefixes, _checked(await asyncio.to_thread(self._render, prefixes)))

    async def keep_current(self) -> None:
        """Renders the prefixes again now and then, since some templates print today's date."""
        while True:
            await asyncio.sleep(_RENDER_AGAIN_SECONDS)
            prefixes = self._prefixes
            renderings = await asyncio.to_thread(self._render, prefixes)
            if prefixes is self._prefixes:
                self._declare(prefixes, renderings)

    def _render(self, prefixes: Sequence[PublicPrefix]) -> Renderings:
        """Tokenises each prefix for each model. Safe on any thread."""
        renderings = {model: Rendering() for model in self._models}
        for model, rendering in renderings.items():
            for prefix in prefixes:
                try:
                    rendering.tokens |= model.prompts.public_tokens([prefix])
                except ConfigError as error:
                    rendering.tokens[prefix.name] = b""
                    rendering.rejections[prefix.name] = str(error)
        return renderings

    def _declare(self, prefixes: Sequence[PublicPrefix], renderings: Renderings) -> None:
        """Asks each model's workers to hold the prefixes."""
        self._prefixes, self._renderings = prefixes, renderings
        for model, rendering in renderings.items():
            model.fleet.declare_public([tokens for tokens in rendering.tokens.values() if tokens])
        self._report_empty()

    def _report_empty(self) -> None:
        """Counts the prefixes that cache nothing on a model, and logs each one once."""
        for model, rendering in self._renderings.items():
            fleet = model.fleet
            is_unheld = fleet.serving and not fleet.workers_with({CAPABILITY_PUBLIC_PREFIXES})
            empty = {name for name, tokens in rendering.tokens.items() if is_unheld or not tokens}
            for name in sorted(empty - self._empty[model]):
                cause = _NO_HOLDER if rendering.tokens[name] else _NO_BLOCK
                problem = rendering.rejections.get(name, f"public prefix {name!r}: {cause}")
                log.warning(
                    LogEvent.PUBLIC_PREFIX_EMPTY, model=model.name, prefix=name, error=problem
                )
            self._empty[model] = empty
            self._metrics.empty_public_prefixes.labels(model.name).set(len(empty))


def _checked(renderings: Renderings) -> Renderings:
    """Returns `renderings`. Raises ConfigError for a prefix that every model rejects."""
    first, *others = renderings.values()
    for name, problem in first.rejections.items():
        if all(name in other.rejections for other in others):
            raise ConfigError(problem)
    return renderings
