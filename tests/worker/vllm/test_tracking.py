"""The mirror follows a cache whose events are as the real vLLM's."""

import random

import msgspec
import pytest

from prefixgate.internal.cache.hashing import chain, pack_tokens
from prefixgate_worker.vllm.mirror import Mirror, resumable_prefix
from prefixgate_worker.vllm.salts import Namespace, Salts
from prefixgate_worker.vllm.stock.events import REPORT_REUSED, Event
from prefixgate_worker.vllm.stock.tracking import Following
from tests.support.vllm.cache import Cache
from tests.worker.helpers import B

A, OTHER = Namespace("a", b"x", b"key of a"), Namespace("b", b"x", b"key of b")


class Pair:
    def __init__(self, num_blocks):
        self.cache, self.mirror, self.salts = Cache(num_blocks, B), Mirror(num_blocks), Salts(9)
        self.tracker = Following(self.mirror, self.salts, B)
        self.variants = [{}]  # Each event is sent once for each.

    async def tune_in(self):
        async def probe(salt):
            self.run([7] * B, salt)

        assert await self.tracker.tune_in(probe)
        return self

    def run(self, tokens, salt, *, reports=False):
        table = self.cache.reuse(tokens, salt, reports=reports)
        num_reused = len(table)
        self.cache.compute(table, tokens, salt)
        self.cache.free(table)
        events, self.cache.events = self.cache.events, []
        common = {"block_size": B, "session_id": REPORT_REUSED["session_id"] if reports else None}
        step = [event | common | variant for event in events for variant in self.variants]
        self.tracker.apply(msgspec.convert(step, list[Event]))
        return num_reused

    def cached(self, namespace, tokens):
        hashes = chain(namespace.key, pack_tokens(tokens[:-1]), B)
        return self.mirror.match(namespace.tenant, hashes)

    def expected(self, namespace, tokens):
        return len(resumable_prefix(self.cached(namespace, tokens)))


@pytest.mark.parametrize("reports", [False, True])
@pytest.mark.parametrize("seed", range(5))
async def test_it_foretells_each_hit_through_evictions_and_duplicates(seed, reports):
    pair, rng, num_hits = await Pair(24).tune_in(), random.Random(seed), 0
    for _ in range(1000):
        namespace = rng.choice([A, OTHER])
        tokens = [token for _ in range(rng.randint(2, 6)) for token in [rng.randrange(2)] * B]
        tokens += [9] * rng.randrange(2)  # Without it, vLLM computes the last block again.
        expected = pair.expected(namespace, tokens)
        assert pair.run(tokens, pair.salts.salt(namespace), reports=reports) == expected
        num_hits += bool(expected)
    assert 300 < num_hits < 950


async def test_full_attention_decides_what_is_cached_and_windows_what_is_resumable():
    pair, tokens = Pair(8), [1] * (2 * B + 1)
    windowed = {"group_idx": 0, "kv_cache_spec_kind": "sliding_window"}
    pair.variants = [windowed, {"group_idx": 1}]
    await pair.tune_in()
    pair.run(tokens, pair.salts.salt(A))
    assert pair.expected(A, tokens) == 2
    pair.variants = [windowed, {"group_idx": 1, "medium": "CPU"}]
    pair.run([2] * 8 * B, "a stranger's")
    assert (len(pair.cached(A, tokens)), pair.expected(A, tokens)) == (2, 0)
    assert [*pair.mirror.pool.holdings] == ["a"]


async def test_events_that_come_after_a_purge_list_nothing():
    pair = await Pair(8).tune_in()
    pair.run([1] * B, salt := pair.salts.salt(A))
    pair.salts.purge("a", b"x")
    assert pair.mirror.purge("a", b"x") == 1
    pair.run([1] * 3 * B, salt)
    pair.run([2] * 3 * B, salt)
    assert not pair.mirror.pool.holdings


def test_a_forgotten_scope_never_gets_an_earlier_salt_and_costs_no_other_tenant_its_own():
    salts = Salts(2)
    first, others = salts.salt(A), salts.salt(OTHER)
    for n in range(2):
        salts.salt(A._replace(scope_id=bytes([n])))
    second = salts.salt(A)
    salts.purge("a", b"")
    assert len({first, second, salts.salt(A), Salts(2).salt(A)}) == 4
    assert salts.salt(OTHER) == others


def test_a_full_mirror_drops_the_least_recently_used_of_any_tenant():
    clock = iter(range(1000))
    mirror = Mirror(4, lambda: next(clock))
    a, b, c = (chain(key, pack_tokens([1] * 2 * B), B) for key in (b"a", b"b", b"c"))
    for namespace, hashes in [(A, a), (OTHER, b), (A, a), (A, c)]:
        mirror.extend(namespace, None, hashes)
    assert {t: [*h.cached] for t, h in mirror.pool.holdings.items()} == {"a": a + c}
