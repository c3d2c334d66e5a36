"""Finds, takes and retires the snapshots on a request's chain of blocks."""

from collections.abc import Mapping, Sequence

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.cache.snapshots import Role, superseded
from prefixgate_worker.kv.snapshot_pool import Part, SnapshotPool
from prefixgate_worker.page_table import PageTable, PartKind
from prefixgate_worker.policy.blocks import Block
from prefixgate_worker.policy.prefix_cache import PrefixCache
from prefixgate_worker.request import Request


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
            window = reversed(table.window_at(depth))
            if (
                gap := next((i for i in window if not pool.part(chain[i], b"window")), None)
            ) is None:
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
            request.has_added_to_cache = True
        self._cache.quotas.recount(request.tenant)
        return is_whole

    def use(self, request: Request, prefix: Sequence[Block]) -> None:
        """Notes that a request first starts after `prefix`."""
        if len(prefix) > request.num_public and (snapshot := self._pool.snapshots.get(prefix[-1])):
            snapshot.use(request.spec.is_question)

    def plan_branch(self, table: PageTable, prefix: Sequence[Block], num_matched: int) -> None:
        """Plans a snapshot at the end of a cached chain that a request could not resume from."""
        resumed = self._pool.snapshots.get(prefix[-1]) if prefix else None
        if num_matched > len(prefix) or not resumed:
            table.plan.add_branch(num_matched, resumed)

    def retire(self, request: Request) -> None:
        """Drops the snapshots that an ended request's conversation has left behind."""
        pool, chain = self._pool, self._cache.match(request, len(request.hashes))
        first = max(request.num_public, request.num_shared)
        own = enumerate(chain[first:], first + 1)
        found = {depth: pool.snapshots[block] for depth, block in own if block in pool.snapshots}
        for depth in superseded(found, request.page_table.resumed or 0):
            pool.supersede(chain[depth - 1])
        self._cache.quotas.recount(request.tenant)

    def last_pages(self, tenant: str, blocks: Sequence[Block]) -> list[Block]:
        """Returns the last page of each of the tenant's parts in the snapshots of these blocks."""
        pool = self._pool
        parts = (
            part for block in blocks if block in pool.snapshots for part in pool.parts_of(block)
        )
        return [*dict.fromkeys(part.pages[-1] for part in parts if part.block.tenant == tenant)]

    def _block(self, request: Request, index: int) -> Block | None:
        owner = PUBLIC if index < request.num_public else request.tenant
        return self._pool.cached(owner).get(request.hashes[index])

    def _find_or_cache(
        self, request: Request, block: Block | None, kind: PartKind, page_ids: Sequence[int]
    ) -> Part | None:
        if not block:
            return None
        if part := self._pool.part(block, kind):
            if not part.pages[-1].ref_count:  # It must not be evicted before the rest.
                self._pool.touch(part.pages)
                self._pool.free_blocks(part.pages)
            return part
        if page_ids and block.tenant == request.tenant:
            return self._pool.cache_part(block, kind, page_ids)
        return None
