"""The cache service's end of one worker's Sync stream."""

import asyncio

from prefixgate.internal.eviction import Eviction, Standing
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate_cache.index import Index, IndexAway, Tree

# Bounds the time that a worker waits for room. It evicts the rest itself.
_MAX_CUTS = 256


class SyncSession:
    def __init__(self, index: Index) -> None:
        self._index = index
        # Each tenant's oldest leaf, as of its last script. A worker checks every tenant when it
        # connects, so choosing a victim needs no visit to each tenant's shard.
        self._oldest: dict[str, float] = {}
        self.last_error = ""

    async def handle(self, request: pb.SyncRequest) -> pb.SyncResponse:
        response = pb.SyncResponse()
        applying = [self._apply(request.pool_id, update, response) for update in request.updates]
        if len(applying) == 1:
            await applying[0]  # The usual case, without the cost of a task.
        else:
            await asyncio.gather(*applying)
        if request.HasField("room"):
            await self._make_room(request.pool_id, request.room, response)
        return response

    async def _apply(self, pool_id: str, update: pb.Update, response: pb.SyncResponse) -> None:
        try:
            tree = await self._index.apply(update.tenant, pool_id, update.changes)
        except IndexAway as error:
            self._fail(update.tenant, error, response)
            return
        self._remember(update.tenant, tree)
        expected = (update.digest.count, update.digest.sum)
        if update.HasField("digest") and (tree.num_entries, tree.digest) != expected:
            response.differing.append(update.tenant)

    async def _make_room(self, pool_id: str, room: pb.Room, response: pb.SyncResponse) -> None:
        standings = [
            Standing(s.tenant, s.held, s.awaited, s.reserved, s.share, s.ceiling)
            for s in room.standings
        ]
        lapsed_before = self._index.clock() - room.protection_seconds
        eviction = Eviction(room.num_blocks, standings, dict(self._oldest), lapsed_before)
        for _ in range(_MAX_CUTS):
            if (cut := eviction.next_cut()) is None:
                return
            try:
                evicted, tree = await self._index.evict(
                    cut.tenant, pool_id, cut.num_blocks, cut.not_after
                )
            except IndexAway as error:
                self._fail(cut.tenant, error, response)
                return
            response.evictions.add(tenant=cut.tenant, entries=evicted)
            self._remember(cut.tenant, tree)
            eviction.record(cut, len(evicted), tree.oldest_leaf)

    def _remember(self, tenant: str, tree: Tree) -> None:
        if tree.oldest_leaf is None:
            self._oldest.pop(tenant, None)
        else:
            self._oldest[tenant] = tree.oldest_leaf

    def _fail(self, tenant: str, error: IndexAway, response: pb.SyncResponse) -> None:
        self.last_error = str(error)
        self._oldest.pop(tenant, None)
        response.failed.append(tenant)
