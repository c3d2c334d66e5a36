"""The index in Redis against a model that finds everything by looking at every entry."""

import asyncio
import random
from dataclasses import dataclass

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate_cache.index import Index
from tests.support.trees import (
    FOREVER,
    Clock,
    Pool,
    acquire_request,
    digest,
    hashes,
    hold,
    mark,
    publishes,
    release,
)

LEASE_SECONDS = 10

# Few values, so that chains share prefixes and lease ids are used again.
chains = st.lists(st.integers(0, 1), min_size=1, max_size=5).map(lambda ids: hashes(*ids))
lease_ids = st.sampled_from([b"p", b"q", b"r"])
tenants = st.sampled_from("aaab")
numbers = st.integers(0, 1)
changes = st.one_of(
    st.builds(publishes, chains, st.integers(0, 50), st.integers(0, 30)),
    st.builds(publishes, chains, st.integers(0, 50), st.integers(0, 30)).map(lambda all: all[-1:]),
    st.builds(publishes, chains, st.integers(0, 50), resumable=st.just(False)),
    st.builds(lambda chain, flag: [mark(chain[-1], flag)], chains, st.booleans()),
    chains.map(lambda chain: [pb.Change(drop=each) for each in chain[:-3:-1]]),
    st.builds(lambda lease_id, chain: [hold(lease_id, chain[-1])], lease_ids, chains),
    lease_ids.map(lambda lease_id: [release(lease_id)]),
)


@dataclass
class Entry:
    block: int
    parent: bytes
    used: float
    unresumable: bool = False


class Model:
    """One tree, with no counts, no order and no digest kept."""

    def __init__(self, clock):
        self.clock = clock
        self.entries = {}
        self.leases = {}  # id -> (hash, deadline)

    def blocks(self):
        return {each: entry.block for each, entry in self.entries.items()}

    def match(self, chain):
        found = enumerate(map(self.entries.get, chain), 1)
        return max((n for n, entry in found if entry and not entry.unresumable), default=0)

    def has_children(self, block_hash):
        return any(entry.parent == block_hash for entry in self.entries.values())

    def evictable(self):
        leased = {each for each, _ in self.leases.values()}
        leaves = [each for each in self.entries if not self.has_children(each)]
        return sorted((self.entries[each].used, each) for each in leaves if each not in leased)

    def use(self, block_hash, when):
        if entry := self.entries.get(block_hash):
            entry.used = max(entry.used, when)

    def remove(self, block_hash):
        entry = self.entries.pop(block_hash)
        self.use(entry.parent, entry.used)
        return entry.block

    def hold(self, lease_id, block_hash):
        if self.leases.get(lease_id, [None])[0] != block_hash:
            self.release(lease_id)
            self.use(block_hash, self.clock())
        self.leases[lease_id] = (block_hash, self.clock() + LEASE_SECONDS)

    def release(self, lease_id):
        if lease_id in self.leases:
            self.use(self.leases.pop(lease_id)[0], self.clock())

    def reap(self):
        for lease_id, (_, deadline) in list(self.leases.items()):
            if deadline <= self.clock():
                self.release(lease_id)

    def apply(self, change):
        match change.WhichOneof("kind"):
            case "publish":
                new, used = change.publish, self.clock() - change.publish.idle_seconds
                if not new.parent or new.parent in self.entries:
                    self.entries.setdefault(new.hash, Entry(0, new.parent, used)).block = new.block
                    self.entries[new.hash].unresumable = new.unresumable
                    self.use(new.hash, used)
            case "mark" if change.mark.hash in self.entries:
                self.entries[change.mark.hash].unresumable = change.mark.unresumable
            case "drop" if change.drop in self.entries and not self.has_children(change.drop):
                self.remove(change.drop)
            case "hold":
                self.hold(change.hold.lease_id, change.hold.hash)
            case "release":
                self.release(change.release)
            case "reset":
                self.entries.clear()

    def evict(self, limit, not_after):
        self.reap()
        evicted = []
        while len(evicted) < limit and (leaves := self.evictable()) and leaves[0][0] <= not_after:
            evicted.append((leaves[0][1], self.remove(leaves[0][1])))
        return evicted

    def describe(self):
        oldest = min(self.evictable(), default=[None])[0]
        unresumable = [each for each, entry in self.entries.items() if entry.unresumable]
        return len(self.entries), digest(self.blocks(), unresumable), oldest, len(self.leases)


