"""What the index does, on every kind of server. Only the URL differs between them."""

import asyncio
import random
import re
import secrets

import pytest

from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate_cache import index as index_module
from prefixgate_cache import scripts
from prefixgate_cache.index import MAX_EVICTED_PER_SCRIPT, POOL_TTL_SECONDS, tree_keys
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.store.index import KEY_SECONDS, StoreIndex
from tests.cache_service.stores import SCOPE, paths, publish, stored_runs
from tests.support.certificates import make_certificates
from tests.support.system import eventually
from tests.support.trees import FOREVER, Pool, acquire_request, digest, hashes, hold, release


@pytest.fixture
def pool(index):
    return Pool(index)


@pytest.fixture
def store(index):
    return StoreIndex(index, f"/stores/{secrets.token_hex(8)}")


def lives(servers, pool):
    """Seconds left for each of the pool's keys that exists; -1 for one that never expires."""
    client = servers.master(pool.tenant).client
    ttls = {key.rpartition(":")[2]: client.ttl(key) for key in tree_keys(pool.tenant, pool.id)}
    return {name: ttl for name, ttl in ttls.items() if ttl != -2}


async def test_acquire_finds_the_longest_prefix(pool):
    assert await pool.acquire(hashes(1)) == (0, 0)
    await pool.publish(hashes(*range(33)), first_block=100)
    for length in range(1, 34):
        assert await pool.acquire(hashes(*range(length))) == (length, 99 + length)
        assert await pool.acquire(hashes(*range(length), 99, 99, 99)) == (length, 99 + length)
    assert await pool.acquire(hashes(1, 2)) == await pool.acquire([]) == (0, 0)


async def test_tenants_and_pools_share_nothing(index, pool):
    await pool.publish(hashes(1, 2))
    for n, other in enumerate([Pool(index), *(Pool(index, t, pool.id) for t in "bcdef")]):
        assert await other.acquire(hashes(1, 2)) == (0, 0)
        await other.publish(hashes(1), first_block=10 + n)
        assert await other.evict() == [10 + n]
    assert await pool.acquire(hashes(1, 2)) == (2, 1)


async def test_every_match_is_returned_and_the_first_of_the_deepest_is_leased(index):
    pools, chain = [Pool(index) for _ in range(4)], hashes(1, 2, 3, 4)
    for pool, length in zip(pools, (1, 3, 0, 3), strict=True):
        await pool.publish(chain[:length], first_block=10 * pools.index(pool))
    reply = await index.acquire(acquire_request("a", chain, b"l", [pool.id for pool in pools]))
    assert [(p.num_blocks, p.last_block) for p in reply.plans] == [(1, 0), (3, 12), (0, 0), (3, 32)]
    assert (reply.pool_id, reply.plan) == (pools[1].id, reply.plans[1])
    assert [await pool.leases() for pool in pools] == [set(), {b"l"}, set(), set()]


async def test_a_block_without_its_parent_is_refused(pool):
    parent, child = hashes(1, 2)
    tree = await pool.apply(pb.Change(publish=pb.Entry(hash=child, parent=parent, block=1)))
    assert (tree.num_entries, await pool.entries()) == (0, {})


async def test_an_exposed_parent_competes_at_once(pool):
    await pool.publish(hashes(1, 2, 3), first_block=10, idle_seconds=30)
    await pool.publish(hashes(4, 5), first_block=20, idle_seconds=20)
    await pool.publish(hashes(6), first_block=30, idle_seconds=10)
    assert await pool.evict(4) == [12, 11, 10, 21]
    assert await pool.evict(not_after=985) == [20]


async def test_a_lease_protects_its_block_and_the_ancestors_until_released(pool):
    await pool.publish(hashes(1, 2, 3))
    await pool.acquire(hashes(1, 2), b"first")
    await pool.acquire(hashes(1, 2), b"second")
    assert await pool.evict() == [2]
    await pool.apply(release(b"first"), release(b"first"))
    assert await pool.evict() == []
    await pool.apply(release(b"second"))
    assert await pool.evict() == [1, 0]


