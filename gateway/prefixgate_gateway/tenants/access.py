"""Finds the tenant or the admin that an API key belongs to."""

import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from prefixgate.internal.config.full_names import name_of
from prefixgate.internal.config.models import ModelSpec
from prefixgate.internal.config.tenants import Key, Tenants, key_digest
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_gateway.tenants.account import Account
from prefixgate_gateway.tenants.catalog import Catalog
from prefixgate_gateway.tenants.records import KeyRecord, TenantRecord, record_of

_PLAN_IS_GONE = "the tenant's plan no longer exists; ask the service's operator for another"


class Credential(NamedTuple):
    account: Account
    key: KeyRecord


class PreparedFile(NamedTuple):
    """A version of the tenants file, with the slow part of applying it done."""

    catalog: Catalog
    records: list[TenantRecord]
    admin_keys: Sequence[Key]


class Access:
    """Every tenant's account and keys, from the tenants file and from the database."""

    def __init__(self, file: Tenants, models: Sequence[ModelSpec], *, has_database: bool) -> None:
        """Raises ConfigError if the file does not fit these models."""
        self.accounts: dict[str, Account] = {}  # by full name
        self.awaits_database = has_database  # It has not been read yet.
        self._models = models
        self._has_database = has_database
        self._file_names: dict[str, str] = {}  # full names, by name
        self._database_names: dict[str, str] = {}  # full names, by name
        # By digest. They are kept apart, so that neither source can remove the other's keys.
        self._file_keys: dict[str, Credential] = {}
        self._database_keys: dict[str, Credential] = {}
        self._on_plan: defaultdict[str, set[Account]] = defaultdict(set)  # those of the database
        prepared = self.prepare(file)
        self.catalog = prepared.catalog
        self.set_file(prepared)

    def prepare(self, file: Tenants) -> PreparedFile:
        """Readies a file for `set_file`, and changes nothing. Raises ConfigError.

        It may run on any thread.
        """
        catalog = Catalog(file, self._models, has_database=self._has_database)
        records = [record_of(name, tenant) for name, tenant in file.tenants.items()]
        for record in (*records, *(account.record for account in self._on_edited_plans(catalog))):
            catalog.quota_of(record.quota, record.plan)  # The catalog remembers the result.
        return PreparedFile(catalog, records, file.admin_keys)

    def set_file(self, file: PreparedFile) -> list[Account]:
        """Replaces the file's tenants, the admin keys and the catalog, all at once.

        Returns the accounts of the database whose plans have changed.
        """
        changed = self._on_edited_plans(file.catalog)
        self.catalog, records = file.catalog, file.records
        for account in changed:
            account.set_quota(self.catalog.quota_of(account.record.quota, account.record.plan))
        names = {record.name: record.full_name for record in records}
        self._update(self._file_keys, records, {*self._file_names.values()} - {*names.values()})
        self._file_names = names
        self._admins = {key.sha256: key for key in file.admin_keys}
        return changed

    def update_from_database(self, records: Sequence[TenantRecord], gone: Collection[str]) -> None:
        """Adds or updates the tenants in `records`, and removes the full names in `gone`."""
        for tenant in (*gone, *(record.full_name for record in records)):
            if (account := self.accounts.get(tenant)) and account.record.plan:
                self._on_plan[account.record.plan].discard(account)
        self._update(self._database_keys, records, gone)
        for record in records:
            if record.plan:
                self._on_plan[record.plan].add(self.accounts[record.full_name])
        for tenant in gone:
            if self._database_names.get(name_of(tenant)) == tenant:
                del self._database_names[name_of(tenant)]
        self._database_names |= {record.name: record.full_name for record in records}
        self.awaits_database = False

    def named(self, name: str) -> list[TenantRecord]:
        """Returns the tenants with this name: none, one, or the file's and then the database's."""
        sources = self._file_names, self._database_names
        return [self.accounts[names[name]].record for names in sources if name in names]

    def clashes(self) -> set[str]:
        """Returns the names that both sources have. Such tenants share nothing but the name."""
        return self._database_names.keys() & self._file_names.keys()

    def missing_plans(self) -> dict[str, Collection[Account]]:
        """Returns each plan that tenants are on and that the file lacks, with those tenants."""
        plans = self.catalog.plans
        return {name: each for name, each in self._on_plan.items() if each and name not in plans}

    def check_complete(self) -> None:
        """Raises Refusal while the database has never been read, so tenants may be missing."""
        if self.awaits_database:
            message = "this gateway has not reached its database yet"
            raise Refusal(Kind.UNAVAILABLE, message)

    def tenant(self, api_key: str) -> Credential:
        """Returns a tenant's credential. Raises Refusal for any other key."""
        if isinstance(found := self._find(api_key), Key):
            raise Refusal(Kind.PERMISSION_DENIED, "this call needs a tenant's key")
        if found.account.record.is_suspended:
            raise Refusal(Kind.PERMISSION_DENIED, "the tenant is suspended")
        if found.account.plan_is_gone:
            raise Refusal(Kind.PERMISSION_DENIED, _PLAN_IS_GONE)
        return found

    def admin(self, api_key: str) -> Key:
        """Returns an admin key. Raises Refusal for any other key."""
        if not isinstance(found := self._find(api_key), Key):
            raise Refusal(Kind.PERMISSION_DENIED, "this call needs an admin key")
        return found

    def is_admin(self, api_key: str) -> bool:
        return key_digest(api_key) in self._admins

    def _on_edited_plans(self, new: Catalog) -> list[Account]:
        """Returns the database's accounts whose plans differ in `new`. It may run on any thread."""
        accounts: list[Account] = []
        for name in [*self._on_plan]:
            before, after = self.catalog.plans.get(name), new.plans.get(name)
            if (before and before.given()) != (after and after.given()):
                accounts += self._on_plan[name]
        return accounts

    def _find(self, api_key: str) -> Credential | Key:
        if not api_key:
            raise Refusal(Kind.UNAUTHENTICATED, "send `authorization: Bearer KEY`")
        digest = key_digest(api_key)  # Looking it up takes no longer for a nearly right key.
        if not (found := self._file_keys.get(digest) or self._database_keys.get(digest)):
            if digest in self._admins:
                return self._admins[digest]
            self.check_complete()
            raise Refusal(Kind.UNAUTHENTICATED, "unknown API key")
        if found.key.expires_at and found.key.expires_at.timestamp() <= time.time():
            raise Refusal(Kind.UNAUTHENTICATED, "the API key has expired")
        return found

    def _update(
        self, keys: dict[str, Credential], records: Sequence[TenantRecord], gone: Collection[str]
    ) -> None:
        """Replaces these tenants' keys. All old keys go first, since one may have changed owner."""
        for tenant in (*gone, *(record.full_name for record in records)):
            for key in self.accounts[tenant].record.keys if tenant in self.accounts else ():
                keys.pop(key.sha256, None)
        for tenant in gone:
            self.accounts.pop(tenant, None)
        for record in records:
            account = self.accounts.get(record.full_name) or Account(record)
            self.accounts[record.full_name], account.record = account, record
            account.set_quota(self.catalog.quota_of(record.quota, record.plan))
            for key in record.keys:
                keys[key.sha256] = Credential(account, key)


def bearer_key(headers: Mapping[str, str]) -> str:
    """Returns the KEY of the header `authorization: Bearer KEY`, or "" if there is none."""
    scheme, _, key = headers.get("authorization", "").strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""
