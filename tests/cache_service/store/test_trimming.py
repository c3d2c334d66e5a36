"""Who loses objects when the store is over its limit."""

import random

import pytest

from prefixgate.internal.config.tenants import Tenant
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.store import ledger as ledger_module
from prefixgate_cache.store.index import StoreIndex
from prefixgate_cache.store.ledger import Ledger
from prefixgate_cache.store.trimming import Trimmer
from tests.cache_service.stores import SIZE, paths, publish, stored_runs
from tests.support.trees import Clock


class Trimmed:
    def __init__(self, index, location, num_runs, protection_seconds, tenants):
        self.index, self.store = index, StoreIndex(index, str(location))
        self.removed, self.errors = [], []
        self.ledger = Ledger(num_runs * SIZE, protection_seconds, tenants)
        self.trimmer = Trimmer(
            self.store, self.ledger, lambda gone, _: self.removed.extend(gone), self.errors.append
        )

    async def write(self, runs):
        self.index.clock.now += 1
        await publish(self.store, runs)
        self.trimmer.changed.add(runs[0].tenant)
        return runs

    async def trim(self):
        """Returns what went."""
        self.removed.clear()
        await self.trimmer.catch_up()
        while await self.trimmer.keep_to_limit():
            pass
        return self.removed


@pytest.fixture
def trimmed(open_index, redis_url, tmp_path):
    def trimmed(num_runs, protection_seconds, **weights):
        tenants = {name: Tenant(keys=[], weight=weight) for name, weight in weights.items()}
        index = open_index(redis_url, clock=Clock())
        return Trimmed(index, tmp_path, num_runs, protection_seconds, tenants)

    return trimmed


async def test_unprotected_runs_go_in_one_order_of_use_however_short_the_line(trimmed, monkeypatch):
    monkeypatch.setattr(ledger_module, "_MAX_IN_LINE", 3)
    store, rng = trimmed(10, 0), random.Random(0)
    chains = [await store.write(paths(n, 0, tenant=f"t{rng.randrange(30)}")) for n in range(40)]
    await store.trim()
    assert store.removed == [path for chain in chains[:35] for path in reversed(chain)]

    store.index.clock.now += 1
    await stored_runs(store.index, store.store, chains[35])  # The ledger does not hear of it.
    await store.write(paths(1, 2))
    assert await store.trim() == chains[36][::-1]
    assert store.ledger.total == sum(usage.held for usage in store.ledger.usages()) == 10 * SIZE


async def test_a_share_follows_the_weight_and_lapses(trimmed):
    store = trimmed(8, 100, a=3, b=1, idle=1000)
    quiet = await store.write(paths(*range(7)))
    flood = await store.write(paths(*range(9), tenant="b"))
    assert await store.trim() == [quiet[6], *flood[:1:-1]]
    store.index.clock.now += 100
    await store.write(flood[:6])
    assert await store.trim() == quiet[5:1:-1]


async def test_a_shard_that_is_unavailable_holds_up_no_other_and_is_retried(trimmed, monkeypatch):
    store = trimmed(3, 0)
    first, second = await store.write(paths(1, 2, 3, 4)), await store.write(paths(1, tenant="b"))
    evict = store.store.evict

    async def evict_but_a(tenant, *arguments):
        if tenant == "a":
            raise IndexUnavailable("its shard is unavailable")
        return await evict(tenant, *arguments)

    monkeypatch.setattr(store.store, "evict", evict_but_a)
    assert (await store.trim(), len(store.errors)) == (second, 1)
    monkeypatch.undo()
    assert await store.trim() == first[3:]
