"""What Redis does to its clients in production."""

import asyncio
import itertools

import grpc
import pytest

from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.rpc.stubs import CacheStub
from prefixgate.internal.v1.limits_pb2 import Limits, Report
from prefixgate_cli.local.private_redis import find_server
from prefixgate_worker.index_sync.outbox import MAX_CHANGES_PER_UPDATE
from tests.support.load import Load, ask, record_updates, stop_digests
from tests.support.redis_servers import Cluster, Node, Proxy, until
from tests.support.system import B, eventually, tokens
from tests.support.trees import Pool, acquire_request, hashes, publishes, release


@pytest.fixture
async def proxy(own_redis):
    async with Proxy(own_redis.master().port) as proxy:
        proxy.url = own_redis.url.replace(f":{proxy.target_port}", f":{proxy.port}")
        yield proxy


def add_replica(group, master):
    replica = Node(group, find_server(), lines=[f"replicaof 127.0.0.1 {master.port}"])
    until(replica.is_following)
    return replica


async def acquire_status(system, seconds):
    """Asks the cache service as a gateway does."""
    service = system.cache_services[0]
    stub, metadata = CacheStub(system.channel(service.address)), Dialer(service.settings).metadata
    request = acquire_request("a", hashes(1), b"lease", ["pool"])
    return await stub.Acquire(request, metadata=metadata, timeout=seconds).code()


async def test_a_script_whose_reply_is_lost_counts_once(proxy, open_index):
    pool = Pool(open_index(proxy.url, lease_seconds=300))
    await pool.publish(hashes(1))
    await pool.acquire(hashes(1, 2), b"other")  # Both scripts are loaded now.
    proxy.lose_reply_to = b"EVALSHA"
    assert (await pool.apply(*publishes(hashes(1, 2)))).num_entries == 2
    await pool.acquire(hashes(1, 2), b"other")
    proxy.lose_reply_to = b"EVALSHA"
    assert await pool.acquire(hashes(1, 2), b"lease") == (2, 1)
    proxy.lose_reply_to = b"EVALSHA"
    await pool.apply(release(b"lease"))
    assert (proxy.num_lost, await pool.leases(), await pool.evict()) == (3, {b"other"}, [])
    await pool.apply(release(b"other"))
    assert await pool.evict() == [1, 0]


@pytest.mark.slow
async def test_lost_replies_flushed_scripts_and_one_connection_fail_no_request(
    own_redis, proxy, start
):
    system = await start(redis_url=proxy.url, redis_connections=1, kv_blocks=64)
    async with Load(system) as load:
        for _ in range(20):
            proxy.lose_reply_to = b"EVAL"
            await load.more(3)
            own_redis.master().client.script_flush()
    assert proxy.num_lost >= 10
    await system.settled(30)


async def test_a_name_that_moves_to_a_promoted_replica_is_followed(
    group, own_redis, proxy, open_index
):
    """As on a managed service, where the old master stays up, and keeps its connections."""
    old, pool = own_redis.master(), Pool(open_index(proxy.url))
    new = add_replica(group, old)
    await pool.apply()
    new.client.replicaof("NO", "ONE")
    old.client.replicaof("127.0.0.1", new.port)
    proxy.target_port = new.port
    assert (await pool.publish(hashes(1))).num_entries == 1


async def test_a_promoted_replicas_entry_for_a_block_now_anothers_is_a_miss(
    group, own_redis, proxy, start
):
    master = own_redis.master()
    replica = add_replica(group, master)
    system = await start(redis_url=proxy.url, kv_blocks=5)
    a, b, prompt = system.client("a"), system.client("b"), tokens(4 * B + 1, 1)
    await ask(a, prompt)
    await system.settled()
    await eventually(lambda: replica.client.keys("*{a}*:entries"))
    resume_digests = stop_digests(system.workers[0])
    replica.client.replicaof("NO", "ONE")  # It hears nothing of what follows.
    await ask(b, tokens(4 * B + 1, 2))
    assert system.engine.kv.pool.holdings.keys() == {"b"}
    await system.settled()

    proxy.target_port = replica.port
    master.kill()
    assert (await ask(a, prompt, 5)).usage.cached_tokens == 0
    assert system.engine.stats.stale_plans == 1
    resume_digests()
    await system.settled(30)


async def test_a_silent_redis_is_reported_within_the_callers_deadline(own_redis, start):
    system = await start(workers=0, gateways=0, redis_url=own_redis.url)
    own_redis.master().freeze()

    async def blames_redis():
        return await acquire_status(system, 0.5) == grpc.StatusCode.ABORTED

    await eventually(blames_redis)