async def test_a_lease_expires_unless_renewed(pool, clock):
    await pool.publish(hashes(1), first_block=1)
    await pool.publish(hashes(2), first_block=2)
    await pool.acquire(hashes(1), b"abandoned")
    await pool.acquire(hashes(2), b"renewed")
    clock.now += 9
    await pool.apply(hold(b"renewed", hashes(2)[0]))
    assert await pool.evict() == []
    clock.now += 2
    assert await pool.leases() == {b"renewed"}
    assert await pool.evict() == [1]


async def test_a_retried_acquire_counts_once_even_on_another_pool(servers, index):
    first, second, chain = Pool(index), Pool(index), hashes(1)
    for each in (first, second):
        await each.publish(chain)
    for order in ((first, second), (first, second), (second, first)):
        await index.acquire(acquire_request("a", chain, b"l", [each.id for each in order]))
    assert (await first.leases(), await second.leases()) == (set(), {b"l"})
    assert lives(servers, first).keys() == {"entries", "leaves"}
    assert min(lives(servers, first).values()) > 0
    await second.apply(release(b"l"))
    assert await first.evict() == await second.evict() == [0]


async def test_a_reset_forgets_entries_and_keeps_leases(pool):
    await pool.publish(hashes(1, 2))
    await pool.publish(hashes(3), first_block=5)
    await pool.acquire(hashes(1, 2))
    await pool.apply(pb.Change(reset=True))
    tree = await pool.publish(hashes(1, 2), first_block=7)
    entries = dict(zip(hashes(1, 2), (7, 8), strict=True))
    assert (await pool.entries(), tree.digest) == (entries, digest(entries))
    assert await pool.evict() == []


async def test_the_digest_in_lua_equals_the_one_in_python(pool):
    rng = random.Random(0)
    entries = {b"\xff" * 16: 2**31 - 1, bytes(16): 0}
    entries |= {rng.randbytes(16): rng.getrandbits(rng.choice([8, 20, 31])) for _ in range(1500)}
    listed = {}
    while len(listed) < len(entries):
        batch = list(entries.items())[len(listed) :][: rng.randrange(1, 300)]
        tree = await pool.apply(*(pb.Change(publish=pb.Entry(hash=h, block=b)) for h, b in batch))
        listed.update(batch)
        assert (tree.num_entries, tree.digest) == (len(listed), digest(listed))
    assert await pool.entries() == listed  # It takes several pages.
    while listed:
        dropped = list(listed)[: rng.randrange(1, 300)]
        tree = await pool.apply(*(pb.Change(drop=each) for each in dropped))
        listed = {each: block for each, block in listed.items() if each not in dropped}
        assert (tree.num_entries, tree.digest) == (len(listed), digest(listed))


async def test_one_script_evicts_a_bounded_number(pool):
    await pool.publish(hashes(*range(MAX_EVICTED_PER_SCRIPT + 10)))
    assert len(await pool.evict(10**6)) == MAX_EVICTED_PER_SCRIPT


async def test_every_key_has_a_life_which_only_the_worker_extends(servers, pool):
    await pool.publish(hashes(1))
    await pool.publish(hashes(2))
    for key in tree_keys(pool.tenant, pool.id):
        servers.master(pool.tenant).client.expire(key, 30)
    await pool.acquire(hashes(1))
    ttls = lives(servers, pool)
    assert len(ttls) == 5
    assert all(0 < ttl <= POOL_TTL_SECONDS for ttl in ttls.values())
    assert max(ttls["entries"], ttls["leaves"]) <= 30
    await pool.apply()
    assert min(lives(servers, pool).values()) > 30


async def test_an_abandoned_pool_leaves_nothing(servers, pool, monkeypatch):
    monkeypatch.setattr(index_module, "POOL_TTL_SECONDS", 1)
    await pool.publish(hashes(1, 2))
    await pool.acquire(hashes(1))
    await eventually(lambda: not lives(servers, pool))


