"""The index in Redis promises only the prefixes at which a worker's engine can resume."""

import pytest

from prefixgate_cache.index import Index
from prefixgate_cache.sync import SyncSession
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.vllm.mirror import Mirror, resumable_prefix
from prefixgate_worker.vllm.salts import Namespace
from tests.support.trees import Pool, hashes, mark

CHAIN = hashes(*range(300))  # The index reads 128 blocks at a time as it backs off.


class Pair:
    """A mirror with CHAIN, none of it resumable, and an index that follows the mirror."""

    def __init__(self, index):
        self.mirror, self.pool, self.session = Mirror(400), Pool(index), SyncSession(index)
        self.outbox = Outbox(self.mirror)
        self.outbox.connect()
        self.blocks = self.mirror.extend(Namespace("a", b"x", b"key"), None, CHAIN, resumable=False)

    async def promised(self, chain=CHAIN):
        """Syncs and compares digests. Returns how many blocks both sides expect to be reused."""
        self.outbox.check()
        while self.outbox.pending.is_set():
            message = self.outbox.take_message(self.pool.id)
            self.outbox.answered(message, await self.session.handle(message))
        prefix = resumable_prefix(self.mirror.match("a", chain))
        assert await self.pool.acquire(chain) == (len(prefix), prefix[-1].id if prefix else 0)
        return len(prefix)


@pytest.fixture
async def pair(redis_url):
    index = Index(redis_url)
    yield Pair(index)
    await index.close()


async def test_a_match_backs_off_to_the_deepest_resumable_block(pair):
    assert await pair.promised() == 0
    depths = [1, 43, 44, 171, 172, 299, 300]
    for depth in depths:
        pair.mirror.mark(pair.blocks[depth - 1], True)
        assert await pair.promised() == depth
    assert await pair.promised(CHAIN[:170]) == 44
    for depth in reversed(depths):
        assert await pair.promised() == depth
        pair.mirror.mark(pair.blocks[depth - 1], False)
    assert (await pair.promised(), pair.outbox.num_inventories) == (0, 0)


async def test_a_wrong_flag_in_the_index_is_found_and_repaired(pair):
    pair.mirror.mark(pair.blocks[9], True)
    assert await pair.promised() == 10
    await pair.pool.apply(mark(CHAIN[19], True))
    assert (await pair.promised(), pair.outbox.num_inventories) == (10, 1)
