"""What the tenants file grants each tenant, in this pool's blocks."""

from collections.abc import Mapping
from typing import NamedTuple

from prefixgate.internal.cache.eviction import Standing
from prefixgate.internal.config.tenants import Tenant
from prefixgate_worker.kv.blocks import PUBLIC, BlockPool

_NO_CEILING = 2**31 - 1
# A gateway may read an edit before this worker does, so a tenant that is not in the file is served.
# If it was removed rather than added, the short TTL erases whatever came after its purge.
_UNLISTED = Tenant(keys=[], idle_ttl_seconds=120)


class Claim(NamedTuple):
    weight: float = 1
    reserved: int = 0
    ceiling: int = _NO_CEILING


_DEFAULT_CLAIM = Claim()


def divide(num_blocks: int, claim: Claim, promised: int, total_weight: float) -> tuple[int, int]:
    """Returns a claim's reservation and share. The totals are of all claims, this one included.

    Together the shares never exceed the pool.
    """
    rest = max(0, num_blocks - promised)
    reserved = claim.reserved if rest else claim.reserved * num_blocks // max(1, promised)
    share = reserved + int(rest * claim.weight / total_weight)
    return min(reserved, claim.ceiling), min(share, claim.ceiling)


class Quotas:
    """The pool is divided among the tenants that hold or await blocks, so idle space is lent."""

    def __init__(self, pool: BlockPool, block_size: int) -> None:
        # Kept free, so that most requests need not wait for the index to evict.
        self.watermark = pool.num_blocks // 100
        self.tenants: Mapping[str, Tenant] = {}
        self.ceilings: dict[str, int] = {}  # only the tenants that have one
        self.num_reserved = 0  # by all tenants in the file
        self._pool = pool
        self._block_size = block_size
        self._claims: dict[str, Claim] = {}
        self._totals = (0, 0.0)
        self._totals_as_of: int | None = None

    def set(self, tenants: Mapping[str, Tenant]) -> None:
        self.tenants = tenants
        self._claims = {tenant: self._in_blocks(quota) for tenant, quota in tenants.items()}
        self.ceilings = {t: c.ceiling for t, c in self._claims.items() if c.ceiling < _NO_CEILING}
        self.num_reserved = sum(claim.reserved for claim in self._claims.values())
        self._totals_as_of = None

    def of(self, tenant: str) -> Tenant:
        return self.tenants.get(tenant, _UNLISTED)

    def held(self, tenant: str) -> int:
        holding = self._pool.holdings.get(tenant)
        return holding.num_held if holding else 0

    def standing(self, tenant: str, awaited: int = 0) -> Standing:
        """For a tenant that holds nothing, it is what its next request would make it."""
        return self._standing(tenant, awaited, self._capacity(), *self._totals_with(tenant))

    def standings(self, waiter: str = PUBLIC, awaited: int = 0) -> dict[str, Standing]:
        """Of every tenant that holds blocks, and of one that awaits some."""
        capacity = max(0, self._capacity() - (awaited if waiter == PUBLIC else 0))
        totals = self._totals_with(waiter)
        return {
            tenant: self._standing(tenant, awaited if tenant == waiter else 0, capacity, *totals)
            for tenant in (*self._pool.holdings, waiter)
            if tenant != PUBLIC
        }

    def reserved_ratio(self) -> float:
        """All reservations over the room for them. From 1 up, they cannot all be kept."""
        return self.num_reserved / max(1, self._capacity())

    def _standing(
        self, tenant: str, awaited: int, capacity: int, promised: int, total_weight: float
    ) -> Standing:
        claim = self._claims.get(tenant, _DEFAULT_CLAIM)
        reserved, share = divide(capacity, claim, promised, total_weight)
        return Standing(tenant, self.held(tenant), awaited, reserved, share, claim.ceiling)

    def _totals_with(self, tenant: str) -> tuple[int, float]:
        holders = self._pool.holdings
        if self._totals_as_of != self._pool.num_holder_changes:
            self._totals_as_of = self._pool.num_holder_changes
            claims = [self._claims.get(t, _DEFAULT_CLAIM) for t in holders if t != PUBLIC]
            self._totals = (sum(c.reserved for c in claims), sum(c.weight for c in claims))
        if tenant in holders or tenant == PUBLIC:
            return self._totals
        claim = self._claims.get(tenant, _DEFAULT_CLAIM)
        return self._totals[0] + claim.reserved, self._totals[1] + claim.weight

    def _capacity(self) -> int:
        return max(0, self._pool.num_blocks - self.watermark - self.held(PUBLIC))

    def _in_blocks(self, quota: Tenant) -> Claim:
        reserved = -(-quota.reserved_tokens_per_worker // self._block_size)
        limit = quota.max_cached_tokens_per_worker
        ceiling = _NO_CEILING if limit is None else min(limit // self._block_size, _NO_CEILING)
        return Claim(quota.weight, reserved, ceiling)