async def test_an_emptied_pool_leaves_nothing(servers, pool):
    await pool.publish(hashes(1, 2))
    await pool.acquire(hashes(1, 2))
    await pool.apply(release(b"lease"), *(pb.Change(drop=h) for h in reversed(hashes(1, 2))))
    assert lives(servers, pool) == {}


@pytest.mark.parametrize("chain_length", [1, 64])
async def test_a_block_takes_under_300_bytes(servers, pool, chain_length):
    """Chains of one block are the worst case: each entry is a leaf too."""
    rng = random.Random(0)
    for start in range(0, 2560, 256):
        changes = []
        for block in range(start, start + 256):
            parent = changes[-1].publish.hash if block % chain_length else b""
            entry = pb.Entry(hash=rng.randbytes(16), parent=parent, block=block)
            changes.append(pb.Change(publish=entry))
        tree = await pool.apply(*changes)
    client = servers.master(pool.tenant).client
    used = sum(client.memory_usage(key, samples=0) or 0 for key in tree_keys(pool.tenant, pool.id))
    assert tree.num_entries == 2560
    assert used / 2560 < 300


async def test_scripts_are_sent_again_after_script_flush(servers, pool):
    def flush():
        for node in servers.masters():
            node.client.script_flush()

    flush()
    await pool.publish(hashes(1, 2))
    flush()
    assert await pool.acquire(hashes(1)) == (1, 0)
    flush()
    assert await pool.evict() == [1]
    flush()
    await pool.apply(release(b"lease"))
    assert await pool.evict() == [0]


async def test_more_callers_than_connections(servers, open_index, clock, monkeypatch):
    monkeypatch.setattr(scripts, "_CALL_TIMEOUT_SECONDS", 60)  # The machine may be busy.
    pool = Pool(open_index(servers.url, max_connections=2, clock=clock))
    await pool.publish(hashes(1, 2))
    leases = [b"%d" % n for n in range(200)]
    plans = await asyncio.gather(*(pool.acquire(hashes(1, 2), lease) for lease in leases))
    assert (set(plans), await pool.leases()) == ({(2, 1)}, set(leases))
    await asyncio.gather(*(pool.apply(release(lease)) for lease in leases[1:]))
    assert await pool.evict() == []
    await pool.apply(release(leases[0]))
    assert await pool.evict() == [1, 0]


async def test_calls_that_are_made_together_share_a_round_trip_and_load_their_script(
    index, pool, servers
):
    await pool.publish(hashes(1, 2))
    client = servers.master("a").client
    client.script_flush()
    client.config_resetstat()
    leases = [b"%d" % n for n in range(40)]
    plans = await asyncio.gather(*(pool.acquire(hashes(1, 2), lease) for lease in leases))
    assert client.info("stats")["total_reads_processed"] < 20
    assert (set(plans), await pool.leases()) == ({(2, 1)}, set(leases))


async def test_a_call_that_fails_takes_no_other_in_its_round_trip_with_it(index, pool, servers):
    broken = Pool(index)
    await pool.publish(hashes(1, 2))
    servers.master("a").client.set(tree_keys("a", broken.id)[0], "of the wrong type", ex=60)
    calls = (each.acquire(hashes(1, 2)) for each in (broken, pool, broken, pool))
    results = await asyncio.gather(*calls, return_exceptions=True)
    assert results[1::2] == [(2, 1)] * 2
    assert all(isinstance(each, IndexUnavailable) for each in results[::2])


async def test_a_wrong_password_is_an_outage_and_is_not_quoted(servers, open_index):
    for pattern in ("(?<=://:)[^@]+", "(?<=sentinel_password=)[^&]+"):
        if (url := re.sub(pattern, "hunter2", servers.url)) != servers.url:
            with pytest.raises(IndexUnavailable, match=r"(?i)password|auth") as caught:
                await Pool(open_index(url)).apply()
            assert "hunter2" not in str(caught.value)


