"""The tenants file: who may call, on what plan, at what prices, and which text is public.

Every released form of this file must go on loading; tests/core/config/released has samples.
"""

import asyncio
import contextlib
import gc
import hashlib
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PrivateAttr,
    StringConstraints,
    ValidationError,
)
from pydantic_core import ErrorDetails

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.full_names import FILE_ID_PATTERN, NAME_PATTERN, full_name
from prefixgate.internal.config.money import PRICE_DECIMALS
from prefixgate.internal.config.per_model import problem_of
from prefixgate.internal.config.quotas import KeyQuota, Quota, QuotaChanges
from prefixgate.internal.config.text import decode
from prefixgate.internal.config.yaml_file import Document, KeyPath
from prefixgate.quotas import ModelName

NAME_RULE = "must be 1 to 63 lower-case letters, digits and hyphens, not starting with a hyphen"
_ID_RULE = "must be the letter f and 16 hex digits, in lower case, as `tenant add` writes it"
POLL_SECONDS = 0.5
MAX_LABEL_CHARS = 128
_API_KEY = re.compile(r"pg-[0-9a-f]{48}")  # Messages are logged, and a key may have been pasted.
_A_LIST = "must be a list, in brackets or with a hyphen before each item"
_AN_AMOUNT = "must be a plain number with a decimal point, as in 0.25"
_PROBLEMS = {  # by Pydantic's type of error
    "extra_forbidden": "unknown key",
    "missing": "missing",
    "model_type": "must be a mapping",
    "dict_type": "must be a mapping",
    "list_type": _A_LIST,
    "sequence_str": _A_LIST,
    "is_instance_of": _A_LIST,
    "too_short": "must not be empty",
    "string_too_short": "must not be empty",
    "int_parsing": "must be a whole number without separators, as in 40000",
    "decimal_parsing": _AN_AMOUNT,
    "decimal_type": _AN_AMOUNT,
    "decimal_max_places": "may have at most {decimal_places} decimals",
    "string_pattern_mismatch": "must be the SHA-256 of the API key, as 64 hex digits",
}

