"""The step loop, without gRPC, Redis or a model."""

import asyncio
import contextlib
import random

import pytest

from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.runtime.serving import background
from prefixgate_worker.engine import erasure, status
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.page_table import page_hashes
from prefixgate_worker.policy.events import Cause, Dropped
from prefixgate_worker.runner import NO_STATE, DeviceLost
from tests.support.system import tokens
from tests.worker.helpers import (
    SHAPES,
    B,
    any_lifetimes,
    assert_counts_are_right,
    assert_right,
    make_engine,
    of_user,
    purge_of,
    steps,
    submit,
)

USERS = ("", "ann", "bob")


async def purge_user(engine, tenant, user, requests):
    """Purges one user, and checks that exactly that user's blocks and requests have gone."""
    own = [r for r in requests if r.tenant == tenant and r.spec.user_key == user.encode()]
    private = {block_hash for r in own for block_hash in r.hashes[r.num_shared :]}
    for kind, count in [(b"state", 3), (b"window", 2)]:
        private |= {page for each in private for page in page_hashes(each, kind, count)}
    events = engine.kv.cache.events.subscribe()
    await erasure.purge(engine, tenant, purge_of(user))
    purged = {e.hash for e in events.take() if isinstance(e, Dropped) and e.cause is Cause.PURGE}
    assert purged <= private and private.isdisjoint(engine.kv.pool.cached(tenant))
    assert all(request.done for request in own)


@pytest.mark.parametrize(
    ("seed", "state"), [*enumerate([""] * 12), *enumerate(sorted([*SHAPES] * 4))]
)
async def test_under_any_mix_every_request_ends_right_and_no_block_leaks(seed, state):
    rng, now = random.Random(seed), [1.0]
    quotas = [
        {},
        {"weight": 5},
        {"max_cached_tokens_per_worker": 24},
        {"reserved_tokens_per_worker": 400},
        {"idle_ttl_seconds": 60},
    ]
    tenants = {name: rng.choice(quotas) for name in "abcde"}
    engine = make_engine(
        50 * (1 + SHAPES[state].window_pages) if state else 40,
        tenants,
        shape=SHAPES.get(state, NO_STATE),
        host_blocks=rng.choice([0, 0, 40]),
        clock=lambda: now[0],
        step_tokens=rng.choice([1, 7, 64]),
        max_running_requests=rng.choice([1, 3, 64]),
    )
    requests, warms, cancelled, outbox = [], [], set(), Outbox(engine.kv.cache)
    async with background(engine.run()):
        for _ in range(300):
            tenant, action = rng.choice("abcde"), rng.random()
            stem = tokens(rng.randrange(60), rng.randrange(3))
            prompt = stem + tokens(rng.randrange(1, 40), rng.random())
            fields = of_user(rng.choice(USERS), len(stem) // B) | any_lifetimes(rng)
            fields |= {"instruction_tokens": len(stem), "history_tokens": max(0, len(prompt) - 5)}
            fields |= {"may_end_early": len(prompt) % 2, "is_question": len(stem) % 2}
            if action < 0.7:
                fields |= {"allowed_tokens": 2} if rng.random() < 0.1 else {}  # It will pause.
                requests.append(submit(engine, tenant, prompt, rng.randrange(1, 60), **fields))
            elif action < 0.75:
                fields |= {"num_shared_blocks": 1, "pin_seconds": 600}
                with contextlib.suppress(Refusal):
                    warms.append(submit(engine, tenant, tokens(2 * B, len(stem) % 3), 0, **fields))
            elif action < 0.77:
                await erasure.purge(engine, tenant)
                assert engine.kv.quotas.held(tenant) == 0
            elif action < 0.82:
                await purge_user(engine, tenant, rng.choice(USERS[1:]), requests + warms)
            elif action < 0.9:
                now[0] += rng.choice([1, 10, 400])
                erasure.sweep(engine)
            elif live := engine.requests():
                cancelled.add(victim := rng.choice(live))
                engine.end(victim)
            for _ in range(rng.randrange(12)):
                await asyncio.sleep(0)
            assert status.num_leaked(engine) == 0
            assert_counts_are_right(engine.kv)
        for request in requests:
            request.allowed_tokens = request.spec.max_tokens
        engine.wake()
        await asyncio.wait_for(asyncio.gather(*(request.ended() for request in requests)), 30)
        finished = [r for r in requests if r not in cancelled and not r.refusal]
        assert len(finished) > 25
        assert {r.refusal.code.name for r in requests if r.refusal} <= {"ABORTED"}
        for request in finished:
            assert_right(request)
            assert len(request.logprobs) == request.spec.max_tokens
        for tenant in tenants:
            await erasure.purge(engine, tenant)
    assert (engine.kv.pool.num_free, engine.kv.pool.holdings) == (engine.kv.pool.num_blocks, {})
    assert not any(map(outbox.lease_ids, tenants))
    assert not any(engine.runner.blocks)


def fail_on(engine, token_id, error):
    """The runner writes the whole step's KV, and then raises if the step has this token."""
    step = engine.runner.step

    def failing(chunks):
        sampled = step(chunks)
        if any(token_id in chunk.token_ids and not chunk.start for chunk in chunks):
            raise error
        return sampled

    engine.runner.step = failing


@pytest.mark.parametrize("shape", [NO_STATE, *SHAPES.values()], ids=str)
async def test_when_the_runner_raises_for_one_request_only_that_one_ends(shape):
    engine = make_engine(shape=shape)
    fail_on(engine, 0, ValueError("no good"))
    others = [submit(engine, "ab"[n % 2], tokens(10, n), max_tokens=20) for n in range(7)]
    await steps(engine, 4)
    bad = submit(engine, "c", [0, *tokens(10, 9)])
    others.append(submit(engine, "c", tokens(10, 10), max_tokens=5))
    await steps(engine, 16)
    assert (bad.refusal.code.name, bad.logprobs) == ("INTERNAL", [])
    assert "no good" not in bad.refusal.message
    assert not engine.kv.match(bad), "what a failed step wrote must not be cached"
    for request in others:
        assert_right(request)


async def test_a_lost_device_ends_the_engine():
    engine = make_engine()
    fail_on(engine, 0, DeviceLost())
    submit(engine, "a", [0])
    with pytest.raises(DeviceLost):
        await engine.run()
