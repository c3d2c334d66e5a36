"""The block pool: which blocks are free, which tenant holds the others, and their hashes.

A block is either free or held by one tenant. A held block is cached (it can be found by its hash),
referenced (it is in a sequence's block table), or both. A block that is neither becomes free.
A block stays cached only while its parent is cached, so each tenant's cached blocks form a tree.
A cached block is kept while it, or a block below it, has a lifetime.
"""

import heapq
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from prefixgate.internal.cache.hashing import DIGEST_MODULUS, digest_term
from prefixgate_worker.policy.events import Cached, Cause, Dropped, Events, Marked, Ranked


@dataclass(slots=True, eq=False)
class Block:
    """A block from its allocation until it is freed. Its id then goes to a new `Block`."""

    id: int
    tenant: str
    scope_id: bytes
    ref_count: int = 1
    last_used: float = 0.0
    hash: bytes = b""  # empty unless the block is cached
    parent: "Block | None" = None
    children: list["Block"] = field(default_factory=list)
    # Whether the engine can reuse a prefix that ends here. A model with sliding windows or
    # recurrent layers also needs their state at that point, which only some blocks have.
    resumable: bool = True
    tokens: bytes = b""  # the packed ids of a cached block, if its worker has kept them
    kept_until: float = 0.0  # the end of its own lifetime, or 0
    num_keeps: int = 0  # its own lifetime, if it has one, and its children that are kept

    @property
    def rank(self) -> float:
        """Its place in the order of eviction. A lifetime counts as a use in the future."""
        return self.kept_until or self.last_used

    def subtree(self) -> list["Block"]:
        """Returns this block and its descendants, parents before children."""
        blocks = [self]
        for each in blocks:
            blocks.extend(each.children)
        return blocks

    def cached_event(self) -> Cached:
        parent = self.parent.hash if self.parent else b""
        return Cached(self.tenant, self.hash, parent, self.id, self.rank, self.resumable)


@dataclass(slots=True)
class Holding:
    """The blocks that one tenant holds."""

    cached: dict[bytes, Block] = field(default_factory=dict)  # by hash, parents before children
    num_held: int = 0
    num_referenced: int = 0
    digest: int = 0  # a checksum of `cached`, which the index compares with its own
    num_kept: int = 0  # kept blocks that are idle, which means not referenced
    # Heaps of (rank, hash), of evictable blocks and of those with their own lifetimes.
    # An outdated item is skipped when it reaches the top.
    leaves: list[tuple[float, bytes]] = field(default_factory=list)
    lifetimes: list[tuple[float, bytes]] = field(default_factory=list)


