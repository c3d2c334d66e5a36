"""What the admin client takes and returns. Times are in UTC."""

from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from prefixgate.quotas import KeyQuotaFields, QuotaFields


@dataclass(frozen=True)
class Key(KeyQuotaFields):
    """An API key. Each of its own quotas is an attribute too, as in `key.models`."""

    id: str
    created_at: datetime | None
    """None for a key of the tenants file."""
    expires_at: datetime | None
    _: KW_ONLY
    label: str = ""
    spent_this_month: Decimal | None = None
    """None if the gateway has no database."""


@dataclass(frozen=True)
class NewKey(Key):
    secret: str = field(repr=False)
    """What callers send. It cannot be shown again."""


@dataclass(frozen=True)
class Tenant(QuotaFields):
    """A tenant. Each quota in force is an attribute too, as in `tenant.weight`."""

    name: str
    id: str
    """Random, and never reused. Empty for a tenant that the tenants file gives no id."""
    suspended: bool
    created_at: datetime | None
    """None for a tenant of the tenants file."""
    keys: list[Key]
    """Those that have not been revoked."""
    _: KW_ONLY
    plan: str | None = None
    overrides: list[str] = field(default_factory=list)
    """The names of the quotas that are the tenant's own, and so win over its plan's."""
    plan_is_gone: bool = False
    """The tenants file no longer has its plan, so its keys are refused."""
    spent_this_month: Decimal | None = None
    """None if the gateway has no database."""


@dataclass(frozen=True)
class TenantChange:
    time: datetime
    admin_key_id: str
    admin_key_sha256: str
    action: str
    """The call's name, such as UpdateTenant."""
    details: dict[str, Any]


@dataclass(frozen=True)
class Deletion:
    erased: bool
    """Every worker and the store have confirmed. Until then the gateways keep trying."""
    problem: str
    """Why it is not erased yet."""


@dataclass(frozen=True)
class UsageRow:
    """What one key used of one model, in the requests that arrived in one hour."""

    hour: datetime
    tenant: str
    tenant_id: str
    key_id: str
    model: str
    requests: int
    prompt_tokens: int
    """Cached ones included."""
    cached_tokens: int
    completion_tokens: int
    warm_tokens: int
    """The input of `warm` calls that was not cached yet. Those calls count in no field above."""
    estimated_requests: int = 0
    """Calls whose cached tokens are an estimate, as a stock vLLM had not yet given its count."""
    cost: Decimal = Decimal(0)
    """Exact, at the prices in force when each request arrived. It includes `warm` calls."""
    saved: Decimal = Decimal(0)
    """How much more the cached tokens would have cost without the cache."""
