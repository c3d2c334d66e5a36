"""Writes changes to tenants and keys, and records each that has an effect in their history."""

import json
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, func, select

from prefixgate.internal.config.full_names import new_database_id
from prefixgate.internal.config.quotas import Quota
from prefixgate.internal.config.tenants import Key
from prefixgate.internal.config.tenants_checks import needs_prices
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_gateway.database.schema import changes, keys, tenants
from prefixgate_gateway.database.tenant_reads import quota_of, records
from prefixgate_gateway.database.withdrawals import LostWithdrawals, has_lost_suspension
from prefixgate_gateway.request.refusals import invalid
from prefixgate_gateway.tenants.catalog import Catalog
from prefixgate_gateway.tenants.records import KeyRecord, TenantRecord, TenantUpdate, checked
from prefixgate_gateway.tenants.usage import storable

MAX_KEYS = 1000  # of a tenant, and not revoked
_WRITTEN_BACK = {"written_back": True}


class TenantWriter:
    """Changes tenants within one exclusive transaction. Its methods raise Refusal.

    An empty `tenant_id` means whichever tenant has the name.
    """

    def __init__(self, connection: Connection, admin: Key | None) -> None:
        self.recorded: list[dict[str, object]] = []  # for the log
        self._connection = connection
        self._admin = admin
        self._now = datetime.now(UTC)

    def create_tenant(
        self, name: str, plan: str, quota: Quota, request_id: str, catalog: Catalog
    ) -> TenantRecord:
        """Creates a tenant, and returns it.

        If the name is taken, only a call with the `request_id` that made that tenant succeeds, as a
        retry.
        """
        if row := self._find(name):
            if request_id and request_id == row.request_id:
                return self._record_of(row.id)
            message = f"tenant {name} exists; a retry needs the request_id of the call that made it"
            raise Refusal(Kind.ALREADY_EXISTS, message)
        catalog.check_tenant(quota, plan)
        tenant_id = new_database_id()
        self._insert(TenantRecord(name, tenant_id, quota, [], plan), request_id)
        details = ({"plan": plan} if plan else {}) | _as_json(quota.given())
        self._record_change("CreateTenant", tenant_id, details)
        return self._record_of(tenant_id)

    def update_tenant(
        self, name: str, tenant_id: str, update: TenantUpdate, catalog: Catalog
    ) -> TenantRecord:
        row = self._get(name, tenant_id)
        before = quota_of(row).given()
        kept = {key: value for key, value in before.items() if key not in update.inherit}
        quota = checked(Quota, kept | dict(update.quotas))
        own = {"plan": update.plan, "suspended": update.suspended}
        own = {key: value for key, value in own.items() if value not in (None, getattr(row, key))}
        plan = row.plan if update.plan is None else update.plan
        if update.quotas or update.inherit or update.plan is not None:
            catalog.check_tenant(quota, plan)
        if "models" in {*update.quotas, *update.inherit} or "plan" in own:
            self._check_key_budgets(row.id, catalog.quota_of(quota, plan) or quota, catalog)
        new = {k: value for k, value in quota.given().items() if (k, value) not in before.items()}
        details = _as_json(new) | own
        if inherited := sorted(before.keys() - kept.keys()):
            details["inherit"] = inherited
        if details:
            self._set(row.id, own | _columns_of(quota))
            self._record_change("UpdateTenant", row.id, details)
        return self._record_of(row.id)

    def delete_tenant(self, name: str, tenant_id: str) -> TenantRecord:
        """Marks a tenant as deleted, and returns it. Without an id, it takes the name's latest."""
        named = select(tenants).filter_by(name=name, **{"id": tenant_id} if tenant_id else {})
        latest = named.order_by(tenants.c.deleted_at.desc().nulls_first()).limit(1)
        if not (row := self._connection.execute(latest).first()):
            raise _no_tenant(name, tenant_id)
        if not row.deleted_at:
            self._delete(row.id, {})
        return self._record_of(row.id)

    def confirm_erasure(self, tenant_id: str) -> None:
        pending = tenants.update().filter_by(id=tenant_id, erased_at=None)
        pending = pending.where(tenants.c.deleted_at.is_not(None))  # Unless it was just restored.
        if self._connection.execute(pending.values(erased_at=self._now)).rowcount:
            self._record_change("Erased", tenant_id, {})

    def create_key(self, name: str, tenant_id: str, key: KeyRecord, catalog: Catalog) -> KeyRecord:
        """Adds a key, and returns it with its time of creation. An empty id gets a random one."""
        row = self._get(name, tenant_id)
        tenant_id = row.id
        key = key._replace(id=key.id or f"k{secrets.token_hex(6)}", created_at=self._now)
        catalog.check_key(quota_of(row), row.plan, key.quota)
        if self._count_keys(tenant_id, id=key.id):
            message = f"tenant {name} has had a key with the id {key.id}"
            raise Refusal(Kind.ALREADY_EXISTS, message)
        if self._count_keys(tenant_id, revoked_at=None) >= MAX_KEYS:
            message = f"tenant {name} has {MAX_KEYS} keys, expired ones included; revoke some"
            raise Refusal(Kind.UNSUPPORTED, message)
        columns = key._asdict() | {"tenant_id": tenant_id}
        del columns["quota"]
        quotas = key.quota.model_dump(exclude_none=True)
        self._connection.execute(keys.insert(), columns | quotas)
        details = {"key_id": key.id, "expires_at": key.expires_at and key.expires_at.isoformat()}
        label = {"label": key.label} if key.label else {}
        self._record_change("CreateKey", tenant_id, details | label | _as_json(quotas))
        return key

    def revoke_key(self, name: str, tenant_id: str, key_id: str) -> None:
        tenant_id = self._get(name, tenant_id).id
        if not self._count_keys(tenant_id, id=key_id):  # Not quoted: it may be the key itself.
            raise Refusal(Kind.NOT_FOUND, f"tenant {name} has no key with that id")
        self._revoke(tenant_id, keys.c.id == key_id, {})

    def write_back(self, lost: LostWithdrawals) -> None:
        """Repeats the withdrawals that a restore lost, unless another gateway already has."""
        tenant = lost.record
        stored = next(iter(records(self._connection, tenants.c.id == tenant.id)), None)
        if stored and stored.is_deleted:
            return
        if tenant.is_deleted:
            if not stored:
                self._insert(tenant, request_id="")
            self._delete(tenant.id, _WRITTEN_BACK)
        elif stored:
            self._revoke(tenant.id, keys.c.sha256.in_(lost.revoked), _WRITTEN_BACK)
            if has_lost_suspension(stored, lost.suspended_at):
                self._set(tenant.id, {"suspended": True})
                self._record_change("UpdateTenant", tenant.id, {"suspended": True} | _WRITTEN_BACK)

    def _check_key_budgets(self, tenant_id: str, in_force: Quota, catalog: Catalog) -> None:
        """Raises Refusal if the quotas would let a key with a budget use an unpriced model."""
        for key in self._record_of(tenant_id).keys:
            if unpriced := catalog.unpriced_under_budget(in_force, [key.quota]):
                problem = f"{needs_prices(sorted(unpriced))} in the tenants file"
                raise invalid(f"the monthly_budget of the key {key.id} {problem}")

    def _insert(self, tenant: TenantRecord, request_id: str) -> None:
        own = {"id": tenant.id, "name": tenant.name, "plan": tenant.plan, "suspended": False}
        made = {"request_id": request_id, "created_at": self._now}
        self._connection.execute(tenants.insert(), own | made | _columns_of(tenant.quota))

    def _delete(self, tenant_id: str, details: Mapping[str, Any]) -> None:
        self._set(tenant_id, {"deleted_at": self._now})
        self._connection.execute(keys.delete().filter_by(tenant_id=tenant_id))
        self._record_change("DeleteTenant", tenant_id, details)

    def _revoke(
        self, tenant_id: str, which: ColumnElement[bool], details: Mapping[str, Any]
    ) -> None:
        working = keys.update().filter_by(tenant_id=tenant_id, revoked_at=None).where(which)
        revoking = working.values(revoked_at=self._now).returning(keys.c.id)
        for key_id in self._connection.scalars(revoking).all():
            self._record_change("RevokeKey", tenant_id, {"key_id": key_id, **details})

    def _find(self, name: str) -> Row[Any] | None:
        live = select(tenants).filter_by(name=name, deleted_at=None)
        return self._connection.execute(live).first()

    def _get(self, name: str, tenant_id: str) -> Row[Any]:
        if not (row := self._find(name)) or tenant_id not in ("", row.id):
            raise _no_tenant(name, tenant_id)
        return row

    def _record_of(self, tenant_id: str) -> TenantRecord:
        return records(self._connection, tenants.c.id == tenant_id)[0]

    def _set(self, tenant_id: str, values: Mapping[str, Any]) -> None:
        self._connection.execute(tenants.update().filter_by(id=tenant_id), values)

    def _count_keys(self, tenant_id: str, **matching: str | None) -> int:
        count = select(func.count()).select_from(keys).filter_by(tenant_id=tenant_id, **matching)
        return self._connection.execute(count).scalar_one()

    def _record_change(self, action: str, tenant_id: str, details: Mapping[str, Any]) -> None:
        last = self._connection.scalar(select(func.max(changes.c.revision))) or 0
        name = self._connection.scalar(select(tenants.c.name).filter_by(id=tenant_id))
        key_id, sha256 = (storable(self._admin.id), self._admin.sha256) if self._admin else ("", "")
        change = {"action": action, "tenant_id": tenant_id, "admin_key_id": key_id}
        self.recorded.append({**change, "tenant": name, "details": details})
        rest = {"revision": last + 1, "made_at": self._now, "admin_key_sha256": sha256}
        self._connection.execute(changes.insert(), change | rest | {"details": json.dumps(details)})


def _columns_of(quota: Quota) -> dict[str, Any]:
    return dict(quota) | {"overrides": " ".join(quota.given())}


def _as_json(quotas: Mapping[str, Any]) -> dict[str, Any]:
    """Returns quotas as a change's details. A budget becomes text, which stays exact."""
    return {name: f"{v:f}" if isinstance(v, Decimal) else v for name, v in quotas.items()}


def _no_tenant(name: str, tenant_id: str) -> Refusal:
    which = f"{name} with that id" if tenant_id else name
    return Refusal(Kind.NOT_FOUND, f"there is no tenant {which}")
