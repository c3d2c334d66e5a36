"""Takes objects out of the index: those past their tenant's TTL, and those over the limit."""

from collections.abc import Callable, Sequence

from prefixgate.internal.store.paths import ObjectPath
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.store.index import Holding, StoreIndex
from prefixgate_cache.store.jobs import for_each
from prefixgate_cache.store.ledger import Ledger

_ALL_BYTES = 2**53
# Bounds the time for which a round goes on without news of writes and edits.
_MAX_CUTS = 256


class Trimmer:
    """The only writer of a service's ledger, so that no older reply overwrites a newer one."""

    def __init__(
        self,
        index: StoreIndex,
        ledger: Ledger,
        remove: Callable[[Sequence[ObjectPath], str], None],
        report: Callable[[IndexUnavailable], None],
    ) -> None:
        """`remove` gets what was unlisted, and the cause."""
        self.changed: set[str] = set()  # tenants whose rows are out of date
        self._index = index
        self._ledger = ledger
        self._remove = remove
        self._report = report

    async def catch_up(self) -> None:
        changed, self.changed = self.changed, set()
        await for_each(changed, self._describe)

    async def expire(self) -> None:
        await for_each(self._ledger.expired(self._index.clock()), self._expire)

    async def keep_to_limit(self) -> bool:
        """Returns whether it stopped with more to do."""
        ledger, num_cuts = self._ledger, 0
        while ledger.total > ledger.limit:
            eviction, horizon = ledger.eviction(self._index.clock())
            if (cut := eviction.next_cut()) is None:
                break  # Whoever is over their share is on a shard that is unavailable.
            while cut:
                if (num_cuts := num_cuts + 1) > _MAX_CUTS:
                    return True
                before, not_after = ledger.total, min(cut.not_after, horizon)
                holding = await self._evict(cut.tenant, cut.num_blocks, not_after, "limit")
                oldest = holding.oldest_leaf if holding else None
                if oldest is None or oldest > horizon:
                    break  # The shares or the line have changed.
                eviction.record(cut, before - ledger.total, oldest)
                cut = eviction.next_cut()
        return False

    async def _describe(self, tenant: str) -> None:
        try:
            self._ledger.note(tenant, await self._index.describe(tenant))
        except IndexUnavailable as error:
            self._fail(tenant, error)

    async def _expire(self, tenant: str) -> None:
        not_after = self._index.clock() - self._ledger.ttl(tenant)
        while holding := await self._evict(tenant, _ALL_BYTES, not_after, "ttl"):
            if holding.oldest_leaf is None or holding.oldest_leaf > not_after:
                return

    async def _evict(
        self, tenant: str, num_bytes: int, not_after: float, cause: str
    ) -> Holding | None:
        try:
            paths, holding = await self._index.evict(tenant, num_bytes, not_after)
        except IndexUnavailable as error:
            self._fail(tenant, error)
            return None
        self._ledger.note(tenant, holding)
        self._remove(paths, cause)
        return holding

    def _fail(self, tenant: str, error: IndexUnavailable) -> None:
        self._ledger.pass_over(tenant)
        self.changed.add(tenant)
        self._report(error)
