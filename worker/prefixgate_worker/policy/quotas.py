"""Turns tenants' quotas into shares of the pool, and finds the tenants that hold more."""

import math
from collections.abc import Collection
from enum import Enum, auto
from fractions import Fraction
from typing import NamedTuple, TypeVar

import numpy as np

from prefixgate.internal.cache.eviction import Usage
from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.config.quotas import Quota, QuotaChanges, quota_of_unlisted
from prefixgate_worker.policy.blocks import BlockPool, Holding
from prefixgate_worker.policy.usage_table import Column, Columns, UsageTable

_NO_CEILING = 2**31 - 1

Amount = TypeVar("Amount", float, Column)


class Protect(Enum):
    """What an eviction must leave to each tenant."""

    SHARES = auto()
    RESERVATIONS = auto()
    NOTHING = auto()


class Need(NamedTuple):
    """Blocks that a tenant is about to allocate. An eviction counts them as already held."""

    tenant: str = PUBLIC
    num_blocks: int = 0


NO_NEED = Need()


class _BlockQuota(NamedTuple):
    """A tenant's quota, with its sizes in blocks."""

    weight: float
    reserved: int
    ceiling: int
    ttl: float


class _Division(NamedTuple):
    """The blocks to divide, and the sums of the reservations and weights that divide them."""

    num_blocks: int
    reserved: float
    weight: float

    def grant(self, reserved: Amount, weight: Amount, protect: Protect) -> tuple[Amount, Amount]:
        """Returns the reservation and the share of one tenant, or of a column of tenants.

        A share is the reservation, plus a part by weight of the blocks that nobody has reserved.
        Reservations that exceed the pool are scaled down, so the shares never exceed the pool.
        """
        rest = max(0, self.num_blocks - self.reserved)
        if protect is Protect.NOTHING:
            reserved = reserved * 0
        elif not rest:
            reserved = reserved * self.num_blocks // max(1, self.reserved)
        if protect is Protect.SHARES and self.weight:
            return reserved, reserved + rest * weight / self.weight // 1
        return reserved, reserved


