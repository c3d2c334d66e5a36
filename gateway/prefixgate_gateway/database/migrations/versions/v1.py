"""Tenants, keys, their history, and the ledger."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
_TIME = sa.DateTime(timezone=True)


def _required(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False) for name in names]


def _optional(kind: Any, *names: str) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind) for name in names]


def upgrade() -> None:
    op.create_table(
        "prefixgate_tenants",
        *_required(_TEXT, "id", "name", "request_id"),
        *_required(sa.Boolean, "suspended"),
        *_required(sa.Double, "weight"),
        *_required(sa.BigInteger, "reserved_tokens_per_worker"),
        *_optional(sa.BigInteger, "max_cached_tokens_per_worker"),
        *_optional(sa.Double, "idle_ttl_seconds"),
        *_optional(sa.BigInteger, "max_concurrent_requests_per_gateway"),
        *_optional(sa.BigInteger, "tokens_per_minute_per_gateway"),
        *_required(_TIME, "created_at"),
        *_optional(_TIME, "deleted_at", "erased_at"),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("prefixgate_tenants_name", "prefixgate_tenants", ["name"])
    op.create_table(
        "prefixgate_keys",
        *_required(_TEXT, "tenant_id", "id", "sha256"),
        *_required(_TIME, "created_at"),
        *_optional(_TIME, "expires_at", "revoked_at"),
        sa.PrimaryKeyConstraint("tenant_id", "id"),
    )
    op.create_table(
        "prefixgate_changes",
        sa.Column("revision", sa.BigInteger, primary_key=True, autoincrement=False),
        *_required(_TIME, "made_at"),
        *_required(_TEXT, "tenant_id", "admin_key_id", "admin_key_sha256", "action", "details"),
    )
    op.create_index("prefixgate_changes_tenant", "prefixgate_changes", ["tenant_id", "revision"])
    op.create_table(
        "prefixgate_usage",
        *_required(_TIME, "hour"),
        *_required(_TEXT, "tenant", "tenant_id", "key_id", "model"),
        *_required(sa.BigInteger, "requests", "prompt_tokens", "cached_tokens"),
        *_required(sa.BigInteger, "completion_tokens", "warm_tokens"),
        sa.PrimaryKeyConstraint("hour", "tenant", "tenant_id", "key_id", "model"),
    )
    op.create_index("prefixgate_usage_tenant", "prefixgate_usage", ["tenant", "hour"])
    op.create_table(
        "prefixgate_usage_writers",
        *_required(_TEXT, "id"),
        *_required(sa.BigInteger, "last_batch"),
        sa.PrimaryKeyConstraint("id"),
    )
