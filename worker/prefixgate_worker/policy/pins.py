"""Pins: prefixes that stay referenced and leased for a set time, so that nothing evicts them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.cache.scopes import purge_covers
from prefixgate_worker.policy.prefix_cache import PrefixCache
from prefixgate_worker.policy.protocols import TenantSequence

# Pins on one long prefix share their blocks, but each pin keeps a whole block table and a lease.
MAX_PINS_PER_TENANT = 256


class OverLimit(NamedTuple):
    """The limit that one more pin would take its tenant over."""

    unit: Literal["blocks", "pins"]
    wanted: int
    allowed: int
    retry_seconds: float  # until the tenant's next pin expires, and at least 1


class Attachment(NamedTuple):
    """Blocks that a pin holds beside its sequence's own, such as the pages of a snapshot."""

    hashes: Sequence[bytes] = ()
    restore: Callable[[], object] = lambda: None  # caches them again, if they were dropped


_NO_ATTACHMENT = Attachment()


@dataclass
class _Pin:
    sequence: TenantSequence
    block_ids: list[int]
    num_full: int
    until: float
    attachment: Attachment


class Pins:
    def __init__(self, cache: PrefixCache) -> None:
        self._cache = cache
        self._pins: dict[str, dict[bytes, _Pin]] = {}  # by tenant, then by the prefix's last hash
        self._num_pinned: dict[str, int] = {}  # by tenant, until its pins change

    def tenants(self) -> Collection[str]:
        return self._pins.keys()

    def block_ids(self) -> Iterator[int]:
        return (block_id for pin in self._all() for block_id in pin.block_ids)

    def pinned_hashes(self, tenant: str) -> set[bytes]:
        """Returns the hashes of the tenant's own pinned blocks, without any public prefix."""
        hashes: set[bytes] = set()
        for pin in self._pins.get(tenant, {}).values():
            hashes.update(pin.sequence.hashes[pin.sequence.num_public :], pin.attachment.hashes)
        return hashes

    def num_pinned(self, tenant: str) -> int:
        """Returns the size of `pinned_hashes`. The call is cheap while the pins stay the same."""
        if tenant in self._pins and tenant not in self._num_pinned:
            self._num_pinned[tenant] = len(self.pinned_hashes(tenant))
        return self._num_pinned.get(tenant, 0)

    def over_limit(
        self, sequence: TenantSequence, attached: Sequence[bytes] = ()
    ) -> OverLimit | None:
        """Returns the limit that forbids pinning the sequence and the `attached` hashes, if any."""
        tenant = sequence.tenant
        if tenant == PUBLIC:
            return None
        own = self._pins.get(tenant, {})
        new = sequence.hashes[sequence.num_public :]
        num_pinned = len(self.pinned_hashes(tenant).union(new, attached))
        if num_pinned > (share := self._cache.quotas.usage(tenant).share):
            return OverLimit("blocks", num_pinned, share, self._retry_seconds(own))
        if len(own) >= MAX_PINS_PER_TENANT and sequence.hashes[-1] not in own:
            return OverLimit("pins", len(own) + 1, MAX_PINS_PER_TENANT, self._retry_seconds(own))
        return None

    def add(
        self,
        sequence: TenantSequence,
        block_ids: list[int],
        num_full: int,
        seconds: float,
        attachment: Attachment = _NO_ATTACHMENT,
    ) -> None:
        """Pins a finished sequence for `seconds`. Call this instead of the cache's `free_blocks`.

        `num_full` is the value last given to `cache_full_blocks`. `block_ids` ends with those of
        the attachment. A second pin on the same prefix replaces the first, and lasts until the
        later of their ends.
        """
        own = self._pins.setdefault(sequence.tenant, {})
        self._num_pinned.pop(sequence.tenant, None)
        until = self._cache.clock() + seconds
        if earlier := own.get(sequence.hashes[-1]):
            until = max(until, earlier.until)
            self._cache.free_blocks(earlier.sequence, earlier.block_ids)
        own[sequence.hashes[-1]] = _Pin(sequence, block_ids, num_full, until, attachment)

    def purge(self, tenant: str, scope_id: bytes) -> None:
        """Ends the pins of a scope. An empty `scope_id` means all of the tenant's scopes."""
        own = self._pins.get(tenant, {}).values()
        self._unpin([pin for pin in own if purge_covers(scope_id, pin.sequence.scope_id)])

    def unpin_one(self, tenants: set[str]) -> bool:
        """Ends whichever pin of these tenants would expire first. Returns False if none has one."""
        pins = [pin for tenant in tenants for pin in self._pins.get(tenant, {}).values()]
        self._unpin(sorted(pins, key=lambda pin: pin.until)[:1])
        return bool(pins)

    def refresh(self) -> None:
        """Ends the expired pins, and caches any dropped blocks of the other pins again.

        The index drops pinned blocks only when it has lost its leases, as after a restart of Redis.
        """
        now = self._cache.clock()
        self._unpin([pin for pin in self._all() if pin.until <= now])
        for pin in self._all():
            self._cache.cache_full_blocks(pin.sequence, pin.block_ids, pin.num_full, pin.num_full)
            pin.attachment.restore()

    def _all(self) -> Iterator[_Pin]:
        return (pin for own in self._pins.values() for pin in own.values())

    def _retry_seconds(self, own: dict[bytes, _Pin]) -> float:
        first_end = min((pin.until for pin in own.values()), default=0.0)
        return max(1.0, first_end - self._cache.clock())

    def _unpin(self, pins: list[_Pin]) -> None:
        for pin in pins:
            tenant = pin.sequence.tenant
            del self._pins[tenant][pin.sequence.hashes[-1]]
            self._num_pinned.pop(tenant, None)
            if not self._pins[tenant]:
                del self._pins[tenant]
            self._cache.free_blocks(pin.sequence, pin.block_ids)
