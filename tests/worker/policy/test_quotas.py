"""Shares, and the scan that finds victims among many tenants."""

import random

import pytest

from prefixgate.internal.cache.eviction import Eviction
from prefixgate.internal.config.tenants import Tenant
from prefixgate_worker.kv.manager import KVManager
from prefixgate_worker.policy.events import Dropped
from prefixgate_worker.policy.quotas import Need, Quotas
from tests.support.system import tokens
from tests.support.trees import Clock
from tests.worker.helpers import B, cache


def crowded(seed, num_tenants):
    rng, clock = random.Random(seed), Clock()
    kv = KVManager(8 * num_tenants, B, 100, clock)
    quotas = [
        {},
        {"weight": 4},
        {"reserved_tokens_per_worker": 3 * B},
        {"max_cached_tokens_per_worker": 6 * B},
    ]
    kv.quotas.update({f"t{n}": Tenant(keys=[], **rng.choice(quotas)) for n in range(num_tenants)})
    while kv.pool.num_free > 5:
        clock.now += rng.random()
        tenant = f"t{rng.randrange(num_tenants)}"
        cache(kv, tenant, tokens(rng.randint(1, 5) * B, rng.random()))
    return kv


@pytest.mark.parametrize("seed", range(20))
def test_the_scan_evicts_what_a_look_at_every_tenant_would(seed, monkeypatch):
    def evicted():
        kv = crowded(seed, 60)
        events = kv.cache.events.subscribe()
        for count in (7, 20, 90):
            assert kv.cache.evict(Need(f"t{seed}", kv.pool.num_free + count))
        return {event for event in events.take() if isinstance(event, Dropped)}

    def everyone(quotas, num_blocks, need, protect, lapsed_before):
        return [quotas.usage(tenant, need) for tenant in quotas.tenants]

    scanned = evicted()
    monkeypatch.setattr(Quotas, "victims", everyone)
    assert scanned == evicted()


def test_the_work_of_an_eviction_follows_its_size_and_not_the_number_of_tenants(monkeypatch):
    kv, sizes = crowded(0, 1000), []
    kv.cache.evict(Need())  # What is over a ceiling.

    def counted(num_blocks, usages, *rest):
        sizes.append(len(usages))
        return Eviction(num_blocks, usages, *rest)

    monkeypatch.setattr("prefixgate_worker.policy.prefix_cache.Eviction", counted)
    assert kv.cache.evict(Need("t0", kv.pool.num_free + 4))
    assert 1 <= sum(sizes) <= 4 + 1


@pytest.mark.parametrize("seed", range(5))
def test_the_shares_add_up_and_never_exceed_the_pool(seed):
    kv = crowded(seed, 50)
    usages = [kv.quotas.usage(tenant) for tenant in kv.pool.holdings]
    shares = sum(each.share for each in usages)
    assert kv.quotas.holders() == {each.tenant: (each.held, each.share) for each in usages}
    assert shares <= kv.pool.num_blocks - kv.quotas.watermark