async def test_a_connection_that_takes_longer_than_a_deadline_is_still_made(proxy, start):
    system = await start(workers=0, gateways=0, redis_url=proxy.url)
    proxy.delay_seconds = 0.4

    async def succeeds():
        return await acquire_status(system, 0.25) == grpc.StatusCode.OK

    await eventually(succeeds)


@pytest.mark.slow
async def test_purging_100000_blocks_goes_in_bounded_steps_between_others_requests(start):
    system = await start(block_size=1, kv_blocks=110_000)
    a, b = system.client("a"), system.client("b")
    for seed in range(25):
        await ask(a, [3 + seed, *tokens(3999, seed)])
    await system.settled(60)
    updates = record_updates(system.cache_services[0])
    purge, seeds, left_when_served = asyncio.create_task(a.purge()), itertools.count(), []
    while not purge.done():
        await ask(b, tokens(8, next(seeds)))
        left_when_served.append(len(system.engine.kv.pool.cached("a")))
    assert await purge == 100_000
    await system.settled(60)

    assert any(0 < left < 100_000 for left in left_when_served)
    assert max(len(changes) for _, changes in updates) <= MAX_CHANGES_PER_UPDATE
    order = "".join(tenant for tenant, changes in updates if changes)
    assert "b" in order.strip("b")
    assert (await system.admin("CheckIndex")).entries == len(system.engine.kv.pool.cached("b"))


@pytest.mark.slow
async def test_a_slot_moved_between_an_acquire_and_its_release(group, open_index):
    cluster = Cluster(group, find_server())
    pool = Pool(open_index(cluster.url, lease_seconds=300))
    await pool.publish(hashes(1, 2))
    for lease_id in (b"first", b"second"):
        await pool.acquire(hashes(1, 2), lease_id)
        before = cluster.master("a")
        cluster.move_slot("a")
        assert cluster.master("a") is not before
    await pool.apply(release(b"first"))
    assert (await pool.leases(), await pool.evict()) == ({b"second"}, [])
    await pool.apply(release(b"second"))
    assert await pool.evict() == [1, 0]


@pytest.mark.slow
async def test_a_slot_that_is_half_moved_under_load_fails_no_request(group, start):
    cluster, loop = Cluster(group, find_server()), asyncio.get_running_loop()
    system = await start(redis_url=cluster.url)
    async with Load(system) as load:

        def serve_meanwhile():
            asyncio.run_coroutine_threadsafe(load.more(40), loop).result()

        await asyncio.to_thread(cluster.move_slot, "a", serve_meanwhile)
        await load.more()
    await system.settled(30)


@pytest.mark.slow
async def test_a_silent_shard_costs_only_its_own_tenants_their_plans(group, start):
    cluster = Cluster(group, find_server())
    system = await start(redis_url=cluster.url, index_timeout_seconds=0.7)
    a, b, prompt = system.client("a"), system.client("b"), tokens(4 * B + 1, 1)
    for client in (a, b):
        await ask(client, prompt)
    shard = cluster.master("a")
    assert shard is not cluster.master("b")
    for node in cluster.nodes:
        node.client.config_set("cluster-node-timeout", 60_000)  # No failover.
    shard.freeze()

    async def only_b_is_planned():
        before = system.engine.stats.reused_blocks["planned"]
        await asyncio.sleep(1.1)  # The gateway is ready to try a again.
        for client in (a, b):
            assert (await ask(client, prompt)).usage.cached_tokens == 4 * B
        return system.engine.stats.reused_blocks["planned"] == before + 4

    await eventually(only_b_is_planned, 20)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["freeze", "kill"])
async def test_a_lost_shard_fails_only_its_own_tenants_reports(group, start, fault):
    cluster = Cluster(group, find_server())
    system = await start(redis_url=cluster.url)
    limits = [Limits(tenant=name, gateway_id="g", tokens_per_minute=10**6) for name in "ab"]

    async def are_answered(*waits):
        reports = [Report(limits=each, wanted_tokens=1) for each in limits]
        return [*await system.gateway.inner.index.report_use(reports, 1)] == [*waits]

    await eventually(lambda: are_answered(0, 0))
    for node in cluster.nodes:
        node.client.config_set("cluster-node-timeout", 60_000)  # No failover.
    getattr(cluster.master("a"), fault)()
    await eventually(lambda: are_answered(-1, 0))
