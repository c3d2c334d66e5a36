"""A tenant and its keys, as the database or the tenants file describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from prefixgate.internal.config.full_names import full_name, is_database_id
from prefixgate.internal.config.quotas import NO_KEY_QUOTA, KeyQuota, Quota
from prefixgate.internal.config.tenants import Tenant
from prefixgate.internal.config.wording import plain_problem
from prefixgate_gateway.request.refusals import bad_field

AnyQuota = TypeVar("AnyQuota", Quota, KeyQuota)


class KeyRecord(NamedTuple):
    id: str
    sha256: str
    created_at: datetime | None = None
    expires_at: datetime | None = None
    label: str = ""
    quota: KeyQuota = NO_KEY_QUOTA


@dataclass(frozen=True, slots=True)
class TenantRecord:
    name: str
    id: str  # empty for a tenant that the file gives no id
    quota: Quota  # Those that are `given` are its own. The others are its plan's to set.
    keys: list[KeyRecord]  # those not revoked
    plan: str = ""
    is_suspended: bool = False
    created_at: datetime | None = None
    is_deleted: bool = False
    is_erased: bool = False
    revoked: Sequence[str] = ()  # the digests of its recently revoked keys
    suspension_changed_at: datetime | None = None  # when it was last suspended or resumed

    @property
    def full_name(self) -> str:
        return full_name(self.name, self.id)

    @property
    def is_in_database(self) -> bool:
        return is_database_id(self.id)


class TenantUpdate(NamedTuple):
    """What to change about a tenant. None leaves a value as it is."""

    quotas: Mapping[str, Any]  # its own, by name
    inherit: Sequence[str] = ()  # the quotas that are to come from its plan again
    plan: str | None = None
    suspended: bool | None = None


def record_of(name: str, tenant: Tenant) -> TenantRecord:
    """Returns the record of a tenant of the tenants file."""
    keys = [KeyRecord(key.id, key.sha256, label=key.label or "", quota=key) for key in tenant.keys]
    return TenantRecord(name, tenant.id or "", tenant, keys, tenant.plan or "")


def checked(kind: type[AnyQuota], values: Mapping[str, Any]) -> AnyQuota:
    """Returns the quota with these values. Raises Refusal, which names the one at fault."""
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise bad_field(detail["loc"][:1], plain_problem(detail)) from None
