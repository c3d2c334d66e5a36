"""Who loses blocks when a pool runs short: LRU, with a guarantee.

The cache service applies this to the index ahead of need, and a worker to its own pool when that
falls short. All sizes are in blocks.
"""

import heapq
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass
class Usage:
    """What a tenant has of a pool, and what it is entitled to."""

    tenant: str
    held: int  # cached, pinned, or in a running request
    awaited: int  # about to be taken by one of its requests
    reserved: int  # always protected
    share: int  # protected while in recent use; includes `reserved`
    ceiling: int

    @property
    def total(self) -> int:
        return self.held + self.awaited


class Cut(NamedTuple):
    """Evict up to `num_blocks` of a tenant's leaves, oldest first, none used after `not_after`."""

    tenant: str
    num_blocks: int
    not_after: float


class Eviction:
    """One round of freeing blocks. Alternate `next_cut` and `record` until there is no cut.

    `oldest` has the last use of each tenant's oldest unreferenced leaf, and lacks tenants with
    none. A time that is too early only costs an empty cut.
    """

    def __init__(
        self,
        num_blocks: int,
        usages: Iterable[Usage],
        oldest: dict[str, float],
        lapsed_before: float,
    ) -> None:
        self._wanted = num_blocks
        self._usages = {usage.tenant: usage for usage in usages}
        self._oldest = oldest
        self._lapsed_before = lapsed_before
        self._over_ceiling = [each for each in self._usages.values() if each.total > each.ceiling]
        # A heap, with outdated items left in until they reach the top.
        self._line = sorted((oldest[tenant], tenant) for tenant in self._usages if tenant in oldest)

    def next_cut(self) -> Cut | None:
        while self._over_ceiling:
            usage = self._over_ceiling[-1]
            if usage.total > usage.ceiling and usage.tenant in self._oldest:
                return Cut(usage.tenant, usage.total - usage.ceiling, math.inf)
            self._over_ceiling.pop()
        if self._wanted <= 0:
            return None
        return self._least_recently_used() or self._own_blocks()

    def record(self, cut: Cut, num_evicted: int, oldest: float | None) -> None:
        self._wanted -= num_evicted
        self._usages[cut.tenant].held -= num_evicted
        if oldest is None:
            del self._oldest[cut.tenant]
        else:
            self._oldest[cut.tenant] = oldest
            heapq.heappush(self._line, (oldest, cut.tenant))

    def _least_recently_used(self) -> Cut | None:
        if (first := self._first_in_line()) is None:
            return None
        heapq.heappop(self._line)
        second = self._first_in_line()
        rival = self._oldest[second.tenant] if second else math.inf
        return Cut(first.tenant, min(first.num_blocks, self._wanted), min(first.not_after, rival))

    def _first_in_line(self) -> Cut | None:
        while self._line:
            oldest, tenant = self._line[0]
            if self._oldest.get(tenant) == oldest and (cut := self._unprotected(tenant)):
                return cut
            heapq.heappop(self._line)
        return None

    def _unprotected(self, tenant: str) -> Cut | None:
        usage = self._usages[tenant]
        if usage.total > usage.share:
            return Cut(tenant, usage.total - usage.share, math.inf)
        if self._oldest[tenant] <= self._lapsed_before and usage.total > usage.reserved:
            return Cut(tenant, usage.total - usage.reserved, self._lapsed_before)
        return None

    def _own_blocks(self) -> Cut | None:
        for usage in self._usages.values():
            if usage.awaited and usage.tenant in self._oldest:
                return Cut(usage.tenant, self._wanted, math.inf)
        return None
