"""What the tenants file grants each tenant, in this pool's blocks."""

from collections.abc import Mapping

from prefixgate.internal.eviction import Claim, Standing, divide
from prefixgate.internal.tenants import Tenant
from prefixgate_worker.pool import PUBLIC, BlockPool

_NO_CEILING = 2**31 - 1
# A gateway may read an edit before this worker does, so a tenant that is not in the file is served.
# If it was removed rather than added, the short TTL erases whatever came after its purge.
_UNLISTED = Tenant(keys=[], idle_ttl_seconds=120)


class Quotas:
    def __init__(self, pool: BlockPool, block_size: int) -> None:
        # Kept free, so that most requests need not wait for the index to evict.
        self.watermark = pool.num_blocks // 100
        self.tenants: Mapping[str, Tenant] = {}
        self.ceilings: dict[str, int] = {}  # only the tenants that have one
        self._pool = pool
        self._block_size = block_size

    def set(self, tenants: Mapping[str, Tenant]) -> None:
        self.tenants = tenants
        ceilings = {tenant: self.claim(tenant).ceiling for tenant in tenants}
        self.ceilings = {tenant: limit for tenant, limit in ceilings.items() if limit < _NO_CEILING}

    def of(self, tenant: str) -> Tenant:
        return self.tenants.get(tenant, _UNLISTED)

    def claim(self, tenant: str) -> Claim:
        quota = self.of(tenant)
        reserved = -(-quota.reserved_tokens_per_worker // self._block_size)
        limit = quota.max_cached_tokens_per_worker
        ceiling = _NO_CEILING if limit is None else min(limit // self._block_size, _NO_CEILING)
        return Claim(quota.weight, reserved, ceiling)

    def held(self, tenant: str) -> int:
        holding = self._pool.holdings.get(tenant)
        return holding.num_held if holding else 0

    def standings(self, awaited: Mapping[str, int]) -> dict[str, Standing]:
        """Divides the pool among the tenants that hold blocks, and those in `awaited`."""
        claims = {t: self.claim(t) for t in (*self._pool.holdings, *awaited) if t != PUBLIC}
        capacity = max(0, self._capacity() - awaited.get(PUBLIC, 0))
        return {
            tenant: Standing(
                tenant, self.held(tenant), awaited.get(tenant, 0), *part, claims[tenant].ceiling
            )
            for tenant, part in divide(capacity, claims).items()
        }

    def reserved_ratio(self) -> float:
        """All reservations over the room for them. From 1 up, they cannot all be kept."""
        promised = sum(self.claim(tenant).reserved for tenant in self.tenants)
        return promised / max(1, self._capacity())

    def _capacity(self) -> int:
        return self._pool.num_blocks - self.watermark - self.held(PUBLIC)
