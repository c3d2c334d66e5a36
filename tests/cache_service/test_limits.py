"""How Redis counts a tenant's limits for all gateways, on every kind of server."""

import asyncio
import random
import secrets

import pytest

from prefixgate.internal.v1 import limits_pb2 as pb
from prefixgate_cache.index import key_prefix
from prefixgate_cache.store.index import StoreIndex
from prefixgate_gateway.limits.window import Window
from tests.cache_service.stores import paths, publish
from tests.support.trees import Pool, acquire_request, hashes

BLOCK, RUN = 16, 256


class Tenant:
    """Makes claims and reports for a new tenant that has these limits."""

    def __init__(self, index, **limits):
        self.index, self.limits = index, limits
        self.name = f"t{secrets.token_hex(8)}"
        self.pool = Pool(index, self.name)

    def on(self, gateway, **more):
        return pb.Limits(tenant=self.name, gateway_id=gateway, **self.limits | more)

    async def acquire(self, gateway="g", chain=(), key={}, store_id="", runs=(), **claim):  # noqa: B006
        request = acquire_request(self.name, chain, secrets.token_bytes(16), [self.pool.id])
        request.run_chains.extend(runs)
        given = {"input_tokens": 1, "block_size": BLOCK, "run_tokens": RUN} | claim
        request.claim.CopyFrom(pb.Claim(limits=self.on(gateway, **key), **given))
        return await self.index.acquire(request, store_id)

    async def claim(self, *args, **kwargs):
        return (await self.acquire(*args, **kwargs)).verdict

    async def report(self, gateway="g", **fields):
        return await self.index.report(pb.Report(limits=self.on(gateway), **fields)) / 1000

    async def used(self):
        """What another gateway finds. Its claim can never fit, and so counts for nothing."""
        [window] = (await self.claim("onlooker", input_tokens=10**12)).windows
        return window.requests, window.tokens


def slots(*numbers):
    return b"".join(b"%8d" % number for number in numbers)


async def test_gateways_share_the_requests_of_any_minute(index, clock):
    tenant = Tenant(index, requests_per_minute=3)
    for gateway in "abc":
        assert not (await tenant.claim(gateway)).exceeded
        clock.now += 10
    refused = await tenant.claim("a")
    assert (refused.exceeded, refused.retry_seconds) == (pb.LIMIT_REQUESTS, 30)
    assert refused.windows[0] == pb.WindowUse(requests=2, tokens=2, seconds_left=50, has_own=True)
    clock.now += 29.9
    assert (await tenant.claim("d")).exceeded
    clock.now = 1060
    assert not (await tenant.claim("d")).exceeded
    assert (await tenant.claim("d")).retry_seconds == 10


async def test_only_the_input_that_is_not_cached_counts(index):
    tenant, chain = Tenant(index, tokens_per_minute=100), hashes(*range(50))
    size = {"chain": chain, "input_tokens": 52 * BLOCK + 5, "public_tokens": 2 * BLOCK}
    refused = await tenant.acquire(**size)
    assert (refused.verdict.exceeded, refused.verdict.input_tokens) == (pb.LIMIT_TOKENS, 805)
    assert refused.verdict.retry_seconds == 0

    await tenant.pool.publish(chain[:48])
    admitted = await tenant.acquire(output_tokens=16, **size)
    assert (admitted.verdict.exceeded, admitted.verdict.input_tokens) == (0, 37)
    assert admitted.plan.num_blocks == 48
    assert await tenant.used() == (1, 53)


async def test_input_in_the_store_is_cached_too(index):
    tenant, store = Tenant(index, tokens_per_minute=100), StoreIndex(index, "/stores/one")
    runs = paths(1, 2, 3, tenant=tenant.name)
    await publish(store, runs[:2])
    lookup = {"store_id": store.id, "runs": [b"".join(run.name for run in runs)]}
    # The first run is short: it starts after the public prefix.
    verdict = await tenant.claim(input_tokens=2 * RUN + 9, public_tokens=BLOCK, **lookup)
    assert (verdict.exceeded, verdict.input_tokens) == (0, 9)


async def test_a_refused_request_takes_nothing(index):
    tenant = Tenant(index, requests_per_minute=5, tokens_per_minute=50, max_concurrent_requests=9)
    await tenant.pool.publish(chain := hashes(1))
    await tenant.claim(input_tokens=40, slots=slots(1))
    refused = await tenant.acquire(chain=chain, input_tokens=BLOCK + 11, slots=slots(2))
    assert (refused.verdict.exceeded, refused.verdict.retry_seconds) == (pb.LIMIT_TOKENS, 60)
    assert not refused.plans
    assert await tenant.pool.leases() == set()
    assert await tenant.used() == (1, 40)
    assert (await tenant.claim(slots=slots(*range(10, 30)))).num_slots == 8