class BlockPool:
    """A pool that an index follows by its events and digests, and whose engine zeroes in batches.

    An engine that needs neither overrides `_on_cached`, `_on_dropped` and `_on_freed`.
    """

    def __init__(self, num_blocks: int, clock: Callable[[], float], events: Events) -> None:
        self.num_blocks = num_blocks
        self.holdings: dict[str, Holding] = {}  # only for tenants that hold a block
        self._clock = clock
        self._events = events
        self._held: dict[int, Block] = {}
        # A heap. Taking the lowest ids keeps block tables consecutive, so attention reads in order.
        self._free = list(range(num_blocks))
        self._unerased: list[int] = []

    @property
    def num_free(self) -> int:
        return len(self._free)

    def block(self, block_id: int) -> Block:
        return self._held[block_id]

    def is_held(self, block_id: int) -> bool:
        return block_id in self._held

    def cached(self, tenant: str) -> dict[bytes, Block]:
        """Returns the tenant's cached blocks by hash. The caller must not change the result."""
        holding = self.holdings.get(tenant)
        return holding.cached if holding else {}

    def allocate(self, tenant: str, scope_id: bytes, count: int) -> list[int]:
        """Gives the tenant `count` free blocks, with one reference each, and returns their ids.

        The caller makes sure that enough blocks are free.
        """
        if not count:
            return []
        if (holding := self.holdings.get(tenant)) is None:
            holding = self.holdings[tenant] = Holding()
        holding.num_held += count
        holding.num_referenced += count
        ids = []
        for _ in range(count):
            ids.append(block_id := heapq.heappop(self._free))
            self._held[block_id] = Block(block_id, tenant, scope_id)
        return ids

    def touch(self, blocks: Iterable[Block]) -> None:
        """Adds a reference to each block, which keeps the block from being evicted."""
        for block in blocks:
            if not block.ref_count:
                holding = self.holdings[block.tenant]
                holding.num_referenced += 1
                if block.num_keeps:
                    holding.num_kept -= 1
            block.ref_count += 1

    def free_blocks(self, blocks: Iterable[Block]) -> None:
        """Removes a reference from each block.

        After its last reference, a cached block can be evicted, and any other block is free.
        """
        now = self._clock()
        for block in blocks:
            block.last_used = now
            block.ref_count -= 1
            if block.ref_count:
                continue
            holding = self.holdings[block.tenant]
            holding.num_referenced -= 1
            if block.num_keeps:
                holding.num_kept += 1
            if not block.hash:
                self._reclaim(block)
            elif not block.children:
                self._add_leaf(block)

    def cache_block(self, block: Block, block_hash: bytes, parent: Block | None) -> None:
        """Caches a block under `block_hash`, which must not be cached already.

        The block must be referenced, and its KV must be written.
        """
        holding = self.holdings[block.tenant]
        block.hash, block.parent, block.last_used = block_hash, parent, self._clock()
        holding.cached[block_hash] = block
        if parent:
            parent.children.append(block)
        self._on_cached(holding, block)

    def mark(self, block: Block, resumable: bool) -> None:
        """Sets whether a cached block is resumable. Does nothing for a block that is not cached."""
        if block.hash and block.resumable != resumable:
            holding = self.holdings[block.tenant]
            old = digest_term(block.hash, block.id, block.resumable)
            new = digest_term(block.hash, block.id, resumable)
            holding.digest = (holding.digest - old + new) % DIGEST_MODULUS
            block.resumable = resumable
            self._events.emit(Marked(block.tenant, block.hash, resumable))

    def keep(self, block: Block, until: float) -> None:
        """Sets when a cached block's lifetime ends. With 0, its last use decides its rank again."""
        self._set_lifetime(block, until)
        if not (block.ref_count or block.children):
            self._add_leaf(block)
        self._events.emit(Ranked(block.tenant, block.hash, block.rank))

    def shorten_kept(self, end: Block, count: int) -> int:
        """Moves a block's lifetime towards the root, until `count` fewer idle blocks are kept.

        Returns how many fewer are kept. That is below `count` if the lifetime had to end.
        """
        block: Block | None = end
        num_lost = 0
        while block and block.num_keeps == 1 and num_lost < count:  # No other lifetime keeps it.
            num_lost += not block.ref_count
            block = block.parent
        if block and block.num_keeps == 1:
            self.keep(block, end.kept_until)
        self.keep(end, 0)
        return num_lost

    def limit_lifetimes(self, tenant: str, seconds: float) -> None:
        """Makes each of the tenant's lifetimes end at most `seconds` after its block's last use."""
        for block in self.cached(tenant).values():
            if block.kept_until > block.last_used + seconds:
                self.keep(block, block.last_used + seconds)

    def first_kept(self, tenant: str) -> Block | None:
        """Returns the tenant's block whose own lifetime ends first."""
        holding = self.holdings.get(tenant)
        while holding and holding.lifetimes:
            until, block_hash = holding.lifetimes[0]
            if (block := holding.cached.get(block_hash)) and block.kept_until == until:
                return block
            heapq.heappop(holding.lifetimes)
        return None

    def drop(self, block: Block, cause: Cause) -> None:
        """Removes a block and its descendants from the cache.

        A block that is still referenced becomes free when its last reference goes.
        """
        for each in reversed(block.subtree()):
            if leaf := self._drop_leaf(each, cause):
                self._add_leaf(leaf)

    def oldest_leaf(self, tenant: str) -> Block | None:
        """Returns the tenant's block of the lowest rank that has no children and no references."""
        holding = self.holdings.get(tenant)
        while holding and holding.leaves:
            rank, block_hash = holding.leaves[0]
            block = holding.cached.get(block_hash)
            if block and block.rank == rank and not (block.ref_count or block.children):
                return block
            heapq.heappop(holding.leaves)
        return None

    def evict(
        self, tenant: str, limit: int, not_after: float, cause: Cause, *, by_use: bool = False
    ) -> int:
        """Evicts up to `limit` of the tenant's blocks, oldest leaf first, and returns how many.

        The eviction stops at a block whose rank, or with `by_use` whose last use, is after the time
        `not_after`.
        """
        count = 0
        while count < limit and (block := self.oldest_leaf(tenant)):
            rank = block.rank
            if (block.last_used if by_use else rank) > not_after:
                break
            # A chain's blocks are mostly of one age, so they go without a visit to the heap.
            while block and count < limit and block.rank == rank:
                block, count = self._drop_leaf(block, cause), count + 1
            if block:
                self._add_leaf(block)
        return count

    def take_unerased(self) -> list[int]:
        """Returns the blocks freed since the last call. The engine zeroes them before it computes.

        Since every freed block is zeroed, a purge only has to find the blocks that a tenant holds.
        """
        blocks, self._unerased = self._unerased, []
        return blocks

    def count_leaked(self, in_tables: Iterable[int]) -> int:
        """Counts the blocks that are not free, not cached and not among the ids `in_tables`."""
        accounted = {*in_tables, *(block.id for block in self._all_cached())}
        return self.num_blocks - len(accounted.union(self._free))

    def _all_cached(self) -> Iterator[Block]:
        for holding in self.holdings.values():
            yield from holding.cached.values()

    def _on_cached(self, holding: Holding, block: Block) -> None:
        term = digest_term(block.hash, block.id, block.resumable)
        holding.digest = (holding.digest + term) % DIGEST_MODULUS
        self._events.emit(block.cached_event())

    def _on_dropped(self, holding: Holding, block: Block, cause: Cause) -> None:
        term = digest_term(block.hash, block.id, block.resumable)
        holding.digest = (holding.digest - term) % DIGEST_MODULUS
        self._events.emit(Dropped(block.tenant, block.hash, cause))

    def _on_freed(self, block_id: int) -> None:
        self._unerased.append(block_id)

    def _drop_leaf(self, block: Block, cause: Cause) -> Block | None:
        """Returns the block's parent if that can now be evicted. The caller adds it to the heap."""
        holding = self.holdings[block.tenant]
        self._on_dropped(holding, block, cause)
        if block.kept_until:  # What is left of the prefix stays kept.
            if block.parent and block.parent.kept_until < block.kept_until:
                self._set_lifetime(block.parent, block.kept_until)
            self._set_lifetime(block, 0)
        del holding.cached[block.hash]
        if parent := block.parent:
            parent.children.remove(block)
            if parent.last_used < block.last_used:
                parent.last_used = block.last_used
        block.hash, block.parent, block.tokens = b"", None, b""
        if not block.ref_count:
            self._reclaim(block)
        return parent if parent and not (parent.children or parent.ref_count) else None

    def _add_leaf(self, block: Block) -> None:
        holding = self.holdings[block.tenant]
        heapq.heappush(holding.leaves, (block.rank, block.hash))
        if len(holding.leaves) > 2 * len(holding.cached) + 16:  # Most items are outdated.
            blocks = holding.cached.values()
            holding.leaves = sorted(
                (b.rank, b.hash) for b in blocks if not b.ref_count and not b.children
            )

    def _set_lifetime(self, block: Block, until: float) -> None:
        holding, change = self.holdings[block.tenant], bool(until) - bool(block.kept_until)
        block.kept_until = until
        above: Block | None = block
        while above and change:
            was_kept = bool(above.num_keeps)
            above.num_keeps += change
            change = bool(above.num_keeps) - was_kept
            holding.num_kept += 0 if above.ref_count else change
            above = above.parent
        if until:
            heapq.heappush(holding.lifetimes, (until, block.hash))
            if len(holding.lifetimes) > 2 * len(holding.cached) + 16:  # Most items are outdated.
                blocks = holding.cached.values()
                holding.lifetimes = sorted((b.kept_until, b.hash) for b in blocks if b.kept_until)

    def _reclaim(self, block: Block) -> None:
        holding = self.holdings[block.tenant]
        holding.num_held -= 1
        if not holding.num_held:
            del self.holdings[block.tenant]
        del self._held[block.id]
        heapq.heappush(self._free, block.id)
        self._on_freed(block.id)
