"""Finds, takes and retires the snapshots on a request's chain of blocks."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.cache.snapshots import Role, superseded
from prefixgate_worker.kv.snapshot_pool import Part, SnapshotPool
from prefixgate_worker.page_table import PageTable, PartKind
from prefixgate_worker.policy.blocks import Block
from prefixgate_worker.policy.prefix_cache import PrefixCache
from prefixgate_worker.request import Request

# The index counts a request's blocks as used when it hears of the request's end, a little later.
_LEAD_SECONDS = 0.5


class Snapshots:
    def __init__(self, cache: PrefixCache) -> None:
        assert isinstance(cache.pool, SnapshotPool)
        self._cache, self._pool = cache, cache.pool

    def resumable_depth(self, table: PageTable, chain: Sequence[Block]) -> int:
        """Returns the greatest depth of a cached chain at which all of the state is cached.

        With windows alone, that needs no snapshot: a prompt shorter than the window has the pages
        of all its blocks, and so can be resumed after any of them.
        """
        pool, depth = self._pool, len(chain)
        while depth and chain[depth - 1] not in pool.snapshots:
            if table.shape.state_pages:
                depth -= 1
                continue
            gaps = (
                i for i in reversed(table.window_at(depth)) if not pool.part(chain[i], b"window")
            )
            if (gap := next(gaps, None)) is None:
                break
            depth = gap
        return depth

    def parts_at(self, table: PageTable, prefix: Sequence[Block]) -> list[Part]:
        """Returns the parts for resuming after `prefix`: the window's in order, and the state's."""
        parts = [self._pool.part(prefix[i], b"window") for i in table.window_at(len(prefix))]
        parts += [self._pool.part(block, b"state") for block in prefix[-1:]]
        return [part for part in parts if part]

    def take(
        self,
        request: Request,
        depth: int,
        role: Role,
        state: Sequence[int],
        window: Mapping[int, Sequence[int]],
    ) -> bool:
        """Makes a snapshot of the request's pages, or gives the one at `depth` the greater role.

        Returns whether there is a snapshot now. A tenant adds none to a public prefix, where every
        other tenant could time it.
        """
        pool, table = self._pool, request.page_table
        if depth <= request.num_public or not (block := self._block(request, depth - 1)):
            return False
        if snapshot := pool.snapshots.get(block):
            snapshot.role = max(snapshot.role, role)
            return True
        wanted: list[tuple[Block | None, PartKind, Sequence[int]]] = [
            (self._block(request, i), b"window", window.get(i, ())) for i in table.window_at(depth)
        ]
        if table.shape.state_pages:
            wanted.append((block, b"state", state))
        parts = [self._find_or_cache(request, *each) for each in wanted]
        if is_whole := all(parts):
            pool.add_snapshot(block, [*filter(None, parts)], role)
            pool.refresh(block)
            request.has_added_to_cache = True
        self._cache.quotas.recount(request.tenant)
        return is_whole

    def start(self, request: Request, prefix: Sequence[Block]) -> None:
        """Notes that a request first starts after `prefix`, which its latest match returned.

        If more of its blocks are cached, it plans a snapshot at their end.
        """
        pool, table = self._pool, request.page_table
        table.resumed, table.num_matched = len(prefix), max(table.num_matched, table.num_cached)
        resumed = pool.snapshots.get(prefix[-1]) if prefix else None
        if table.num_cached > len(prefix) or not resumed:
            table.plan.add_branch(table.num_cached, resumed)
        if resumed and request.num_public < len(prefix) < request.num_reusable:
            resumed.use(request.spec.is_question)
        missed = (self._block(request, i) for i in range(len(prefix), table.num_cached))
        table.lost_to = next((pool.lost[each] for each in missed if each in pool.lost), None)

    def refresh(self, request: Request, blocks: Sequence[Block]) -> None:
        """Counts the tenant's snapshots at these blocks of a chain as just used.

        A block is of no use without a snapshot after it, so snapshots are evicted after the chain's
        last blocks. The earliest snapshot goes last, because it needs the fewest blocks.
        """
        own = [each for each in blocks if each.tenant == request.tenant]
        for number, block in enumerate(reversed(own)):
            if block in self._pool.snapshots:
                self._pool.refresh(block, _LEAD_SECONDS * (1 + number / len(own)))
        self._cache.quotas.recount(request.tenant)

    def retire(self, request: Request) -> None:
        """Drops the snapshots that an ended request's chat has left behind. Refreshes the rest."""
        pool, chain = self._pool, self._cache.match(request, len(request.hashes))
        first = max(request.num_public, request.num_shared)
        resumed = request.page_table.resumed or 0
        found = {
            n: pool.snapshots[each] for n, each in enumerate(chain, 1) if each in pool.snapshots
        }
        private = {depth: each for depth, each in found.items() if depth > first}
        for depth in superseded(private, resumed):
            if found[depth].role is Role.QUESTION:
                later = (n for n, each in found.items() if n > depth and each.role > Role.TURN)
                end = min(later, default=len(chain))
                self._drop_dead_ends(chain[depth - 1 : end])
            pool.supersede(chain[depth - 1])
        needed = (n for n, each in found.items() if n >= resumed or each.role is Role.QUESTION)
        self.refresh(request, [chain[depth - 1] for depth in needed])

    def drop_unused(self, request: Request, depth: int) -> None:
        """Drops a snapshot that the request has taken, unless another request has wanted it."""
        block = self._block(request, depth - 1)
        snapshot = self._pool.snapshots.get(block) if block else None
        if block and snapshot and snapshot.role is Role.TURN and not snapshot.num_uses:
            self._pool.supersede(block)
            self._cache.quotas.recount(request.tenant)

    def last_pages(self, tenant: str, blocks: Sequence[Block]) -> list[Block]:
        """Returns the last page of each of the tenant's parts in the snapshots of these blocks."""
        pool = self._pool
        parts = (
            part for block in blocks if block in pool.snapshots for part in pool.parts_of(block)
        )
        return [*dict.fromkeys(part.pages[-1] for part in parts if part.block.tenant == tenant)]

    def _drop_dead_ends(self, stretch: Sequence[Block]) -> None:
        """Drops the snapshots of answers that branch off a stretch of a chat, and led nowhere.

        Thinking that the template has dropped is such an answer. A branch with a question or a
        lasting snapshot may be a conversation of its own, and is left alone.
        """
        pool = self._pool
        for block, following in pairwise(stretch):
            for first in [each for each in block.children if each is not following]:
                ends = [each for each in first.subtree() if each in pool.snapshots]
                if all(pool.snapshots[each].role is Role.TURN for each in ends):
                    for each in ends:
                        pool.supersede(each)

    def _block(self, request: Request, index: int) -> Block | None:
        owner = PUBLIC if index < request.num_public else request.tenant
        return self._pool.cached(owner).get(request.hashes[index])

    def _find_or_cache(
        self, request: Request, block: Block | None, kind: PartKind, page_ids: Sequence[int]
    ) -> Part | None:
        if not block:
            return None
        if part := self._pool.part(block, kind):
            return part
        if page_ids and block.tenant == request.tenant:
            return self._pool.cache_part(block, kind, page_ids)
        return None