Content = bytes | str  # A tenants file's bytes, or why they cannot be read.
Name = Annotated[str, StringConstraints(pattern=NAME_PATTERN)]
PlanName = Annotated[str, StringConstraints(min_length=1, max_length=MAX_LABEL_CHARS)]
_Rate = Annotated[Decimal, Field(ge=0, le=10**8, decimal_places=PRICE_DECIMALS)]
_BlankIsEmptyList = BeforeValidator(lambda value: [] if value is None else value)
_BlankIsEmptyMapping = BeforeValidator(lambda value: {} if value is None else value)


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Key(_Section):
    id: Annotated[str, StringConstraints(min_length=1)] = Field(
        description="A name for the key, by which you revoke it. The ledger records it."
    )
    sha256: Annotated[
        str, StringConstraints(strip_whitespace=True, to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")
    ] = Field(description="The SHA-256 of the key, as 64 hex digits.")


class TenantKey(KeyQuota, Key):
    label: Annotated[str, StringConstraints(max_length=MAX_LABEL_CHARS)] | None = Field(
        None, description="What the key is for, such as `staging`."
    )


class Tenant(Quota):
    id: Annotated[str, StringConstraints(pattern=f"^{FILE_ID_PATTERN}$")] | None = Field(
        None,
        description="The letter f and 16 hex digits. It keeps the tenant apart from an earlier "
        "tenant of the same name. `tenant add` writes a random id.",
    )
    plan: PlanName | None = Field(
        None, description="The plan that supplies the quotas which the tenant does not set."
    )
    keys: Annotated[list[TenantKey], _BlankIsEmptyList] = Field(
        description="A list of its API keys."
    )


class Price(_Section):
    input: _Rate = Field(description="For a million input tokens that were computed.")
    cached_input: _Rate | None = Field(
        None, description="For a million cached input tokens. By default, the price of `input`."
    )
    output: _Rate = Field(description="For a million output tokens.")


class Message(_Section):
    role: Annotated[str, StringConstraints(min_length=1)] = Field(
        description="The message's role, such as `system`."
    )
    content: str = Field(description="The message's text.")


class PublicPrefix(_Section):
    name: Annotated[str, StringConstraints(min_length=1)] = Field(
        description="What logs call the prefix."
    )
    messages: list[Message] = Field(min_length=1, description="The messages that start a chat.")


@dataclass(frozen=True)
class _Origin:
    """Where a file was read from, and its text. Neither makes two files unequal."""

    source: object = field(default="the tenants file", compare=False)
    text: str = field(default="", compare=False, repr=False)


class Tenants(_Section):
    tenants: Annotated[dict[Name, Tenant], _BlankIsEmptyMapping] = Field(
        description="The tenants, by name."
    )
    admin_keys: Annotated[list[Key], _BlankIsEmptyList] = Field(
        [], description="A list of the keys that may manage tenants."
    )
    public_prefixes: Annotated[list[PublicPrefix], _BlankIsEmptyList] = Field(
        [], description="A list of the prefixes whose cache all tenants share."
    )
    plans: Annotated[
        dict[PlanName, Annotated[Quota, _BlankIsEmptyMapping]], _BlankIsEmptyMapping
    ] = Field({}, description="The plans, by name. Each holds any of the quotas.")
    prices: Annotated[dict[ModelName, Price], _BlankIsEmptyMapping] = Field(
        {}, description="Each model's price, by the model's name."
    )
    private_models: Annotated[list[ModelName], _BlankIsEmptyList] = Field(
        [], description="A list of the models that are only for tenants whose `models` name them."
    )
    _origin: _Origin = PrivateAttr(_Origin())

    def error_at(self, key_path: KeyPath, problem: str) -> ConfigError:
        """Returns the error for a mistake that is found after parsing, with its file and line."""
        source, text = self._origin.source, self._origin.text
        return _error(source, f"{Document(text).describe(key_path)}: {problem}")

    def by_full_name(self) -> dict[str, Tenant]:
        """Returns the tenants with the quotas in force, those of their plans included."""
        return {full_name(name, tenant.id): tenant for name, tenant in self.in_force.items()}

    @cached_property
    def in_force(self) -> dict[str, Tenant]:
        """The tenants by name, each with the quotas of its plan filled in."""
        return {
            name: tenant.on_plan(self.plans.get(tenant.plan or ""))
            for name, tenant in self.tenants.items()
        }

    def budgets(self) -> Iterator[tuple[KeyPath, Quota, KeyQuota | None]]:
        """Yields each budget of a plan, a tenant or a key.

        Each comes as the path where it is set, the quotas in force there, and the key's own quotas.
        """
        for name, plan in self.plans.items():
            if plan.monthly_budget is not None:
                yield ("plans", name, "monthly_budget"), plan, None
        for name, tenant in self.in_force.items():
            if tenant.monthly_budget is not None:
                is_own = self.tenants[name].monthly_budget is not None
                owner = ("tenants", name) if is_own else ("plans", tenant.plan or "")
                yield (*owner, "monthly_budget"), tenant, None
            for i, key in enumerate(tenant.keys):
                if key.monthly_budget is not None:
                    yield ("tenants", name, "keys", i, "monthly_budget"), tenant, key


class _DocumentWithBlanks(Document):
    """Also notes the keys that have no value at all, which YAML reads as null."""

    def __init__(self, text: str) -> None:
        self.blanks: list[KeyPath] = []
        super().__init__(text)

    def _convert_mapping(self, node: Any, key_path: KeyPath) -> dict[str, Any]:
        self.blanks += [(*key_path, key.value) for key, value in node.value if value.value == ""]
        return super()._convert_mapping(node, key_path)


def new_api_key() -> str:
    return f"pg-{secrets.token_hex(24)}"


def key_digest(api_key: str) -> str:
    return hashlib.sha256(api_key.encode(errors="replace")).hexdigest()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Collections would go over a large file's nodes again and again, holding the GIL."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


@_collector_paused()
def parse(content: bytes, source: object) -> Tenants:
    """Raises ConfigError, naming `source` and the line, for anything but a wholly valid file."""
    text = decode(content, source)
    try:
        document = _DocumentWithBlanks(text)
        if document.value is None:
            raise ConfigError("the file is empty; for no tenants, write `tenants: {}`")
        try:
            tenants = Tenants.model_validate(document.value)
        except ValidationError as error:
            problems = [_explain(detail, document) for detail in error.errors()[:5]]
        else:
            checks = _conflicts, _unclear_blanks, _unusable_terms
            problems = [problem for check in checks for problem in check(tenants, document)]
        if problems:
            raise ConfigError("; ".join([*dict.fromkeys(problems)][:5]))
    except ConfigError as error:
        raise _error(source, str(error)) from None
    tenants._origin = _Origin(source, text)
    return tenants


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the tenants file {path}: {error.strerror}") from None


class TenantsFile:
    """The last good version of a tenants file. A bad file at start raises ConfigError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._source = str(path)  # What error messages name.
        self._content = read(path)
        self._handled: Content = self._content
        self.current = parse(self._content, path)

    async def catch_up(self) -> None:
        """Updates `current` from a source that is ahead of the file. A plain file has none."""

    async def edits(self) -> AsyncIterator[Tenants | ConfigError]:
        """Yields each new version, or what is wrong with it."""
        async for content in self._contents():
            if content != self._handled:
                self._handled = content
                yield await self._load(content)

    async def follow(
        self,
        apply: Callable[[QuotaChanges], Awaitable[None]],
        reject: Callable[[ConfigError], object],
    ) -> None:
        """For a service that needs only the quotas."""
        before = self.current.by_full_name()
        async for edit in self.edits():
            if isinstance(edit, ConfigError):
                reject(edit)
            else:
                after = edit.by_full_name()
                await apply(dict.fromkeys(before) | after)
                before = after

    async def _contents(self) -> AsyncIterator[Content]:
        """Yields each new content of the file.

        Content is compared, as Kubernetes swaps the file under a symlink. It must hold for two
        polls, because half of a file that is being saved can be valid, and would purge tenants.
        """
        settled: Content = self._content
        previous = settled
        while True:
            await asyncio.sleep(POLL_SECONDS)
            seen = await asyncio.to_thread(self._content_or_problem)
            if seen == previous and seen != settled:
                settled = seen
                yield seen
            previous = seen

    def _content_or_problem(self) -> Content:
        try:
            return read(self._path)
        except ConfigError as error:
            return str(error)

    async def _load(self, seen: Content) -> Tenants | ConfigError:
        if isinstance(seen, str):
            return ConfigError(seen)
        try:
            self.current = await asyncio.to_thread(parse, seen, self._source)
        except ConfigError as error:
            return error
        return self.current


def _error(source: object, problem: str) -> ConfigError:
    return ConfigError(f"{source}: {_API_KEY.sub('(an API key)', problem)}")


def _explain(detail: ErrorDetails, document: Document) -> str:
    key_path = detail["loc"]
    if key_path[-1:] == ("[key]",) and key_path[0] == "tenants":
        return f"{document.describe(key_path[:-1])}: a tenant's name {NAME_RULE}"
    if key_path[:1] == ("tenants",) and key_path[2:] == ("id",):
        return f"{document.describe(key_path)}: {_ID_RULE}"
    if detail["type"] == "extra_forbidden" and str(key_path[-1]).isdigit() and key_path[1:]:
        problem = "a comma ends a value here; write numbers as in 0.25 and 40000"
        key_path = key_path[:-1]
    elif wording := _PROBLEMS.get(detail["type"]):
        problem = wording.format_map(detail.get("ctx", {}))
    else:
        problem = problem_of(detail)
    return f"{document.describe(key_path)}: {problem}"


def _unclear_blanks(file: Tenants, document: _DocumentWithBlanks) -> Iterator[str]:
    """Yields each blank value that would free a tenant from a plan, or from one of its limits.

    Its author may have meant the plan's value, or a template may have left a variable unset.
    """
    for key_path in document.blanks:
        match key_path:
            case "tenants", str(), "plan":
                yield f"{document.describe(key_path)}: is blank; name a plan, or remove it"
            case "tenants", str(name), str(quota) if name in file.tenants:
                plan = file.plans.get(file.tenants[name].plan or "")
                if plan and plan.given().get(quota) is not None:
                    yield (
                        f"{document.describe(key_path)}: is blank; remove it to take the plan's "
                        "value, or write null for no limit"
                    )


def _conflicts(tenants: Tenants, document: Document) -> Iterator[str]:
    first_use: dict[Any, KeyPath] = {}

    def repeated(value: Any, key_path: KeyPath) -> Iterator[str]:
        if (first := first_use.setdefault(value, key_path)) != key_path:
            yield f"{document.describe(key_path)}: repeats {document.describe(first)}"

    owners: dict[KeyPath, Sequence[Key]] = {("admin_keys",): tenants.admin_keys}
    for name, tenant in tenants.tenants.items():
        owners["tenants", name, "keys"] = tenant.keys
        if tenant.id:
            yield from repeated(tenant.id, ("tenants", name, "id"))
    for owner, keys in owners.items():
        for i, key in enumerate(keys):
            yield from repeated(key.sha256, (*owner, i, "sha256"))
            yield from repeated((owner, key.id), (*owner, i, "id"))
    for i, prefix in enumerate(tenants.public_prefixes):
        yield from repeated(("prefix", prefix.name), ("public_prefixes", i, "name"))


def _unusable_terms(file: Tenants, document: Document) -> Iterator[str]:
    """Yields what is wrong with the plans, quotas and prices, when they are read together."""
    for name, tenant in file.tenants.items():
        if tenant.plan and tenant.plan not in file.plans:
            yield f"{document.describe(('tenants', name, 'plan'))}: {no_such_plan(file.plans)}"
    for section, quotas in (("plans", file.plans), ("tenants", file.in_force)):
        for name in (name for name, quota in quotas.items() if quota.ceiling_is_too_low):
            key_path = document.describe((section, name, "max_cached_tokens_per_worker"))
            yield f"{key_path}: is below reserved_tokens_per_worker"
    for name, price in file.prices.items():
        if (price.cached_input or 0) > price.input:
            yield f"{document.describe(('prices', name, 'cached_input'))}: is above input"
    # Only a gateway knows which models "all of them" means, and it checks that.
    for budget, quota, key in file.budgets():
        named = (key and key.models) or quota.models or ()
        if (unpriced := [m for m in named if m not in file.prices]) or not file.prices:
            yield f"{document.describe(budget)}: {needs_prices(unpriced)}"


def no_such_plan(plans: Collection[str]) -> str:
    """Returns the problem of a `plan` that is not among `plans`."""
    return f"is not a plan; the tenants file has {', '.join(plans) or 'none'}"


def needs_prices(models: Collection[str]) -> str:
    """Returns the problem of a budget that covers these models, which have no price."""
    return f"needs a price for {', '.join(models) or 'each model'}, under `prices`"
