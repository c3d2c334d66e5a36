"""A block pool in which snapshots are cached beside the blocks.

A snapshot's pages are cached as side branches of its chain:

    block 0 -- block 1 -- block 2 -+- block 3
                  |                +- state page -- state page -- state page
                  +- window page   +- window page

To the policy and the index, a page is one more block of its tenant. So shares, ceilings, lifetimes,
purges and the order of eviction cover snapshots with no rule of their own. A branch is called a
part. Snapshots whose windows overlap share those parts.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from prefixgate.internal.cache.snapshots import Role, Snapshot
from prefixgate_worker.page_table import PartKind, page_hashes
from prefixgate_worker.policy.blocks import Block, BlockPool, Holding
from prefixgate_worker.policy.events import Cause, Events, Leased, Released


@dataclass(eq=False)
class Part:
    """One branch of pages. It is whole while its last page is cached."""

    block: Block
    kind: PartKind
    pages: Sequence[Block]
    users: set[Block] = field(default_factory=set)  # the blocks whose snapshots have this part


class SnapshotPool(BlockPool):
    """A block is resumable while it has a snapshot. A part is leased while it is referenced."""

    def __init__(self, num_blocks: int, clock: Callable[[], float], events: Events) -> None:
        super().__init__(num_blocks, clock, events)
        self.snapshots: dict[Block, Snapshot] = {}
        self.lost: dict[Block, Cause] = {}  # the cached blocks whose snapshots were evicted
        self._parts_of_snapshot: dict[Block, Sequence[Part]] = {}
        self._parts: dict[tuple[Block, PartKind], Part] = {}
        self._by_last_page: dict[Block, Part] = {}

    def part(self, block: Block, kind: PartKind) -> Part | None:
        return self._parts.get((block, kind))

    def parts_of(self, block: Block) -> Sequence[Part]:
        """Returns the parts of the block's snapshot, which it must have."""
        return self._parts_of_snapshot[block]

    def cache_part(self, block: Block, kind: PartKind, page_ids: Sequence[int]) -> Part:
        """Caches referenced pages under a block that has no such part."""
        hashes = page_hashes(block.hash, kind, len(page_ids))
        if remainder := self.cached(block.tenant).get(hashes[0]):  # An eviction took its end.
            self.drop(remainder, Cause.SUPERSEDED)
        pages = [*map(self.block, page_ids)]
        for page, page_hash, parent in zip(pages, hashes, [block, *pages], strict=False):
            page.scope_id = block.scope_id
            self.cache_block(page, page_hash, parent)
        self._parts[block, kind] = self._by_last_page[pages[-1]] = part = Part(block, kind, pages)
        self._lease(pages[-1])
        return part

    def add_snapshot(self, block: Block, parts: Sequence[Part], role: Role) -> None:
        self.snapshots[block], self._parts_of_snapshot[block] = Snapshot(role), parts
        for part in parts:
            part.users.add(block)
        self.lost.pop(block, None)
        self.mark(block, True)

    def refresh(self, block: Block, lead_seconds: float = 0) -> None:
        """Counts the idle parts of a block's snapshot as used, `lead_seconds` from now."""
        used = self._clock() + lead_seconds
        for part in self._parts_of_snapshot[block]:
            last = part.pages[-1]
            if last.tenant == block.tenant and not last.ref_count and last.last_used < used:
                last.last_used = used  # The earlier pages inherit it.
                self.keep(last, last.kept_until)

    def supersede(self, block: Block) -> None:
        """Drops the block's snapshot, except for what is in use or in another snapshot."""
        for part in self._remove_snapshot(block):
            last = part.pages[-1]
            if last.tenant == block.tenant and not (part.users or last.ref_count):
                self.drop(part.pages[0], Cause.SUPERSEDED)

    def cache_block(self, block: Block, block_hash: bytes, parent: Block | None) -> None:
        block.resumable = False
        super().cache_block(block, block_hash, parent)

    def touch(self, blocks: Iterable[Block]) -> None:
        super().touch(blocks := [*blocks])
        for block in blocks:
            if block.ref_count == 1 and block in self._by_last_page:
                self._lease(block)

    def free_blocks(self, blocks: Iterable[Block]) -> None:
        super().free_blocks(blocks := [*blocks])
        for block in blocks:
            if not block.ref_count and block in self._by_last_page:
                self._events.emit(Released(block.tenant, block.hash))

    def _on_dropped(self, holding: Holding, block: Block, cause: Cause) -> None:
        if part := self._by_last_page.pop(block, None):
            del self._parts[part.block, part.kind]
            for user in [*part.users]:
                self._remove_snapshot(user)
                self.lost[user] = cause
            if block.ref_count:
                self._events.emit(Released(block.tenant, block.hash))
        self.lost.pop(block, None)
        super()._on_dropped(holding, block, cause)

    def _remove_snapshot(self, block: Block) -> Sequence[Part]:
        del self.snapshots[block]
        self.mark(block, False)
        for part in (parts := self._parts_of_snapshot.pop(block)):
            part.users.remove(block)
        return parts

    def _lease(self, last_page: Block) -> None:
        """Keeps the index from evicting a part. The page's hash also names the lease."""
        self._events.emit(Leased(last_page.tenant, last_page.hash, last_page.hash))
