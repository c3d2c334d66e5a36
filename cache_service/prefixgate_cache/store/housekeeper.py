"""Housekeeping, by one replica at a time. Two at once would only repeat each other's work."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping

import structlog

from prefixgate.internal.config.quotas import Quota, QuotaChanges
from prefixgate.internal.runtime.outage import Outage
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.settings.store import StoreLimitOptions
from prefixgate_cache.metrics import CacheMetrics
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.store.index import Claim, StoreIndex
from prefixgate_cache.store.ledger import Ledger
from prefixgate_cache.store.listing import Lister
from prefixgate_cache.store.metrics import StoreMetrics
from prefixgate_cache.store.removal import Remover
from prefixgate_cache.store.trimming import Trimmer
from prefixgate_cache.store.watched import WatchedStore

TICK_SECONDS = 0.1
LOCK_SECONDS = 3.0

_RESIGN_SECONDS = 0.5
_NUM_REMOVERS = 4
# One shard may be unavailable while the lock's answers, so an answer alone does not end an outage.
_QUIET_SECONDS = 30
# Announced in place of a tenant by a replica that saw the store fail.
_STORE_FAILED = ""

log = structlog.get_logger()


class Housekeeper:
    def __init__(
        self,
        store: WatchedStore,
        index: StoreIndex,
        limits: StoreLimitOptions,
        tenants: Mapping[str, Quota],
        metrics: StoreMetrics,
        index_metrics: CacheMetrics,
    ) -> None:
        self._store = store
        self._index = index
        self._limits = limits
        self._tenants = dict(tenants)
        self._metrics = metrics
        self._index_errors = index_metrics.errors
        self._id = secrets.token_hex(8)
        self._outage = Outage()
        self._failed_at = 0.0

    def update_tenants(self, changes: QuotaChanges) -> None:
        for tenant, quota in changes.items():
            if quota:
                self._tenants[tenant] = quota
            else:
                self._tenants.pop(tenant, None)
        if self._metrics.ledger is not None:
            self._metrics.ledger.review(changes)

    async def run(self) -> None:
        while True:
            try:
                claim = await self._index.claim(self._id, LOCK_SECONDS)
                if not claim and self._store.failed.is_set():
                    await self._index.announce(_STORE_FAILED)
                    self._store.failed.clear()
            except IndexUnavailable as error:
                self._report(error)
                claim = None
            while claim:
                claim = await self._keep_house(claim)
            await asyncio.sleep(TICK_SECONDS)

    async def resign(self) -> None:
        """Lets another replica take over before the lock runs out."""
        with contextlib.suppress(IndexUnavailable, TimeoutError):
            async with asyncio.timeout(_RESIGN_SECONDS):
                await self._index.resign(self._id)

    async def _keep_house(self, claim: Claim) -> Claim | None:
        """Starts from nothing, as Redis may have, and works for as long as the lock is kept."""
        log.info("doing the store's housekeeping")
        limits = self._limits
        ledger = Ledger(limits.kv_store_bytes, limits.kv_store_protection_seconds, self._tenants)
        remover = Remover(self._store, self._metrics.removed)
        trimmer = Trimmer(self._index, ledger, remover.remove, self._report)
        lister = Lister(self._store, self._index, ledger, trimmer, remover, self._report)
        removers = [remover.run() for _ in range(_NUM_REMOVERS)]
        self._metrics.ledger = ledger
        try:
            async with background(_trim(trimmer), lister.run(), *removers):
                return await self._hold(claim, trimmer)
        finally:
            self._metrics.ledger = None

    async def _hold(self, claim: Claim, trimmer: Trimmer) -> Claim | None:
        """Renews the lock and passes on the news. If the lock had vanished, returns the new one."""
        while True:
            held_until = time.monotonic() + LOCK_SECONDS
            trimmer.changed |= {*claim.changed} - {_STORE_FAILED}
            if _STORE_FAILED in claim.changed:
                self._store.failed.set()
            renewed = await self._renew(held_until)
            if renewed is None or renewed.is_new:
                return renewed
            claim = renewed

    async def _renew(self, held_until: float) -> Claim | None:
        while time.monotonic() < held_until:
            await asyncio.sleep(TICK_SECONDS)
            try:
                return await self._index.claim(self._id, LOCK_SECONDS)
            except IndexUnavailable as error:
                self._report(error)
        return None

    def _report(self, error: IndexUnavailable) -> None:
        self._index_errors.inc()
        if time.monotonic() > self._failed_at + _QUIET_SECONDS:
            self._outage.end()
        self._failed_at = time.monotonic()
        if self._outage.is_news(str(error)):
            log.warning("redis did not answer the store's housekeeping", error=str(error))


async def _trim(trimmer: Trimmer) -> None:
    while True:
        await trimmer.catch_up()
        await trimmer.expire()
        if not await trimmer.keep_to_limit():
            await asyncio.sleep(TICK_SECONDS)
