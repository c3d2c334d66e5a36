"""The fields of the tenants file, with the bounds of each single value.

Every released form of the file must go on loading; tests/core/config/released has samples.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Annotated, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr, StringConstraints

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.full_names import FILE_ID_PATTERN, NAME_PATTERN, full_name
from prefixgate.internal.config.money import PRICE_DECIMALS
from prefixgate.internal.config.quotas import NO_KEY_QUOTA, KeyQuota, Quota
from prefixgate.internal.config.yaml_file import Document, KeyPath
from prefixgate.quotas import ModelName

NAME_RULE = "must be 1 to 63 lower-case letters, digits and hyphens, not starting with a hyphen"
NO_PLAN = "none"  # as in `--plan none`, so no plan may have this name
MAX_LABEL_CHARS = 128
_API_KEY = re.compile(r"pg-[0-9a-f]{48}")  # Messages are logged, and a key may have been pasted.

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


class Budget(NamedTuple):
    """A monthly budget in the file, with the quotas that decide which models it covers."""

    key_path: KeyPath  # where it is set
    quota: Quota  # of its plan, or in force for its tenant
    key: KeyQuota = NO_KEY_QUOTA
    models_of: str = ""  # the tenant whose own `models` a plan's budget covers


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

    def remember_origin(self, source: object, text: str) -> None:
        """Keeps the file's name and text, for `error_at`."""
        self._origin = _Origin(source, text)

    def error_at(self, key_path: KeyPath, problem: str) -> ConfigError:
        """Returns the error for a mistake that is found after parsing, with its file and line."""
        source, text = self._origin.source, self._origin.text
        return file_error(source, f"{Document(text).describe(key_path)}: {problem}")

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

    def budgets(self) -> Iterator[Budget]:
        """Yields each plan's budget, and each budget that is in force for a tenant or a key."""
        for name, plan in self.plans.items():
            if plan.monthly_budget is not None:
                yield Budget(("plans", name, "monthly_budget"), plan)
        for name, tenant in self.in_force.items():
            own = self.tenants[name]
            if own.monthly_budget is not None:
                yield Budget(("tenants", name, "monthly_budget"), tenant)
            elif tenant.monthly_budget is not None:
                key_path = ("plans", tenant.plan or "", "monthly_budget")
                yield Budget(key_path, tenant, models_of=name if "models" in own.given() else "")
            for i, key in enumerate(tenant.keys):
                if key.monthly_budget is not None:
                    yield Budget(("tenants", name, "keys", i, "monthly_budget"), tenant, key)


def file_error(source: object, problem: str) -> ConfigError:
    """Returns the error for a problem in the file `source`, without any API key that it quotes."""
    return ConfigError(f"{source}: {_API_KEY.sub('(an API key)', problem)}")
