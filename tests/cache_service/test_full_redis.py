"""Redis at its `maxmemory`: the limit holds, and only hits are lost."""

import asyncio

import pytest

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate_cache import sync
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.store.index import StoreIndex
from prefixgate_cli.local.private_redis import find_server
from prefixgate_cli.replay import fleet
from prefixgate_cli.replay.trace import Row
from prefixgate_worker.index_sync import checks
from tests.cache_service.stores import SCOPE, paths, publish
from tests.support.load import Load, ask
from tests.support.needs import program
from tests.support.redis_servers import Cluster, Sentinels, Standalone
from tests.support.system import B, eventually, tokens
from tests.support.trees import FOREVER, Clock, Pool, digest, hashes, hold, publishes, release

MB = 1 << 20
FULL, UNLIMITED = 1, 0


@pytest.fixture(
    params=[
        pytest.param((Standalone, None), id="standalone"),
        pytest.param((Standalone, "redis-server"), id="redis", marks=pytest.mark.slow),
        pytest.param((Standalone, "valkey-server"), id="valkey", marks=pytest.mark.slow),
        pytest.param((Sentinels, None), id="sentinel", marks=pytest.mark.slow),
        pytest.param((Cluster, None), id="cluster", marks=pytest.mark.slow),
    ]
)
def servers(request, group):
    topology, name = request.param
    return topology(group, program(name) if name else find_server())


def limit(servers, num_bytes):
    servers.master("a").client.config_set("maxmemory", num_bytes)


def used(servers):
    memory = servers.master("a").client.info("memory")
    return memory["used_memory"] - memory["mem_not_counted_for_evict"]


async def test_batches_that_release_and_then_publish_stop_at_the_limit(servers, open_index):
    pool = Pool(open_index(servers.url, lease_seconds=300))
    await pool.publish(root := hashes(0))
    await pool.apply(*(hold(b"%d" % n, root[0]) for n in range(40)))
    limit(servers, most := used(servers) + MB // 2)
    for n in range(40):
        tree = await pool.apply(release(b"%d" % n), *publishes(hashes(n + 1, *range(400))))
    assert used(servers) < most + MB // 2
    assert tree.num_entries > 400 and tree.num_leases == 0


async def test_a_full_redis_keeps_its_refcounts_and_can_be_emptied(servers, open_index):
    pool, chain = Pool(open_index(servers.url, lease_seconds=300)), hashes(1, 2, 3)
    await pool.publish(chain)
    await pool.acquire(chain, b"first")
    limit(servers, FULL)
    servers.master("a").client.script_flush()
    with pytest.raises(IndexUnavailable, match="maxmemory"):
        await pool.acquire(chain, b"first")  # A retry, which begins by releasing.
    await pool.apply(hold(b"second", chain[1]), release(b"first"), *publishes(hashes(9)))
    assert (await pool.leases(), await pool.evict()) == ({b"second"}, [2])
    await pool.apply(release(b"second"), pb.Change(drop=chain[1]))
    assert await pool.entries() == {chain[0]: 0}
    await pool.apply(pb.Change(reset=True))
    assert servers.master("a").client.dbsize() == 0


async def test_a_full_redis_lists_no_run_and_lets_the_store_be_emptied(own_redis, open_index):
    store, chain = StoreIndex(open_index(own_redis.url), "/store"), paths(1, 2, 3)
    await publish(store, chain)
    limit(own_redis, FULL)
    with pytest.raises(IndexUnavailable, match="maxmemory"):
        await publish(store, paths(4))
    await store.announce("a")
    assert await store.claim("replica", 60) == (True, ["a"])
    assert (await store.evict("a", 1, FOREVER))[0] == [chain[2]]
    assert await store.drop("a", [chain[1]]) == [chain[1]]
    await store.erase("a", SCOPE)
    await store.resign("replica")
    assert own_redis.master().client.dbsize() == 0


async def test_an_inventory_waits_for_room_unless_it_would_make_some(own_redis, open_index):
    pool = Pool(open_index(own_redis.url, clock=(clock := Clock())))
    session = sync.SyncSession(pool.index)

    async def wants_inventory(chain):
        expected = pb.Digest(count=len(chain), sum=digest({h: n for n, h in enumerate(chain)}))
        update = pb.Update(tenant="a", digest=expected)
        return bool(
            (await session.handle(pb.SyncRequest(pool_id=pool.id, updates=[update]))).differing
        )

    await pool.publish(hashes(1, 2))
    limit(own_redis, FULL)
    assert await wants_inventory(hashes(1))
    assert not await wants_inventory(hashes(1, 2, 3))
    limit(own_redis, UNLIMITED)
    assert not await wants_inventory(hashes(1, 2, 3))
    clock.now += sync.REFILL_SECONDS
    assert await wants_inventory(hashes(1, 2, 3))


async def test_a_fleet_serves_and_purges_without_resending_and_then_recovers(
    own_redis, start, monkeypatch, capsys
):
    monkeypatch.setattr(checks, "CHECK_SECONDS", 0.05)
    monkeypatch.setattr(sync, "REFILL_SECONDS", 0.5)
    system = await start(redis_url=own_redis.url, kv_blocks=64, tenants={n: {} for n in "abc"})
    await ask(system.client("c"), tokens(4 * B + 1, 1))
    await system.settled()
    limit(own_redis, FULL)
    assert await system.client("c").purge() == 4 * B
    await eventually(lambda: not own_redis.master().client.keys("*{c}*"))

    before = system.outbox.num_inventories
    async with Load(system) as load:
        assert any(answer.usage.cached_tokens for answer in await load.more(40))
    await asyncio.sleep(0.6)
    assert system.outbox.num_inventories == before
    assert await system.cache_services[0].metric("prefixgate_index_errors_total")
    assert "maxmemory" in capsys.readouterr().out

    limit(own_redis, UNLIMITED)
    await system.settled()


async def test_replay_gives_no_figure_once_a_block_was_left_out(own_redis, monkeypatch):
    acquire = fleet.Index.acquire

    async def fill_after_acquire(*arguments):
        reply = await acquire(*arguments)
        limit(own_redis, FULL)
        return reply

    monkeypatch.setattr(fleet.Index, "acquire", fill_after_acquire)
    with pytest.raises(ConfigError, match=r"would be wrong.*maxmemory"):
        await fleet.replay([Row(0, "a", 1025, [1, 2])], [fleet.Shape(8)], own_redis.url)
