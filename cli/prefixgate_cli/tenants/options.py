"""The options of `prefixgate tenant` and `prefixgate admin-key`."""

import re
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from prefixgate.internal.config.full_names import NAME_PATTERN
from prefixgate.internal.config.tenants_schema import MAX_LABEL_CHARS, NAME_RULE, NO_PLAN, PlanName
from prefixgate.internal.settings.fields import Options
from prefixgate_cli.common.options import argument, with_variable
from prefixgate_cli.remote.options import ApiKey, Moment, RemoteOptions
from prefixgate_cli.tenants.quota_flags import NONE, KeyQuotaFlags, TenantQuotaFlags, key_quotas

_KEY_ID = "As `tenant list` shows it."


class FileOptions(Options):
    tenants: Path = Field(description="The tenants file.")


class AdminKeyOptions(FileOptions):
    key_id: str = argument(_KEY_ID)


class FileOrGatewayOptions(RemoteOptions):
    """Where a command finds the tenants: in a tenants file, or else through a gateway."""

    tenants: Path | None = Field(None, description="The tenants file. It wins over --address.")
    address: str = Field("", description="A gateway's gRPC address, to act through the API.")
    api_key: ApiKey = Field("", repr=False, description="An admin key, for --address.")

    @model_validator(mode="before")
    @classmethod
    def _choose(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        if {"address", "tenants"}.intersection(info.context or ()) == {"address"}:
            given.pop("tenants", None)  # A flag wins over a variable.
        if "tenants" in given:  # What is set for other commands must not get in its way.
            return {k: v for k, v in given.items() if k not in RemoteOptions.model_fields}
        if not given.get("address"):
            raise ValueError("--tenants (or PREFIXGATE_TENANTS) is required, or else --address")
        if not given.get("api_key"):
            raise ValueError("--address needs an admin key in --api-key (or PREFIXGATE_API_KEY)")
        return given


class TenantOptions(FileOrGatewayOptions):
    name: str = argument("The tenant's name.")

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: str) -> str:
        if not re.fullmatch(NAME_PATTERN, name):
            raise ValueError(NAME_RULE)
        return name


class QuotaOptions(TenantQuotaFlags, TenantOptions):
    plan: PlanName | None = Field(
        None,
        description="A plan of the tenants file, which supplies quotas. Give none for no plan.",
    )

    def plan_name(self) -> str | None:
        """Returns the plan that was given, or None for no plan."""
        return None if self.plan == NO_PLAN else self.plan


class NewKeyOptions(TenantOptions):
    expires: Moment | None = Field(
        None, description="When the new key stops working, such as 2027-01-31. Needs --address."
    )

    @model_validator(mode="after")
    def _check_expiry(self) -> Self:
        if self.expires and self.tenants:
            raise ValueError("--expires needs --address: keys in a tenants file do not expire")
        if self.expires and self.expires <= datetime.now(UTC):
            raise ValueError("--expires is in the past")
        return self


class AddOptions(QuotaOptions, NewKeyOptions):
    pass


class RotateOptions(KeyQuotaFlags, NewKeyOptions):
    key_id: str | None = Field(
        None,
        min_length=1,
        description="Replace only this key. With --keep-old, copy this key's label and quotas.",
    )
    keep_old: bool = Field(False, description="Keep the old keys working, until you revoke them.")
    label: Annotated[str, Field(max_length=MAX_LABEL_CHARS)] | None = with_variable(
        "PREFIXGATE_KEY_LABEL", "What the new key is for, such as staging. Give none for no label."
    )

    def key_terms(self) -> dict[str, Any]:
        """Returns the new key's label and quotas, as far as they were given. Raises ConfigError."""
        label = {} if self.label is None else {"label": "" if self.label == NONE else self.label}
        return label | key_quotas(self)


class RemoveOptions(TenantOptions):
    tenant_id: str | None = Field(
        None,
        min_length=1,
        description="Remove it only if it has this id, which makes a retry safe.",
    )


class RevokeOptions(TenantOptions):
    key_id: str = argument(_KEY_ID)
