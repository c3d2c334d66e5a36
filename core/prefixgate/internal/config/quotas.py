"""A tenant's quotas as the services use them. prefixgate/quotas.py declares each one."""

from collections.abc import Mapping
from types import NoneType
from typing import Any, Self, get_args

from pydantic import BaseModel, ConfigDict

from prefixgate.internal.config.full_names import id_of, is_database_id
from prefixgate.quotas import KeyQuotaFields, QuotaFields

CEILING_TOO_LOW = "max_cached_tokens_per_worker is below reserved_tokens_per_worker"


class Quota(BaseModel, QuotaFields):
    """A tenant's or a plan's quotas, checked against their bounds."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @property
    def ceiling_is_too_low(self) -> bool:
        ceiling = self.max_cached_tokens_per_worker
        return ceiling is not None and ceiling < self.reserved_tokens_per_worker

    def given(self) -> dict[str, Any]:
        """Returns the quotas that were set, by name. The others only have their defaults."""
        return {name: getattr(self, name) for name in NAMES if name in self.model_fields_set}

    def on_plan(self, plan: "Quota | None") -> Self:
        """Returns the quotas in force: the tenant's own, then its plan's, then the defaults."""
        values = (plan.given() if plan else {}) | self.given()
        if (most := values.get("max_concurrent_requests") or 0) > _CONCURRENT_PER_GATEWAY:
            # Or a tenant whose calls all go to one gateway could not reach its limit.
            values.setdefault("max_concurrent_requests_per_gateway", most)
        return self if values.keys() <= self.model_fields_set else self.model_copy(update=values)


class KeyQuota(BaseModel, KeyQuotaFields):
    """A key's quotas, checked against their bounds."""

    model_config = Quota.model_config


NAMES = tuple(Quota.model_fields)
# The fields that can be None, for no limit.
LIMITS = tuple(name for name, f in Quota.model_fields.items() if NoneType in get_args(f.annotation))

# By full name. None means that the tenant has been removed.
QuotaChanges = Mapping[str, Quota | None]

DEFAULT_QUOTA = Quota()
NO_KEY_QUOTA = KeyQuota()
_CONCURRENT_PER_GATEWAY = DEFAULT_QUOTA.max_concurrent_requests_per_gateway or 0
_NOT_IN_THE_FILE = Quota.model_validate({"idle_ttl_seconds": 120})


def quota_of_unlisted(tenant: str) -> Quota:
    """Returns the quota of a tenant that this service has not heard of.

    Such a tenant is served, since a gateway may learn of it first. If it is a tenant of the file,
    it may instead have been removed, so a short TTL erases what it has left. A tenant of the
    database keeps its cache, since the database may only be empty or restored.
    """
    return DEFAULT_QUOTA if is_database_id(id_of(tenant)) else _NOT_IN_THE_FILE
