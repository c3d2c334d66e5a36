"""Lists the store now and then, to rebuild the index and to find what nothing can use."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import structlog

from prefixgate.internal.config.full_names import id_of, is_database_id
from prefixgate.internal.runtime.serving import wait_for
from prefixgate.internal.store.errors import StoreUnavailable
from prefixgate.internal.store.paths import (
    KEYS,
    OBJECTS,
    ObjectPath,
    SecretPath,
    folder,
    secret_id,
)
from prefixgate.internal.store.store import Item
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.store.index import Stored, StoreIndex
from prefixgate_cache.store.jobs import for_each
from prefixgate_cache.store.ledger import Ledger
from prefixgate_cache.store.removal import Remover
from prefixgate_cache.store.repairs import plan_repairs
from prefixgate_cache.store.trimming import Trimmer
from prefixgate_cache.store.watched import WatchedStore

MIN_INTERVAL_SECONDS = 10.0
MAX_INTERVAL_SECONDS = 3600.0
RETRY_SECONDS = 0.5
# How long a secret may be without an object, an object without its parent, or a write unfinished.
GRACE_SECONDS = 20.0

_INTERVAL_PER_DURATION = 100
_MAX_SECRET_BYTES = 4096

log = structlog.get_logger()


class Lister:
    def __init__(
        self,
        store: WatchedStore,
        index: StoreIndex,
        ledger: Ledger,
        trimmer: Trimmer,
        remover: Remover,
        report: Callable[[IndexUnavailable], None],
    ) -> None:
        self._store = store
        self._index = index
        self._ledger = ledger
        self._trimmer = trimmer
        self._remover = remover
        self._report = report
        self._secret_ids: dict[str, dict[Item, bytes]] = {}  # by tenant; never the secrets

    async def run(self) -> None:
        """Lists at once, and then at intervals, or soon after a failure."""
        took, pause = 0.0, RETRY_SECONDS
        while True:
            tenants = await self._tenants()
            self._store.failed.clear()
            self._trimmer.changed |= tenants  # The limit and the TTLs need not wait for the rest.
            self._secret_ids = {t: ids for t, ids in self._secret_ids.items() if t in tenants}
            started = time.monotonic()
            await for_each(tenants, self._try_listing)
            # The shorter of two, so that one stall does not put the next listing off for long.
            before, took = took, time.monotonic() - started
            interval = max(MIN_INTERVAL_SECONDS, _INTERVAL_PER_DURATION * min(before, took))
            interval = min(interval, MAX_INTERVAL_SECONDS)
            if await wait_for(self._store.failed, interval):
                await asyncio.sleep(min(pause, interval))
                pause = min(2 * pause, interval)  # A fault may last, as a refusal to delete does.
            else:
                pause = RETRY_SECONDS

    async def _tenants(self) -> set[str]:
        """Waits for the store to answer."""
        while True:
            with contextlib.suppress(StoreUnavailable):
                return await self._store.tenants() | {*self._ledger}
            await asyncio.sleep(RETRY_SECONDS)

    async def _try_listing(self, tenant: str) -> None:
        try:
            await self._list(tenant)
        except StoreUnavailable:
            pass  # The store has noted it.
        except IndexUnavailable as error:
            self._report(error)
            self._store.failed.set()
        self._trimmer.changed.add(tenant)

    async def _list(self, tenant: str) -> None:
        settled_before = self._index.clock() - GRACE_SECONDS
        with self._remover.noting(tenant) as doomed:
            entries = await self._index.entries(tenant)
            objects = await self._objects(tenant)
            if objects and not (is_database_id(id_of(tenant)) or self._ledger.knows(tenant)):
                log.warning("a tenant in the store is not in the tenants file", tenant=tenant)
            secrets = await self._secrets(tenant)
            secret_ids = await self._read_ids(tenant, secrets)
            expired_before = self._index.clock() - self._ledger.ttl(tenant)
            repairs = await asyncio.to_thread(
                plan_repairs, entries, objects, secret_ids, expired_before, settled_before
            )
            self._remover.remove(repairs.expired, "ttl")
            self._remover.remove(repairs.orphans, "orphan")
            await self._index.drop(tenant, repairs.drop)
            await self._index.publish(tenant, [o for o in repairs.adopt if o.path not in doomed])

        in_use = {each.path.scope_id for each in objects}
        await self._store.delete(
            item.path
            for scope_id, item in secrets.items()
            if scope_id not in in_use and item.written <= settled_before
        )
        for top in (KEYS, OBJECTS):
            await self._store.remove_unfinished(folder(top, tenant), idle_seconds=GRACE_SECONDS)

    async def _objects(self, tenant: str) -> list[Stored]:
        objects = []
        async for page in self._store.pages(folder(OBJECTS, tenant)):
            now = self._index.clock()  # The store's clock may be ahead.
            for item in page:
                if path := ObjectPath.parse(item.path):
                    objects.append(Stored(path, item.size, min(item.written, now)))
        return objects

    async def _secrets(self, tenant: str) -> dict[bytes, Item]:
        return {
            path.scope_id: item
            async for page in self._store.pages(folder(KEYS, tenant))
            for item in page
            if (path := SecretPath.parse(item.path))
        }

    async def _read_ids(self, tenant: str, secrets: dict[bytes, Item]) -> dict[bytes, bytes]:
        """Reads each version of a secret once. One that has just gone gets an empty id."""
        known = self._secret_ids.get(tenant, {})
        ids = {item: known[item] for item in secrets.values() if item in known and item.version}

        async def read(item: Item) -> None:
            secret = await self._store.read(item.path, _MAX_SECRET_BYTES)
            ids[item] = b"" if secret is None else secret_id(bytes(secret))

        await for_each((item for item in secrets.values() if item not in ids), read)
        self._secret_ids[tenant] = ids
        return {scope_id: ids[item] for scope_id, item in secrets.items()}
