"""Queries that read tenants."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any, NamedTuple

from sqlalchemy import ColumnElement, Connection, Row, func, select

from prefixgate.internal.config.quotas import DEFAULT_QUOTA, NAMES, KeyQuota, Quota
from prefixgate_gateway.database.paging import pages
from prefixgate_gateway.database.schema import changes, keys, tenants
from prefixgate_gateway.tenants.records import KeyRecord, TenantRecord

# How long after its erasure a deletion is still told to workers. A worker may have been
# unavailable.
DELETIONS_KEPT = timedelta(days=30)
# How long a revocation is still read, in case the database is restored from before it.
REVOCATIONS_KEPT = timedelta(days=30)
_MAX_HISTORY = 100
_KEY_FIELDS = KeyRecord._fields[:-1]  # all but the quota
_KEY_QUOTAS = tuple(KeyQuota.model_fields)
_POSITIONS = select(changes.c.revision, changes.c.made_at)
_LAST_POSITION = _POSITIONS.order_by(changes.c.revision.desc()).limit(1)


class Position(NamedTuple):
    """The last change read. Its time tells it from a restored database's of the same number."""

    revision: int = 0
    made_at: datetime | None = None


class TenantUpdates(NamedTuple):
    position: Position
    records: list[TenantRecord]
    is_snapshot: bool  # If true, a tenant that `records` leaves out is not in the database.


def read_updates(connection: Connection, known: Position | None) -> TenantUpdates:
    """Returns the tenants that have changed since `known`.

    If `known` is None or the database does not have it, the result is a snapshot of all tenants.
    The records may be newer than the returned position, and are then read once more.
    """
    position = Position(*connection.execute(_LAST_POSITION).first() or ())
    if position == known:
        return TenantUpdates(position, [], is_snapshot=False)
    if known and connection.execute(_POSITIONS.filter_by(**known._asdict())).first():
        changed = select(changes.c.tenant_id).where(changes.c.revision > known.revision)
        return TenantUpdates(
            position, _in_pages(connection, tenants.c.id.in_(changed)), is_snapshot=False
        )
    erased_at = tenants.c.erased_at
    relevant = erased_at.is_(None) | (erased_at > datetime.now(UTC) - DELETIONS_KEPT)
    return TenantUpdates(position, _in_pages(connection, relevant), is_snapshot=True)


def _in_pages(connection: Connection, which: ColumnElement[bool]) -> list[TenantRecord]:
    return [r for page in pages(connection, tenants.c.id, which) for r in records(connection, page)]


def records(connection: Connection, which: ColumnElement[bool]) -> list[TenantRecord]:
    rows = connection.execute(select(tenants).where(which)).all()
    unrevoked = (
        select(keys.c.tenant_id, *(keys.c[name] for name in _KEY_FIELDS + _KEY_QUOTAS))
        .join(tenants, keys.c.tenant_id == tenants.c.id)
        .where(which, keys.c.revoked_at.is_(None))
        .order_by(keys.c.created_at)
    )
    keys_of = defaultdict(list)
    for tenant_id, *key in connection.execute(unrevoked):
        keys_of[tenant_id].append(
            KeyRecord._make([*key[: len(_KEY_FIELDS)], _key_quota(*key[len(_KEY_FIELDS) :])])
        )
    revoked, suspension_changes = _revoked(connection, which), _suspensions(connection, which)
    return [
        TenantRecord(
            row.name,
            row.id,
            quota_of(row),
            keys_of[row.id],
            row.plan,
            is_suspended=row.suspended,
            created_at=row.created_at,
            is_deleted=row.deleted_at is not None,
            is_erased=row.erased_at is not None,
            revoked=revoked.get(row.id, ()),
            suspension_changed_at=suspension_changes.get(row.id),
        )
        for row in rows
    ]


def _revoked(connection: Connection, which: ColumnElement[bool]) -> dict[str, list[str]]:
    """Returns the digests of each tenant's recently revoked keys, by tenant id."""
    recent = (
        select(keys.c.tenant_id, keys.c.sha256)
        .join(tenants, keys.c.tenant_id == tenants.c.id)
        .where(which, keys.c.revoked_at > datetime.now(UTC) - REVOCATIONS_KEPT)
    )
    digests = defaultdict(list)
    for tenant_id, sha256 in connection.execute(recent):
        digests[tenant_id].append(sha256)
    return digests


def _suspensions(connection: Connection, which: ColumnElement[bool]) -> dict[str, datetime]:
    """Returns when each tenant was last suspended or resumed, by tenant id."""
    latest = (
        select(changes.c.tenant_id, func.max(changes.c.made_at))
        .join(tenants, changes.c.tenant_id == tenants.c.id)
        .where(which, changes.c.action == "UpdateTenant")
        .where(changes.c.details.contains('"suspended":'))
        .group_by(changes.c.tenant_id)
    )
    return dict(connection.execute(latest).all())


def history(connection: Connection, tenant_id: str) -> list[Row[Any]]:
    """Returns a tenant's latest changes, oldest first."""
    latest = select(changes).filter_by(tenant_id=tenant_id).order_by(changes.c.revision.desc())
    return [*reversed(connection.execute(latest.limit(_MAX_HISTORY)).all())]


def quota_of(row: Row[Any]) -> Quota:
    """Returns a tenant's own quotas."""
    return _quota(row.overrides, *(getattr(row, name) for name in NAMES))


@lru_cache(1024)  # Most tenants have the same few.
def _quota(overrides: str, *values: object) -> Quota:
    own = {
        name: value
        for name, value in zip(NAMES, values, strict=True)
        if value != getattr(DEFAULT_QUOTA, name) or name in overrides.split()
    }
    return Quota.model_validate(own)


@lru_cache(1024)
def _key_quota(*values: object) -> KeyQuota:
    return KeyQuota.model_validate(dict(zip(_KEY_QUOTAS, values, strict=True)))
