"""Who loses blocks when a pool runs short: LRU, with a guarantee.

The cache service applies this to the index, and a worker to its own pool when the index gives too
little. All sizes are in blocks.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(slots=True)
class Standing:
    """A tenant's position in a pool."""

    tenant: str
    held: int  # cached, pinned, or in a running request
    awaited: int  # wanted by a request that cannot go on without them
    reserved: int  # always protected
    share: int  # protected while in recent use; includes `reserved`
    ceiling: int

    @property
    def usage(self) -> int:
        return self.held + self.awaited


class Cut(NamedTuple):
    """Evict up to `num_blocks` of a tenant's leaves, oldest first, none used after `not_after`."""

    tenant: str
    num_blocks: int
    not_after: float


class Eviction:
    """One round of making room. Alternate `next_cut` and `record` until there is no cut.

    `oldest` has the last use of each tenant's oldest unreferenced leaf, and lacks tenants with
    none. A time that is too early only costs an empty cut.
    """

    def __init__(
        self,
        num_blocks: int,
        standings: Iterable[Standing],
        oldest: dict[str, float],
        lapsed_before: float,
    ) -> None:
        self._wanted = num_blocks
        self._standings = {standing.tenant: standing for standing in standings}
        self._oldest = oldest
        self._lapsed_before = lapsed_before

    def next_cut(self) -> Cut | None:
        holders = [s for tenant, s in self._standings.items() if tenant in self._oldest]
        for standing in holders:
            if standing.usage > standing.ceiling:
                return Cut(standing.tenant, standing.usage - standing.ceiling, math.inf)
        if self._wanted <= 0:
            return None
        return self._least_recently_used(holders) or self._own_blocks(holders)

    def record(self, cut: Cut, num_evicted: int, oldest: float | None) -> None:
        self._wanted -= num_evicted
        self._standings[cut.tenant].held -= num_evicted
        if oldest is None:
            del self._oldest[cut.tenant]
        else:
            self._oldest[cut.tenant] = oldest

    def _least_recently_used(self, holders: list[Standing]) -> Cut | None:
        cuts = [cut for standing in holders if (cut := self._unprotected(standing))]
        if not cuts:
            return None
        first, *others = sorted(cuts, key=lambda cut: self._oldest[cut.tenant])
        rival = self._oldest[others[0].tenant] if others else math.inf
        return Cut(first.tenant, min(first.num_blocks, self._wanted), min(first.not_after, rival))

    def _unprotected(self, standing: Standing) -> Cut | None:
        if standing.usage > standing.share:
            return Cut(standing.tenant, standing.usage - standing.share, math.inf)
        lapsed = self._oldest[standing.tenant] <= self._lapsed_before
        if lapsed and standing.usage > standing.reserved:
            return Cut(standing.tenant, standing.usage - standing.reserved, self._lapsed_before)
        return None

    def _own_blocks(self, holders: list[Standing]) -> Cut | None:
        for standing in holders:
            if standing.awaited:
                return Cut(standing.tenant, self._wanted, math.inf)
        return None