class IndexAgainstModel(RuleBasedStateMachine):
    def __init__(self, index, run):
        super().__init__()
        self.index, self.run, self.clock = index, run, index.clock
        self.clock.now = 1000.0
        pool_ids = [Pool(index).id for _ in range(2)]
        self.trees = {
            tenant: [(Pool(index, tenant, each), Model(self.clock)) for each in pool_ids]
            for tenant in "ab"
        }

    @initialize(seed=st.integers(0, 2**32))
    def fill(self, seed):
        """Branching trees with blocks of many ages, which rules alone would seldom build."""
        rng = random.Random(seed)
        for n in (0, 1):
            paths = [hashes(*rng.choices([0, 1], k=rng.randint(1, 5))) for _ in range(6)]
            steps = [publishes(p[: d + 1], 0, rng.randrange(30)) for p in paths for d in range(5)]
            self.apply("a", n, [each[-1:] for each in steps])

    @rule(seconds=st.sampled_from([0.25, 1, 4, LEASE_SECONDS]))
    def wait(self, seconds):
        self.clock.now += seconds

    @rule(tenant=tenants, n=numbers, batch=st.lists(changes, max_size=4))
    def apply(self, tenant, n, batch):
        pool, model = self.trees[tenant][n]
        batch = [change for each in batch for change in each]
        for change in batch:
            model.apply(change)
        model.reap()
        assert self.run(pool.apply(*batch)) == model.describe()

    @rule(n=numbers, seconds=st.sampled_from([4, 9]))
    def renew(self, n, seconds):
        self.clock.now += seconds
        leases = self.trees["a"][n][1].leases
        self.apply("a", n, [[hold(lease_id, each) for lease_id, (each, _) in leases.items()]])

    @rule(tenant=tenants, n=numbers, inventory=st.lists(chains, max_size=4))
    def replace(self, tenant, n, inventory):
        self.apply(tenant, n, [[pb.Change(reset=True)], *map(publishes, inventory)])

    @rule(tenant=tenants, chain=chains, lease_id=lease_ids, step=st.sampled_from([1, -1]))
    def acquire(self, tenant, chain, lease_id, step):
        trees = self.trees[tenant][::step]
        candidates = [pool.id for pool, _ in trees]
        reply = self.run(self.index.acquire(acquire_request(tenant, chain, lease_id, candidates)))
        matches = [model.match(chain) for _, model in trees]
        best = matches.index(max(matches))
        for _, model in trees:
            model.release(lease_id)
        plans = [
            pb.Plan(num_blocks=n, last_block=model.entries[chain[n - 1]].block if n else 0)
            for (_, model), n in zip(trees, matches, strict=True)
        ]
        pool, model = trees[best]
        if length := matches[best]:
            model.hold(lease_id, chain[length - 1])
        assert reply == pb.AcquireResponse(pool_id=pool.id, plan=plans[best], plans=plans)

    @rule(tenant=tenants, n=numbers, limit=st.integers(0, 4), age=st.sampled_from([-FOREVER, 0, 9]))
    def evict(self, tenant, n, limit, age):
        pool, model = self.trees[tenant][n]
        not_after = self.clock.now - age
        evicted, tree = self.run(self.index.evict(tenant, pool.id, limit, not_after))
        assert [(each.hash, each.block) for each in evicted] == model.evict(limit, not_after)
        assert tree == model.describe()

    @rule(tenant=tenants, n=numbers)
    def inspect(self, tenant, n):
        pool, model = self.trees[tenant][n]
        live = {each for each, (_, end) in model.leases.items() if end >= self.clock.now}
        assert (self.run(pool.entries()), self.run(pool.leases())) == (model.blocks(), live)

    def teardown(self):
        """Once the leases have run out everything can go, in the model's order."""
        self.clock.now += LEASE_SECONDS
        for tenant, trees in self.trees.items():
            for n, (_, model) in enumerate(trees):
                self.evict(tenant, n, 512, -FOREVER)
                assert model.describe() == (0, 0, None, 0)


def test_the_index_agrees_with_a_brute_force_model(redis_url):
    loop = asyncio.new_event_loop()
    index = Index(redis_url, lease_seconds=LEASE_SECONDS, clock=Clock())
    try:
        run_state_machine_as_test(
            lambda: IndexAgainstModel(index, loop.run_until_complete),
            settings=settings(max_examples=60, stateful_step_count=40),
        )
    finally:
        loop.run_until_complete(index.close())
        loop.close()
