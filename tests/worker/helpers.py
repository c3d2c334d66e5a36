"""An engine without gRPC, Redis or a model, which a test steps by hand."""

import os
import time

from prefixgate.internal.cache import scopes
from prefixgate.internal.cache.hashing import TOKEN_BYTES, pack_tokens
from prefixgate.internal.config.tenants import Tenant
from prefixgate.internal.settings.worker import ComputeOptions
from prefixgate.internal.v1.worker_pb2 import RunRequest
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.kv.snapshot_pool import SnapshotPool
from prefixgate_worker.model_free import ModelFreeRunner
from prefixgate_worker.request import Request
from prefixgate_worker.runner import NO_STATE, StateShape
from tests.support.system import VOCAB, expected_tokens

B = 4
# What a model-free runner keeps beside its blocks.
SHAPES = {
    "recurrent": StateShape(state_pages=3),
    "windows": StateShape(window_pages=2, window_blocks=3),
    "both": StateShape(state_pages=2, window_pages=1, window_blocks=2),
}


def make_engine(
    num_blocks=20_000,
    tenants=None,
    grammars=None,
    host_blocks=0,
    storage=None,
    clock=time.monotonic,
    shape=NO_STATE,
    **options,
):
    runner = ModelFreeRunner(num_blocks, B, VOCAB, 0, host_blocks * B * TOKEN_BYTES, shape)
    parts = {"grammars": grammars, "storage": storage, "max_tenant_labels": 10, "clock": clock}
    engine = Engine(runner, B, ComputeOptions(**options), **parts)
    engine.kv.quotas.update(
        {name: Tenant(keys=[], **quota) for name, quota in (tenants or {}).items()}
    )
    return engine


def make_request(tenant, prompt, max_tokens=1, block_size=B, **fields):
    spec = RunRequest(
        tenant=tenant,
        token_ids=pack_tokens(prompt),
        lease_id=os.urandom(16),
        max_tokens=max_tokens,
        **{"namespace_key": tenant.encode(), "scope_id": b"scope"} | fields,
    )
    return Request(spec, block_size)


def of_user(user, num_shared=0):
    """Returns the fields of an end user's request. Without a `user`, it is in their scope."""
    fields = {"scope_id": scopes.scope_id(b"secret", "", "", user)}
    return fields | {"user_key": user.encode(), "num_shared_blocks": num_shared} if user else fields


def purge_of(user):
    return scopes.purge_id(b"secret", "", "", user)


def any_lifetimes(rng):
    """Returns the fields that ask for no lifetime, or for one or both kinds."""
    instructions = {"num_blocks": rng.randrange(8), "seconds": rng.choice([0, 0, 20, 3600])}
    return {"keep_seconds": rng.choice([0, 0, 3, 300, 3600]), "kept_instructions": instructions}


def assert_counts_are_right(kv):
    """Counts each tenant's referenced and kept blocks afresh, and checks each snapshot's pages."""
    if isinstance(kv.pool, SnapshotPool):
        cached = [block for each in kv.pool.holdings.values() for block in each.cached.values()]
        assert {block for block in cached if block.resumable} == kv.pool.snapshots.keys()
        for block in kv.pool.snapshots:
            assert all(page.hash for part in kv.pool.parts_of(block) for page in part.pages)
    held = [kv.pool.block(n) for n in range(kv.pool.num_blocks) if kv.pool.is_held(n)]
    for tenant, holding in kv.pool.holdings.items():
        kept = set()
        for block in holding.cached.values():
            above = block if block.kept_until else None
            while above:
                kept.add(above)
                above = above.parent
        assert holding.num_kept == sum(not block.ref_count for block in kept)
        assert holding.num_referenced == sum(b.tenant == tenant and b.ref_count > 0 for b in held)


def submit(engine, *arguments, **fields):
    engine.submit(request := make_request(*arguments, **fields))
    return request


def cache(kv, tenant, prompt):
    """Takes a new prompt through the KV manager, as if it had been computed."""
    request = make_request(tenant, prompt)
    kv.allocate(request, request.num_blocks_needed)
    request.num_computed = len(prompt)
    kv.cache_full_blocks(request)
    kv.free(request)
    return request


async def steps(engine, count):
    for _ in range(count):
        await engine.step()


async def steps_until_done(engine, request):
    for count in range(1, 1000):
        await engine.step()
        if request.done:
            return count
    raise AssertionError("it never ended")


async def pin(engine, tenant, prompt):
    await steps_until_done(engine, submit(engine, tenant, prompt, 0, pin_seconds=600))


def assert_right(request):
    prompt, answer = request.tokens[: request.num_input], request.tokens[request.num_input :]
    assert request.finish_reason and not request.refusal
    assert list(answer) == expected_tokens(prompt, len(answer))
