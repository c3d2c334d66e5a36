"""Turns a pydantic model into a command's flags, each with a PREFIXGATE_* variable."""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import typer
from pydantic import ByteSize, Field, ValidationError
from pydantic.fields import FieldInfo

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.per_model import flag_of, problem_of
from prefixgate.internal.settings.fields import INTERNAL, Options

ExtraFor = Callable[[Mapping[str, Any]], str]  # by the options, before they are checked

SnapshotTokens = Annotated[
    int | None,
    Field(
        gt=0,
        description="For a model with recurrent layers: the size of one snapshot, in tokens of KV. "
        "A worker logs it at start. A prompt then resumes only at a snapshot.",
    ),
]

_POSITIONAL: dict[str, Any] = {"positional": True}

_UNDECODED = re.compile("[\udc80-\udcff]")  # How Python passes on bytes that are not UTF-8.
_PLAIN = (str, int, float, bool, Path)
_SERVICE_MODULES = (
    *("numpy", "structlog", "prometheus_client", "grpc_health", "httptools", "uvloop"),
    "opentelemetry",
)
_SQL_MODULES = ("alembic", "psycopg", "sqlalchemy")
_WORKER_MODULES = (*_SERVICE_MODULES, "transformers", "psutil", "obstore", "cryptography")
_EXTRA_MODULES = {
    "gateway": (
        *_SERVICE_MODULES,
        *_SQL_MODULES,
        "transformers",
        "grpc_reflection",
        "jinja2",
        "msgspec",
    ),
    "cache-service": (*_SERVICE_MODULES, "redis", "obstore"),
    "worker": (*_WORKER_MODULES, "torch"),
    "vllm-worker": (*_WORKER_MODULES, "aiohttp", "llguidance", "msgspec", "zmq"),
    "plot": ("matplotlib",),
}


def flag(name: str) -> str:
    """Returns a field's flag, such as --kv-store for `kv_store`."""
    return flag_of(name.removesuffix("_"))


def variable(name: str) -> str:
    """Returns a field's environment variable, such as PREFIXGATE_KV_STORE for `kv_store`."""
    return "PREFIXGATE_" + name.removesuffix("_").upper()


def variable_of(name: str, field: FieldInfo) -> str:
    """Returns the variable of an option: the usual one, or that given to `with_variable`."""
    extra: Any = field.json_schema_extra or {}
    return str(extra.get("variable", variable(name)))


def argument(description: str) -> Any:
    """Declares a field that is given by position."""
    return Field(description=description, json_schema_extra=_POSITIONAL)


def with_variable(name: str, description: str) -> Any:
    """Declares an optional field that is read from the variable `name`, not from its usual one."""
    return Field(None, description=description, json_schema_extra={"variable": name})


def is_argument(field: FieldInfo) -> bool:
    return field.json_schema_extra == _POSITIONAL


def describe(field: FieldInfo) -> str:
    if get_origin(field.annotation) is Literal:
        return f"{field.description} One of: {', '.join(get_args(field.annotation))}."
    return field.description or ""


def require(*extras: str) -> None:
    """Raises ConfigError, saying what to install, unless the extras are there."""
    missing = [e for e in extras if not all(map(find_spec, _EXTRA_MODULES[e]))]
    if missing:
        extra = missing[0] if len(missing) == 1 else "all"
        raise ConfigError(
            f"this command needs the extra prefixgate[{extra}]. In a clone of prefixgate, run: "
            f"pip install '.[{extra}]'"
        )


def command(function: Callable[[Any], None], *extras: str | ExtraFor) -> Callable[..., None]:
    """Wraps `function(options: SomeOptions)` for typer.

    The context of the options' validators has the names of those that were typed.
    """
    model: type[Options] = get_type_hints(function)["options"]

    def run(context: typer.Context, **values: Any) -> None:
        require(*(extra if isinstance(extra, str) else extra(values) for extra in extras))
        for name, field in model.model_fields.items():
            if _is_repeated(field) and not values[name]:
                values[name] = os.environ.get(variable(name), "").strip("\r\n") or None
        given = {name: value for name, value in values.items() if value not in (None, [], ())}
        for name, value in given.items():
            if isinstance(value, str | list | tuple) and _UNDECODED.search("".join(value)):
                raise ConfigError(f"{_label(name, model)}: not UTF-8")
        sources = {name: context.get_parameter_source(name) for name in given}
        typed = {
            name for name, source in sources.items() if source and source.name == "COMMANDLINE"
        }
        try:
            options = model.model_validate(given, context=typed)
        except ValidationError as error:
            raise ConfigError("; ".join(_explain(e, model) for e in error.errors())) from None
        function(options)

    parameters = [_parameter(name, field) for name, field in model.model_fields.items()]
    kind = inspect.Parameter.KEYWORD_ONLY
    parameters.append(inspect.Parameter("context", kind, annotation=typer.Context))
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__doc__ = function.__doc__
    vars(run)["options"] = model
    return run


def options_of(wrapped: Callable[..., None]) -> type[Options]:
    """Returns the options model of a function that `command` made."""
    model: type[Options] = vars(wrapped)["options"]
    return model


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kind, text = _plain_type(field.annotation), describe(field)
    if is_argument(field):
        default = typer.Argument(..., help=text, metavar=name.upper(), show_default=False)
    elif _is_repeated(field):  # typer would split its variable at spaces, so `run` reads that.
        usual = "".join(f"; default: {value}" for value in field.default)
        text += f"  [env var: {variable(name)}, a value on each line{usual}]"
        default = typer.Option(None, flag(name), help=text, metavar="<value>", show_default=False)
    else:
        default = typer.Option(
            None if field.is_required() else field.default,
            flag(name),
            envvar=variable_of(name, field),
            help=f"{text} Required." if field.is_required() else text,
            hidden=text.startswith(INTERNAL),
        )
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)


def _is_repeated(field: FieldInfo) -> bool:
    return get_origin(field.annotation) is tuple


def _plain_type(annotation: Any) -> Any:
    """Returns the type that typer should parse. The pydantic model checks the rest."""
    if get_origin(annotation) in (list, tuple):
        return list[str]
    if get_origin(annotation) is Literal or annotation in (ByteSize, datetime):
        return str
    return annotation if annotation in _PLAIN else _plain_type(get_args(annotation)[0])


def _explain(error: Any, model: type[Options]) -> str:
    """Words a validation error for the user. It never quotes the value, which may be a secret."""
    message = problem_of(error)
    if not error["loc"]:
        return message
    name = error["loc"][0]
    if error["type"] == "missing":
        return f"{flag(name)} (or {variable(name)}) is required"
    return f"{_label(name, model)}: {message}"


def _label(name: str, model: type[Options]) -> str:
    return name.upper() if is_argument(model.model_fields[name]) else flag(name)
