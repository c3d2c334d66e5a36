"""The base class of all options, and the field types that several services use."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from prefixgate.internal.config.addresses import split_address

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
INTERNAL = "Internal."  # Starts the description of a flag that is hidden and may change.


def _check_addresses(addresses: str) -> str:
    for address in addresses.split(","):
        split_address(address)
    return addresses


def _check_credential(value: str) -> str:
    value = value.strip()  # A Secret made from a file often ends in a newline.
    if len(value) < 16 or not (value.isascii() and value.isprintable()):
        raise ValueError("must be at least 16 printable ASCII characters")
    return value


def _check_secret_name(value: str) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}/[a-z0-9][a-z0-9.-]{0,252}", value):
        raise ValueError("must be a Kubernetes Secret, as NAMESPACE/NAME")
    return value


def as_values(given: object) -> list[str]:
    """Returns the values of a repeatable option, given as a list or as a variable's text.

    A variable has one value on each line, since a folder's name may hold spaces and commas.
    """
    if isinstance(given, list | tuple):
        return [str(value) for value in given]
    lines = [] if given is None else str(given).split("\n")
    return [line.removesuffix("\r") for line in lines if line.strip()]


Repeated = Annotated[tuple[str, ...], BeforeValidator(as_values)]
Port = Annotated[int, Field(ge=0, le=65535)]
Positive = Annotated[int, Field(gt=0)]
Seconds = Annotated[float, Field(ge=0)]
Timeout = Annotated[float, Field(ge=0.001, le=1_000_000)]
Addresses = Annotated[str, AfterValidator(_check_addresses)]
Credential = Annotated[str, AfterValidator(_check_credential), Field(repr=False)]
SecretName = Annotated[str, AfterValidator(_check_secret_name)]
LogLevel = Literal["debug", "info", "warning", "error"]


class Options(BaseModel):
    """A frozen set of options. The CLI makes a flag and a variable of each field."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=()
    )


def per_model(description: str, *default: object) -> Any:
    """Declares an option that each of several models can have its own value of."""
    return Field(tuple(map(str, default)), description=f"{description} Also as MODEL=VALUE.")
