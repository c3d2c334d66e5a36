"""Three gateway processes hold each limit for over a minute, also while Redis fails.

Run with `-s` to see the figures.
"""

import asyncio
import itertools
import random
import statistics
import time
from bisect import bisect_left
from collections import Counter, defaultdict

import grpc
import pytest

from prefixgate import Error
from prefixgate.internal.runtime.serving import Detached, background
from tests.support.process_system import ProcessSystem
from tests.support.system import GREEDY, B, eventually, tokens

pytestmark = [pytest.mark.slow, pytest.mark.long]

SECONDS = 75
LIMITS = {
    "requests": {"requests_per_minute": 600},
    "tokens": {"tokens_per_minute": 30_000},
    "at-once": {"max_concurrent_requests": 6},
}
SKEWS = {"skewed": (0.8, 0.15, 0.05), "single": (0, 0, 1)}  # the traffic's parts, by gateway
TENANTS = {f"{limit}-{skew}": LIMITS[limit] for limit in LIMITS for skew in SKEWS}
MODEST = {"requests_per_minute": 225, "tokens_per_minute": 12_000, "max_concurrent_requests": 24}


@pytest.fixture
async def system(group, own_redis, tiny_model):
    system = ProcessSystem(
        group,
        model=tiny_model,
        redis_url=own_redis.url,
        tenants=TENANTS | {"modest": MODEST},
        kv_blocks=8192,
        model_free_step_seconds=0.02,
        index_timeout_seconds=0.5,
        log_level="error",
    )
    await system.start(workers=1, gateways=3, cache_services=1)
    yield system
    await system.stop()


class Traffic:
    """Offers each tenant about twice its limit, and records what the tenant gets, and when."""

    def __init__(self, system):
        self.got = defaultdict(list)  # by tenant: times and amounts
        self.at_once = defaultdict(list)  # by tenant: ten samples a second
        self.failures = []  # of the tenant that stays within each gateway's part
        self._clients = {t: [system.client(t, n) for n in range(3)] for t in [*TENANTS, "modest"]}
        self._streaming, self._calls = Counter(), Detached()
        self._chance, self._seeds = random.Random(1), itertools.count()

    async def run(self):
        for client in self._clients["modest"]:  # A gateway's first request is slow.
            await client.generate(token_ids=self._prompt(), max_tokens=1)
        self.started = time.monotonic()
        offers = [self._sample(), self._every(1 / 3, self._modest, itertools.cycle(range(3)))]
        for skew in SKEWS:
            offers += [
                self._every(1 / 20, self._call, f"requests-{skew}", 1),
                self._every(1 / 5, self._call, f"tokens-{skew}", 150),
                *(self._again_and_again(f"at-once-{skew}") for _ in range(12)),
            ]
        async with background(*offers):
            await asyncio.sleep(SECONDS)
        await self._calls.close()

    def minutes(self, tenant):
        """Returns what the tenant got in each minute of the run, a tenth of a second apart."""
        times, amounts = zip(*self.got[tenant], strict=True)
        sums = [0, *itertools.accumulate(amounts)]
        starts = (self.started + n / 10 for n in range(10 * (SECONDS - 60)))
        return [sums[bisect_left(times, at + 60)] - sums[bisect_left(times, at)] for at in starts]

    def over_limit(self, tenant):
        """Returns what the tenant got on average and at most, as parts of its limit."""
        [limit] = TENANTS[tenant].values()
        samples = self.at_once[tenant][10:] if "at-once" in tenant else self.minutes(tenant)
        return statistics.mean(samples) / limit, max(samples) / limit

    async def _every(self, seconds, call, *args):
        for number in itertools.count():
            self._calls.start(call(*args))
            await asyncio.sleep(self.started + number * seconds - time.monotonic())

    async def _again_and_again(self, tenant):
        while True:
            await self._call(tenant, self._chance.randint(200, 400))
            await asyncio.sleep(0.15)

    async def _sample(self):
        while True:
            for tenant in TENANTS:
                self.at_once[tenant].append(self._streaming[tenant])
            await asyncio.sleep(0.1)

    async def _modest(self, gateways):
        client = self._clients["modest"][next(gateways)]
        try:
            await client.generate(token_ids=self._prompt(), max_tokens=4, **GREEDY)
        except Error as error:
            self.failures.append(error)

    async def _call(self, tenant, max_tokens):
        [client] = self._chance.choices(self._clients[tenant], SKEWS[tenant.rpartition("-")[2]])
        prompt, has_begun, counts_tokens = self._prompt(), False, tenant.startswith("tokens")
        try:
            async for chunk in client.stream(token_ids=prompt, max_tokens=max_tokens, **GREEDY):
                num_tokens = len(chunk.token_ids) + (0 if has_begun else len(prompt))
                amount = num_tokens if counts_tokens else int(not has_begun)
                self.got[tenant].append((time.monotonic(), amount))
                self._streaming[tenant] += not has_begun
                has_begun = True
        except Error as error:
            if error.code != grpc.StatusCode.RESOURCE_EXHAUSTED or has_begun:
                self.failures.append(error)
        finally:
            self._streaming[tenant] -= has_begun

    def _prompt(self):
        return tokens(3 * B + 2, next(self._seeds))


def results(traffic, title):
    ratios = {tenant: traffic.over_limit(tenant) for tenant in TENANTS}
    lines = (f"{t}: mean {mean:.3f}, most {most:.3f}" for t, (mean, most) in ratios.items())
    print(f"\n{title}", *lines, sep="\n  ")
    assert not traffic.failures
    return ratios.values()


async def test_each_limit_holds_within_5_percent_however_the_traffic_is_spread(system):
    await (traffic := Traffic(system)).run()
    for mean, most in results(traffic, "With Redis"):
        assert 0.95 <= mean <= most <= 1.05


@pytest.mark.parametrize("fault", ["frozen", "flushed", "gone"])
async def test_without_redis_no_modest_request_fails_and_no_tenant_gets_twice_its_limit(
    system, own_redis, fault
):
    node = own_redis.master()
    begin, end = {
        "frozen": (node.freeze, node.thaw),
        "flushed": (node.client.flushall, node.client.flushall),
        "gone": (node.kill, node.start),
    }[fault]
    running = asyncio.create_task((traffic := Traffic(system)).run())
    for seconds, step in ((31, begin), (22, end)):  # By then each tenant has used its minute.
        await asyncio.sleep(seconds)
        await asyncio.to_thread(step)
    await running
    for _, most in results(traffic, f"With Redis {fault}"):
        assert most <= 2


async def test_a_killed_gateways_slots_are_free_within_10_seconds(system):
    tenant = "at-once-single"
    doomed, other = system.client(tenant, 0), system.client(tenant, 1)
    streams = [doomed.stream(token_ids=tokens(B, n), max_tokens=4000, **GREEDY) for n in range(6)]
    for stream in streams:
        await anext(stream)

    async def is_admitted():
        try:
            return await other.generate(token_ids=tokens(B, 9), max_tokens=1)
        except Error as error:
            assert error.code == grpc.StatusCode.RESOURCE_EXHAUSTED

    await asyncio.sleep(9)  # Leases that were not renewed would have ended by now.
    assert not await is_admitted()
    killed_at = time.monotonic()
    await system.gateways[0].stop()
    await eventually(is_admitted)
    print(f"\nThe slots were free after {(seconds := time.monotonic() - killed_at):.1f} s")
    assert seconds < 10
