"""The prefix cache: a block pool that tenants share according to their quotas.

A sequence passes through `match`, `touch`, `allocate`, `cache_full_blocks` and `free_blocks`. The
engine keeps the sequence's block table. The index and the metrics learn of each change as an event.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction
from typing import NamedTuple

from prefixgate.internal.cache.eviction import Eviction, Usage
from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.cache.scopes import outer_scope, purge_covers
from prefixgate_worker.policy.blocks import Block, BlockPool
from prefixgate_worker.policy.events import Cause, Events, Leased, Released, RunningLow
from prefixgate_worker.policy.protocols import TenantSequence
from prefixgate_worker.policy.quotas import NO_NEED, Need, Protect, Quotas


class Shortfall(NamedTuple):
    """What the index should evict before the space is needed."""

    num_blocks: int  # not counting the blocks that are over a ceiling
    usages: list[Usage]  # of the tenants that may lose blocks
    protection_seconds: float


class PrefixCache:
    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        protection_seconds: float,
        clock: Callable[[], float],
        new_pool: Callable[[int, Callable[[], float], Events], BlockPool] = BlockPool,
        width: int = 1,
    ) -> None:
        """Creates an empty cache. A share protects a block for `protection_seconds` after a use.

        `width` is how many of the pool's blocks hold `block_size` tokens in all of the layers.
        """
        self.clock = clock
        self.block_size = block_size
        self.protection_seconds = protection_seconds
        self.events = Events()
        self.pool = new_pool(num_blocks, clock, self.events)
        self.quotas = Quotas(self.pool, Fraction(block_size, width))
        # What is still to be allocated, for each sequence that has blocks for part of its prompt.
        self._later_needs: dict[TenantSequence, Need] = {}

    def match(self, sequence: TenantSequence, max_blocks: int) -> list[Block]:
        """Returns the sequence's longest cached prefix, up to `max_blocks`.

        The call changes nothing, so any eviction may drop the result until it is touched.
        """
        public, own = self.pool.cached(PUBLIC), self.pool.cached(sequence.tenant)
        num_public = sequence.num_public
        prefix = []
        for depth, block_hash in enumerate(sequence.hashes[:max_blocks]):
            block = (public if depth < num_public else own).get(block_hash)
            if block is None:
                break
            prefix.append(block)
        return prefix

    def lease(self, sequence: TenantSequence, num_blocks: int) -> None:
        """Keeps the index from evicting the sequence's first `num_blocks`, until `free_blocks`."""
        if sequence.num_public < num_blocks <= len(sequence.hashes):
            block_hash = sequence.hashes[num_blocks - 1]
            self.events.emit(Leased(sequence.tenant, sequence.lease_id, block_hash))

    def touch(self, sequence: TenantSequence, prefix: list[Block]) -> None:
        """References and leases the prefix that `match` returned, until `free_blocks`."""
        self.pool.touch(prefix)
        self.quotas.recount(sequence.tenant)
        self.lease(sequence, len(prefix))

    @contextlib.contextmanager
    def touching(
        self, sequence: TenantSequence, prefix: list[Block], pages: Sequence[Block] = ()
    ) -> Iterator[None]:
        """References a prefix and its snapshot's pages, so that no eviction takes them."""
        self.pool.touch(pages)
        self.touch(sequence, prefix)
        yield
        self.pool.free_blocks([*prefix, *pages])
        self.quotas.recount(sequence.tenant)

    def allocate(self, sequence: TenantSequence, count: int, num_later: int = 0) -> list[int]:
        """Gives the sequence `count` free blocks and returns their ids. Call `evict` first.

        `num_later` is how many more blocks the prompt needs. `shortfall` makes room for them.
        """
        block_ids = self.pool.allocate(sequence.tenant, sequence.scope_id, count)
        if num_later:
            self._later_needs[sequence] = Need(sequence.tenant, num_later)
        else:
            self._later_needs.pop(sequence, None)
        self._recount(sequence.tenant)
        return block_ids

    def cache_full_blocks(
        self, sequence: TenantSequence, block_ids: list[int], num_cached: int, num_full: int
    ) -> bool:
        """Caches the first `num_full` blocks of a block table. Returns whether any was new.

        `num_cached` is the `num_full` of the previous call. If some of those blocks have been
        dropped since, they are cached again.
        """
        hashes, first = sequence.hashes, sequence.num_public
        cached = self.pool.cached(sequence.tenant)
        start = num_cached if num_cached > first else first
        while start > first and hashes[start - 1] not in cached:
            start -= 1
        if start >= num_full:
            return False
        is_any_new = False
        for depth in range(start, num_full):
            if hashes[depth] not in cached:  # A duplicate block stays private to its sequence.
                parent = cached[hashes[depth - 1]] if depth > first else None
                block = self.pool.block(block_ids[depth])
                if depth < sequence.num_shared:  # A purge of the end user must leave it.
                    block.scope_id = outer_scope(block.scope_id)
                self.pool.cache_block(block, hashes[depth], parent)
                is_any_new = True
        self.quotas.recount(sequence.tenant)
        self.lease(sequence, num_full)
        return is_any_new

    def free_blocks(self, sequence: TenantSequence, block_ids: Iterable[int]) -> None:
        """Ends the sequence's references and its lease. Its cached blocks stay until evicted."""
        self.pool.free_blocks(map(self.pool.block, block_ids))
        self._later_needs.pop(sequence, None)
        self.events.emit(Released(sequence.tenant, sequence.lease_id))
        self._recount(sequence.tenant)

    def purge(self, tenant: str, scope_id: bytes, limit: int) -> int:
        """Drops up to `limit` cached blocks of a scope, and returns how many.

        An empty `scope_id` means all of the tenant's scopes.
        """
        children_first = reversed(self.pool.cached(tenant).values())
        matching = (block for block in children_first if purge_covers(scope_id, block.scope_id))
        blocks = list(itertools.islice(matching, limit))
        self.drop(tenant, blocks, Cause.PURGE)
        return len(blocks)

    def drop(self, tenant: str, blocks: Iterable[Block], cause: Cause) -> None:
        """Removes the blocks and their descendants from the cache, even if they are referenced."""
        for block in blocks:
            if block.hash:
                self.pool.drop(block, cause)
        self.quotas.recount(tenant)

    def evict(self, need: Need, protect: Protect = Protect.SHARES) -> bool:
        """Evicts until `need` fits and no tenant is over its ceiling, as far as `protect` allows.

        Returns whether any block was freed.
        """
        return self._evict(max(0, need.num_blocks - self.pool.num_free), need, protect)

    def evict_own_kept(self, need: Need) -> bool:
        """Evicts for `need` what its own tenant has beyond its share, kept blocks too.

        Returns whether any block was freed.
        """
        usage = self.quotas.usage(need.tenant, need)
        wanted = min(need.num_blocks - self.pool.num_free, usage.total - usage.share)
        count = self.pool.evict(need.tenant, wanted, math.inf, Cause.WORKER)
        self.quotas.recount(need.tenant)
        return count > 0

    def restore_watermark(self, protect: Protect = Protect.SHARES) -> bool:
        """Evicts ahead of need, where no index does. Returns whether enough is free."""
        self._evict(max(0, self.quotas.watermark - self.pool.num_free), NO_NEED, protect)
        return self.pool.num_free >= self.quotas.watermark

    def expire(self, limit: int, *, keep_public: bool = False) -> None:
        """Evicts the blocks that have been idle for their tenant's TTL, up to `limit` a tenant."""
        now = self.clock()
        if not keep_public:  # A declared prefix is pinned, so an idle block is no longer wanted.
            self.pool.evict(PUBLIC, limit, now, Cause.TTL)
        for tenant in self.quotas.past_ttl(now):
            self.pool.evict(tenant, limit, now - self.quotas.ttl(tenant), Cause.TTL)
            self.quotas.recount(tenant)

    def shortfall(self) -> Shortfall:
        """Returns what to evict so that the largest unfinished prompt and the watermark fit."""
        need = self._largest_later_need()
        wanted = max(0, need.num_blocks + self.quotas.watermark - self.pool.num_free)
        usages = self.quotas.victims(wanted, need, Protect.SHARES, self._lapsed_before())
        return Shortfall(wanted, usages, self.protection_seconds)

    def _evict(self, wanted: int, need: Need, protect: Protect) -> bool:
        """Evicts `wanted` blocks, as far as `protect` allows. Returns whether any was freed."""
        before = self.pool.num_free
        self._evict_beyond(Protect.SHARES, wanted, need, spares_kept=protect is Protect.SHARES)
        if protect is not Protect.SHARES:  # No share pays while a block is kept outside one.
            self._evict_beyond(protect, max(0, before + wanted - self.pool.num_free), need)
        return self.pool.num_free > before

    def _evict_beyond(
        self, protect: Protect, wanted: int, need: Need, *, spares_kept: bool = False
    ) -> None:
        """Evicts what `protect` does not cover. With `spares_kept`, firmly kept blocks stay too."""
        pool, quotas = self.pool, self.quotas
        # Within shares, tenants compete by last use. By rank, a lifetime would shift its tenant's
        # loss to the others.
        by_use = protect is not Protect.SHARES
        usages = quotas.victims(wanted, need, protect, self._lapsed_before())
        spared = {each.tenant: quotas.firmly_kept(each) if spares_kept else 0 for each in usages}

        def num_evictable(tenant: str) -> int:
            return quotas.held(tenant) - quotas.referenced(tenant) - spared[tenant]

        def oldest(tenant: str) -> float | None:
            if not ((leaf := pool.oldest_leaf(tenant)) and num_evictable(tenant)):
                return None
            return leaf.last_used if by_use else leaf.rank

        ages = {tenant: age for tenant in spared if (age := oldest(tenant)) is not None}
        eviction = Eviction(wanted, usages, ages, self._lapsed_before())
        while cut := eviction.next_cut():
            limit = min(cut.num_blocks, num_evictable(cut.tenant))
            count = pool.evict(cut.tenant, limit, cut.not_after, Cause.WORKER, by_use=by_use)
            eviction.record(cut, count, oldest(cut.tenant))
            quotas.recount(cut.tenant)

    def _recount(self, tenant: str) -> None:
        """Recounts the tenant's blocks, and emits `RunningLow` if the index should evict."""
        self.quotas.recount(tenant)
        spare = self.pool.num_free - self._largest_later_need().num_blocks
        if spare < self.quotas.watermark or self.quotas.is_over_ceiling(tenant):
            self.events.emit(RunningLow(is_urgent=spare < 0))

    def _largest_later_need(self) -> Need:
        return max(self._later_needs.values(), key=lambda need: need.num_blocks, default=NO_NEED)

    def _lapsed_before(self) -> float:
        """Returns a time. A share no longer protects a block that was last used before it."""
        return self.clock() - self.protection_seconds