class Quotas:
    """Divides the pool among the tenants that hold blocks or are about to.

    An absent tenant has no share, so the others can use its space.
    """

    def __init__(self, pool: BlockPool, tokens_per_block: Fraction) -> None:
        # This many blocks are kept free, so the index has time to evict before more are needed.
        self.watermark = pool.num_blocks // 100
        self._pool = pool
        self._tokens_per_block = tokens_per_block
        self._quotas: dict[str, _BlockQuota] = {}
        self._all_reservations = 0
        self._table = UsageTable()
        self._outdated: set[str] = set()  # Their rows are written when the table is next read.
        self._total_reserved = self._total_weight = 0.0

    @property
    def tenants(self) -> Collection[str]:
        """The tenants whose quotas are known."""
        return self._quotas.keys()

    def update(self, changes: QuotaChanges) -> None:
        """Sets the quota of each tenant in `changes`. A quota of None forgets the tenant's."""
        for tenant, quota in changes.items():
            if before := self._quotas.pop(tenant, None):
                self._all_reservations -= before.reserved
            if quota:
                self._quotas[tenant] = in_blocks = self._in_blocks(quota)
                self._all_reservations += in_blocks.reserved
                if in_blocks.ttl < (before.ttl if before else math.inf):
                    self._pool.limit_lifetimes(tenant, in_blocks.ttl)
            if tenant in self._table and self._quotas.get(tenant) != before:
                self._write_row(tenant)
        self._update_totals()

    def recount(self, tenant: str) -> None:
        """Has the tenant's row of the usage table updated. Call this after its blocks change."""
        is_holder = tenant in self._pool.holdings and tenant != PUBLIC
        if is_holder == (tenant in self._table):
            if is_holder:
                self._outdated.add(tenant)
            return
        if is_holder:
            self._write_row(tenant)
        else:
            self._table.remove(tenant)
            self._outdated.discard(tenant)
        self._update_totals()

    def tokens_in(self, num_blocks: int) -> int:
        """Converts blocks of the pool to the tokens in which quotas are set and reported."""
        size = self._tokens_per_block
        return num_blocks * size.numerator // size.denominator

    def weight(self, tenant: str) -> float:
        return self._quota(tenant).weight

    def ttl(self, tenant: str) -> float:
        return self._quota(tenant).ttl

    def may_cache(self, tenant: str) -> bool:
        return self._quota(tenant).ceiling > 0

    def held(self, tenant: str) -> int:
        holding = self._pool.holdings.get(tenant)
        return holding.num_held if holding else 0

    def referenced(self, tenant: str) -> int:
        holding = self._pool.holdings.get(tenant)
        return holding.num_referenced if holding else 0

    def kept(self, tenant: str) -> int:
        holding = self._pool.holdings.get(tenant)
        return holding.num_kept if holding else 0

    def firmly_kept(self, usage: Usage) -> int:
        """Counts the kept blocks that a tenant's requests take only when one runs alone."""
        return min(self.kept(usage.tenant), usage.share // 2)

    def usage(self, tenant: str, need: Need | None = None) -> Usage:
        """Returns what the tenant holds and is entitled to, counting `need` as allocated.

        Without a `need`, a tenant that holds nothing gets the share that its next request would.
        """
        need = need or Need(tenant)
        return self._usage(tenant, need, self._division(need), Protect.SHARES)

    def victims(
        self, num_blocks: int, need: Need, protect: Protect, lapsed_before: float
    ) -> list[Usage]:
        """Returns every tenant that could lose a block when `num_blocks` are evicted.

        The result may have a few other tenants, but does not grow with the number of tenants.
        """
        division, columns = self._division(need), self._columns()
        held, oldest = columns.held, columns.oldest
        reserved, share = division.grant(columns.reserved, columns.weight, protect)
        protected = np.where(oldest <= lapsed_before, reserved, share)
        rows = np.flatnonzero((held > protected) & (oldest < math.inf))
        if len(rows) > num_blocks:  # Each of these tenants has at least one block to evict.
            ages = oldest if protect is Protect.SHARES else columns.oldest_use
            rows = rows[np.argpartition(ages[rows], num_blocks)[:num_blocks]]
        tenants = [*(self._table.tenants[row] for row in rows.tolist()), *self.over_ceiling()]
        if need.tenant in self._table:
            tenants.append(need.tenant)
        return [self._usage(tenant, need, division, protect) for tenant in dict.fromkeys(tenants)]

    def over_ceiling(self) -> list[str]:
        """Returns the tenants that are over their ceilings and have a block that can be evicted."""
        columns = self._columns()
        rows = np.flatnonzero((columns.held > columns.ceiling) & (columns.oldest < math.inf))
        return [self._table.tenants[row] for row in rows.tolist()]

    def is_over_ceiling(self, tenant: str) -> bool:
        return self.held(tenant) > self._quota(tenant).ceiling

    def past_ttl(self, now: float) -> list[str]:
        """Returns the tenants that have a block which has been idle for their TTL."""
        columns = self._columns()
        rows = np.flatnonzero(columns.oldest <= now - columns.ttl)
        return [self._table.tenants[row] for row in rows.tolist()]

    def may_keep_too_much(self, now: float) -> list[str]:
        """Returns the tenants with a lifetime that is over, or that may not fit in their share."""
        columns = self._columns()
        _, share = self._division(NO_NEED).grant(columns.reserved, columns.weight, Protect.SHARES)
        is_over = columns.kept + columns.referenced > np.minimum(share, columns.ceiling)
        rows = np.flatnonzero((columns.kept_until <= now) | (is_over & (columns.kept > 0)))
        return [self._table.tenants[row] for row in rows.tolist()]

    def max_sequence_blocks(self, tenant: str) -> int:
        """Returns the most blocks that one of the tenant's sequences could get.

        That is the pool, less public prefixes and the reserved blocks that other tenants hold.
        """
        num_blocks = self._pool.num_blocks - self.held(PUBLIC)
        if not 0 < self.reserved_ratio() < 1:
            return num_blocks
        columns, quota = self._columns(), self._quota(tenant)
        kept = np.minimum(columns.held, np.minimum(columns.reserved, columns.ceiling)).sum()
        return num_blocks - int(kept) + min(self.held(tenant), quota.reserved, quota.ceiling)

    def num_idle_unreserved(self, need: Need) -> int:
        """Counts the unreferenced blocks that are outside other tenants' reservations."""
        columns = self._columns()
        reserved, _ = self._division(need).grant(
            columns.reserved, columns.weight, Protect.RESERVATIONS
        )
        idle = np.maximum(0, columns.held - np.maximum(reserved, columns.referenced)).sum()
        own, in_use = self.usage(need.tenant), self.referenced(need.tenant)
        return int(idle) + max(0, min(own.held, own.reserved) - in_use)

    def num_referenced(self) -> int:
        return int(self._columns().referenced.sum()) + self.referenced(PUBLIC)

    def holders(self) -> dict[str, tuple[int, int]]:
        """Returns the blocks held, and the share, of each tenant that holds any."""
        columns = self._columns()
        _, share = self._division(NO_NEED).grant(columns.reserved, columns.weight, Protect.SHARES)
        pairs = np.stack([columns.held, np.minimum(share, columns.ceiling)]).astype(int).tolist()
        return dict(zip(self._table.tenants, zip(*pairs, strict=True), strict=True))

    def reserved_ratio(self) -> float:
        """Returns all tenants' reservations as a fraction of the blocks there are to divide.

        From 1 up, the reservations cannot all be kept.
        """
        return self._all_reservations / max(1, self._capacity())

    def _usage(self, tenant: str, need: Need, division: _Division, protect: Protect) -> Usage:
        quota = self._quota(tenant)
        reserved, share = division.grant(float(quota.reserved), quota.weight, protect)
        return Usage(
            tenant,
            held=self.held(tenant),
            awaited=need.num_blocks if tenant == need.tenant else 0,
            reserved=min(int(reserved), quota.ceiling),
            share=min(int(share), quota.ceiling),
            ceiling=quota.ceiling,
        )

    def _division(self, need: Need) -> _Division:
        """Returns the division of the pool as it will be once `need` is allocated."""
        capacity, reserved, weight = self._capacity(), self._total_reserved, self._total_weight
        if need.tenant == PUBLIC:
            return _Division(max(0, capacity - need.num_blocks), reserved, weight)
        if need.tenant in self._table:
            return _Division(capacity, reserved, weight)
        quota = self._quota(need.tenant)
        return _Division(capacity, reserved + quota.reserved, weight + quota.weight)

    def _columns(self) -> Columns:
        while self._outdated:
            self._write_row(self._outdated.pop())
        return self._table.columns()

    def _write_row(self, tenant: str) -> None:
        pool = self._pool
        holding = pool.holdings.get(tenant) or Holding()
        leaf, kept = pool.oldest_leaf(tenant), pool.first_kept(tenant)
        oldest = (leaf.rank, leaf.last_used) if leaf else (math.inf, math.inf)
        state = (holding.num_held, holding.num_referenced, *oldest)
        keeping = (holding.num_kept, kept.kept_until if kept else math.inf)
        self._table.put(tenant, (*state, *keeping, *self._quota(tenant)))

    def _update_totals(self) -> None:
        columns = self._table.columns()  # An outdated row still has the right quota.
        self._total_reserved = float(columns.reserved.sum())
        self._total_weight = float(columns.weight.sum())

    def _capacity(self) -> int:
        return max(0, self._pool.num_blocks - self.watermark - self.held(PUBLIC))

    def _quota(self, tenant: str) -> _BlockQuota:
        return self._quotas.get(tenant) or self._in_blocks(quota_of_unlisted(tenant))

    def _in_blocks(self, quota: Quota) -> _BlockQuota:
        size = self._tokens_per_block
        reserved = -(-quota.reserved_tokens_per_worker // size)
        limit = quota.max_cached_tokens_per_worker
        ceiling = _NO_CEILING if limit is None else min(limit // size, _NO_CEILING)
        return _BlockQuota(quota.weight, reserved, ceiling, quota.idle_ttl_seconds or math.inf)