async def test_the_url_alone_decides_on_tls_and_on_whom_to_trust(servers, open_index, tmp_path):
    url = servers.url.replace("redis", "rediss", 1)
    if servers.url.startswith("rediss"):
        stranger = make_certificates(tmp_path).ca
        url = re.sub("(?<=ssl_ca_certs=)[^&]+", str(stranger), servers.url)
    with pytest.raises(IndexUnavailable):
        await Pool(open_index(url)).apply()


async def test_acquire_finds_stored_runs_beside_the_pools_and_marks_them_used(
    index, pool, store, clock
):
    first, second = paths(*range(9)), paths(20, 21)
    await publish(store, first)
    clock.now += 1
    await publish(store, second)
    await pool.publish(hashes(1, 2))
    clock.now += 1
    request = acquire_request("a", hashes(1, 2), b"lease", [pool.id])
    request.run_chains.extend([b"".join(p.name for p in paths(*range(9), 99)), b"", bytes(16)])
    reply = await index.acquire(request, store.id)
    assert (reply.plan.num_blocks, reply.stored_runs) == (2, [9, 0, 0])
    assert not (await index.acquire(request)).stored_runs
    assert await store.evict("a", 10**6, clock.now - 1) == (second[::-1], (900, clock.now))
    for length in range(10):
        assert await stored_runs(index, store, paths(*range(length), 99, 99)) == length
    assert await stored_runs(index, StoreIndex(index, "/another"), first) == 0
    assert await stored_runs(index, store, paths(*range(9), tenant="b")) == 0


async def test_the_store_lists_a_run_once_and_only_after_its_parent(store):
    chain = paths(1, 2, 3)
    assert await publish(store, chain[1:]) == [False, False]
    assert await publish(store, chain) == await publish(store, chain) == [True] * 3
    rewritten = chain[0]._replace(secret_id=b"8 others")
    assert await publish(store, [rewritten], size=2**32 - 1) == [True]
    misplaced = [chain[2]._replace(parent=b""), paths(1, 5)[1]._replace(scope_id=bytes(16))]
    assert await publish(store, misplaced) == [False, False]
    assert [each.path for each in await store.entries("a")] == [rewritten, *chain[1:]]
    assert (await store.describe("a")).num_bytes == 2**32 + 199

    assert await store.drop("a", chain[:2]) == []  # They have children.
    assert (await store.evict("a", 1, FOREVER))[0] == [chain[2]]
    assert await store.drop("a", chain[::-1]) == [chain[1]]  # The root has another secret now.
    assert await store.evict("a", 1, FOREVER) == ([rewritten], (0, None))


async def test_the_store_erases_a_scope_or_a_tenant_and_leaves_no_key(servers, store):
    kept = paths(1, 2, scope_id=SCOPE[:-1] + b"\xff")
    await publish(store, [*paths(*range(MAX_EVICTED_PER_SCRIPT + 9)), *paths(0, 7), *kept])
    client = servers.master("a").client
    assert [client.ttl(key) > KEY_SECONDS for key in store.keys("a")].count(True) == 3
    await store.erase("a", SCOPE)
    assert [each.path for each in await store.entries("a")] == kept
    assert (await store.describe("a")).num_bytes == 200
    await store.erase("a")
    assert not client.exists(*store.keys("a"))


async def test_one_replica_at_a_time_has_the_housekeeping_and_its_news(store):
    await store.announce("a")
    assert await store.claim("first", 60) == (True, ["a"])
    await store.announce("b")
    await store.resign("second")
    assert await store.claim("second", 60) is None
    assert await store.claim("first", 60) == (False, ["b"])
    await store.resign("first")
    assert await store.claim("second", 0.01) == (True, [])
    assert await eventually(lambda: store.claim("first", 60)) == (True, [])