async def test_a_keys_rates_apply_beside_its_tenants(index):
    tenant = Tenant(index, requests_per_minute=3)
    one, other = ({"key": name, "key_requests_per_minute": 2} for name in ("one", "other"))
    verdicts = [await tenant.claim(key=key) for key in (one, one, one, other, other)]
    assert [(bool(each.exceeded), each.is_keys) for each in verdicts] == [
        *[(False, False)] * 2,
        (True, True),
        (False, False),
        (True, False),
    ]


async def test_a_slot_is_free_when_it_has_ended_or_its_lease_has(index, clock):
    tenant = Tenant(index, max_concurrent_requests=3)
    assert (await tenant.claim("a", slots=slots(1, 2))).num_slots == 2
    assert (await tenant.claim("b", slots=slots(3, 4))).num_slots == 1
    assert (await tenant.claim("b", slots=slots(3, 4))).num_slots == 1, "a retry counts once"
    assert (await tenant.claim("c", slots=slots(5))).exceeded == pb.LIMIT_CONCURRENCY

    await tenant.report("a", ended_slots=slots(1))
    assert (await tenant.claim("c", slots=slots(5))).num_slots == 1
    assert (await tenant.claim("c", slots=slots(6), ended_slots=slots(5))).num_slots == 1

    clock.now += 7
    await tenant.report("b", held_slots=slots(3))
    assert (await tenant.claim("d", slots=slots(7))).exceeded
    clock.now += 1
    assert (await tenant.claim("d", slots=slots(7, 8, 9))).num_slots == 2


async def test_output_is_granted_while_there_is_any_room(index, clock):
    tenant = Tenant(index, tokens_per_minute=100)
    await tenant.claim("a", input_tokens=60)
    clock.now += 20
    assert [await tenant.report("b", wanted_tokens=30) for _ in range(3)] == [0, 0, 40]
    assert await tenant.used() == (1, 120)
    assert await tenant.report("b", tokens=-21, wanted_tokens=5) == 0
    assert await tenant.used() == (1, 104)


async def test_a_gateway_replaces_its_own_part_of_a_window_and_no_other(index, clock):
    tenant = Tenant(index, tokens_per_minute=1000)
    await tenant.claim("a", input_tokens=7)
    await tenant.claim("b", input_tokens=500)
    seconds = [pb.Second(age_seconds=50, requests=2, tokens=20), pb.Second(requests=1, tokens=100)]
    for _ in range(2):
        await tenant.report("b", windows=[pb.Window(seconds=seconds)])
    assert await tenant.used() == (4, 127)
    clock.now += 10
    assert await tenant.used() == (2, 107)


async def test_one_batch_reports_for_tenants_on_every_shard(index):
    tenants = [Tenant(index, tokens_per_minute=1000) for _ in range(30)]
    await tenants[0].used()  # The client now knows the shards.
    reports = [pb.Report(limits=each.on("g"), tokens=n + 1) for n, each in enumerate(tenants)]
    assert await asyncio.gather(*map(index.report, reports)) == [0] * len(reports)
    assert [await each.used() for each in tenants] == [(0, n + 1) for n in range(30)]


async def test_every_key_expires(index, servers):
    tenant = Tenant(index, requests_per_minute=1, max_concurrent_requests=1)
    await tenant.claim(key={"key": "k", "key_tokens_per_minute": 9}, slots=slots(1))
    client = servers.master(tenant.name).client
    lives = [client.ttl(key) for key in client.scan_iter(f"{key_prefix(tenant.name)}*")]
    assert len(lives) == 3
    assert all(0 < seconds <= 61 for seconds in lives)


@pytest.mark.parametrize("seed", range(2))
async def test_redis_and_the_gateway_keep_the_same_window(index, clock, seed):
    chance, tenant, window = random.Random(seed), Tenant(index, tokens_per_minute=5000), Window()
    admitted = []
    for _ in range(150):
        clock.now += chance.choice([0, 0.25, 0.5, 3, 9])
        window.expire(clock.now)
        if chance.random() < 0.3:
            await tenant.report(tokens=(change := chance.choice([-900, -40, 300])))
            window.add(clock.now, 0, change)
        elif (verdict := await tenant.claim(input_tokens=(n := chance.randint(1, 900)))).exceeded:
            wait = window.seconds_until_freed(clock.now, tokens=window.tokens + n - 5000)
            assert verdict.retry_seconds == wait
        else:
            assert window.tokens + n <= 5000
            window.add(clock.now, 1, n)
            admitted.append(clock.now)
        assert await tenant.used() == (window.requests, window.tokens)
        # A request stays in the window for a minute, and for under a second more.
        ages = [clock.now - each for each in admitted]
        assert sum(age < 60 for age in ages) <= window.requests <= sum(age < 61 for age in ages)
