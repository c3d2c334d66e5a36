"""A lookup that leaves out repeated hashes ends as a whole one does, whatever the index holds."""

import dataclasses
import random
import secrets
from types import SimpleNamespace

import pytest

from prefixgate.internal.cache import hashing
from prefixgate.internal.cache.runs import runs_of
from prefixgate.internal.store.paths import ObjectPath
from prefixgate.internal.v1 import limits_pb2, worker_pb2
from prefixgate_cache.index import Index, tree_keys
from prefixgate_cache.store.index import StoreIndex
from prefixgate_gateway.fleet.router import Router
from prefixgate_gateway.prompt.prompt import Prompt
from tests.cache_service.stores import SCOPE, publish
from tests.support.system import B, tokens
from tests.support.trees import Pool, publishes

NUM_BLOCKS = 600


class Deployment:
    """A real index in place of a gateway's client, and the router before it."""

    def __init__(self, index):
        self.index, self.store = index, StoreIndex(index, "/store")
        self.router = Router(self, 60, metrics=None)
        self.sent_bytes = []

    async def acquire(self, request, seconds):
        self.sent_bytes.append(request.ByteSize())
        return await self.index.acquire(request, self.store.id)

    def release(self, tenant, pool_id, lease_id):
        self.released = pool_id

    async def route(self, prompt, matches, num_stored, loads, num_unresumable=0):
        """Routes a new tenant's prompt, of which each pool has a part. Returns all that follows."""
        tenant, hashes = f"t{secrets.token_hex(8)}", prompt.private_hashes
        workers = {f"w{n}": worker(load, num_stored is not None) for n, load in enumerate(loads)}
        for pool_id, match in zip(workers, matches, strict=True):
            resumable = max(0, match - num_unresumable)
            changes = publishes(hashes[:resumable])
            changes += publishes(hashes[:match], resumable=False)[resumable:]
            await Pool(self.index, tenant, pool_id).apply(*changes)
        runs = runs_of(prompt.all_private_hashes(B), prompt.num_public_blocks, B, "f")
        if num_stored:
            paths = [ObjectPath(tenant, SCOPE, bytes(8), r.name, r.parent) for r in runs]
            await publish(self.store, paths[:num_stored])

        self.sent_bytes, self.released, permit = [], None, Permit(tenant, prompt)
        route = await self.router.route(tenant, prompt, B, workers, 0, 1, permit)
        async with self.index._scripts.connection() as redis:
            leases = [await redis.hvals(tree_keys(tenant, i, ["leases"])[0]) for i in workers]
        chosen = route.worker_id, route.plan, route.stored, route.elsewhere, route.load
        return *chosen, leases, self.released, permit.verdicts


class Permit:
    is_admitted, limiter = False, SimpleNamespace(is_shared=True)

    def __init__(self, tenant, prompt):
        self.verdicts = []
        limits = limits_pb2.Limits(tenant=tenant, gateway_id="g", requests_per_minute=1)
        self._claim = limits_pb2.Claim(
            limits=limits, input_tokens=prompt.num_tokens, block_size=B, run_tokens=256
        )

    def fill_claim(self, claim, given):
        claim.CopyFrom(self._claim)
        claim.public_tokens = given.public_blocks * B

    def accept(self, verdict, given):
        self.verdicts.append(verdict)


def worker(load, has_store):
    status = worker_pb2.WatchResponse(store={"fingerprint": "f"} if has_store else None)
    return SimpleNamespace(
        load=load, own_load=0, status=status, store_is_slow=False, public_blocks=int
    )


def prompt_of(num_tokens, num_public=0, num_repeated=0):
    packed = hashing.pack_tokens(tokens(num_tokens, 0))
    spans = hashing.request_spans(b"key", num_public)
    hashes = hashing.chain_spans(spans, packed, B)[: hashing.reusable_blocks(num_tokens, B)]
    return Prompt(packed, SCOPE, spans, hashes, num_repeated)


@pytest.fixture
async def deployment(redis_url):
    yield Deployment(index := Index(redis_url))
    await index.close()


@pytest.mark.parametrize("seed", range(40))
async def test_the_hint_changes_no_route_lease_or_charge(deployment, seed):
    rng = random.Random(seed)
    whole = prompt_of(
        rng.choice([0, 5]) + rng.choice([592, NUM_BLOCKS]) * B, rng.choice([0, 3, 20])
    )
    num_private, num_workers = len(whole.private_hashes), rng.randint(1, 4)

    def length(most):
        return rng.choice([0, 1, most, most, most - rng.randrange(most // 8), rng.randrange(most)])

    state = (
        [length(num_private) for _ in range(num_workers)],
        rng.choice([None, length(36)]),
        [rng.choice([0, rng.randrange(60_000)]) for _ in range(num_workers)],
        rng.choice([0, 0, 7, 200]),
    )
    expected = await deployment.route(whole, *state)
    hinted = dataclasses.replace(whole, num_repeated_blocks=rng.randrange(280, NUM_BLOCKS + 9))
    assert await deployment.route(hinted, *state) == expected
    assert len(deployment.sent_bytes) <= 2


@pytest.mark.parametrize(
    ("matches", "num_stored", "loads", "num_lookups"),
    [
        pytest.param([580, 100, 0], 35, [900, 0, 0], 1, id="others have the system prompt"),
        pytest.param([0, 0], 0, [0, 0], 1, id="purged"),
        pytest.param([300, 100], None, [0, 0], 2, id="partly evicted"),
        pytest.param([580], 10, [0], 2, id="partly stored"),
        pytest.param([580, 100], None, [50_000, 0], 2, id="its worker is busy"),
    ],
)
async def test_a_second_lookup_is_made_only_if_a_gap_hides_what_decides(
    deployment, matches, num_stored, loads, num_lookups
):
    await deployment.route(prompt_of(NUM_BLOCKS * B + 1, 0, 580), matches, num_stored, loads)
    assert len(deployment.sent_bytes) == num_lookups
    assert deployment.sent_bytes[0] < NUM_BLOCKS * hashing.HASH_BYTES / 5
