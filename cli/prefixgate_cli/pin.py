"""`prefixgate pin-revisions`: records the commit that each hub model's branch is at, once.

The Helm chart runs it before each change, and gives its pods the recorded commits.
"""

import asyncio
from typing import Annotated

from pydantic import Field, StringConstraints

from prefixgate.internal.config.errors import ConfigError, first_line
from prefixgate.internal.settings.fields import Options
from prefixgate_cli.common.output import printable

_TIMEOUT_SECONDS = 30
_REMEDY = "A revision that is a whole commit hash needs no pin."

Pin = Annotated[str, StringConstraints(pattern=r"^[\w.-]+=[^@]+@.+$")]


class PinOptions(Options):
    config_map: str = Field(
        pattern=r"^[a-z0-9-]+/[a-z0-9.-]+$", description="Where to record, as NAMESPACE/NAME."
    )
    pin: tuple[Pin, ...] = Field(
        (), description="KEY=MODEL@REVISION: a branch or tag to record under KEY. May be repeated."
    )


def pin_revisions(options: PinOptions) -> None:
    """Record hub models' commits in a ConfigMap, from a Kubernetes pod. Recorded keys stay."""
    from huggingface_hub import constants

    from prefixgate.internal.runtime.kubernetes import ApiError, ConfigMap

    if constants.HF_HUB_OFFLINE:
        print("HF_HUB_OFFLINE is set, so no branch can move.")
        return
    config_map = ConfigMap(options.config_map)
    try:
        recorded = asyncio.run(config_map.read())
        commits = _with_pins(recorded, options.pin)
        if commits != recorded:
            asyncio.run(config_map.write(commits))
    except ApiError as error:
        problem = f"cannot use the ConfigMap {options.config_map}: {error}"
        raise ConfigError(f"{problem}\n{_REMEDY}") from None


def _with_pins(recorded: dict[str, str], pins: tuple[str, ...]) -> dict[str, str]:
    commits = dict(recorded)
    for pin in pins:
        key, _, source = pin.partition("=")
        if key not in commits:
            commits[key] = _commit_of(*source.split("@", 1))
        print(printable(f"{source} is pinned to {commits[key]}."))
    return commits


def _commit_of(model: str, revision: str) -> str:
    from huggingface_hub import HfApi

    try:
        commit = HfApi().model_info(model, revision=revision, timeout=_TIMEOUT_SECONDS).sha
    except Exception as error:  # The hub's errors have no common base.
        reason = first_line(error)
    else:
        if commit:
            return commit
        reason = "its answer has none"
    raise ConfigError(f"the hub gave no commit for {model}@{revision}: {reason}\n{_REMEDY}")
