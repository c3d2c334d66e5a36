"""The scheduler and the pool, without gRPC, Redis or a model."""

import asyncio
import os
import random
from collections import Counter

import pytest

from prefixgate.internal.cache.hashing import pack_tokens
from prefixgate.internal.config.settings import ComputeOptions
from prefixgate.internal.config.tenants import Tenant
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.v1.worker_pb2 import RunRequest
from prefixgate_worker.engine import erasure
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.kv.pins import MAX_PINS_PER_TENANT
from prefixgate_worker.model_free import ModelFreeRunner
from prefixgate_worker.request import Request
from tests.support.system import VOCAB, expected_tokens, tokens

B = 4


def make_engine(num_blocks=20_000, tenants=None, **options):
    engine = Engine(ModelFreeRunner(num_blocks, B, VOCAB), B, ComputeOptions(**options))
    engine.quotas.set({name: Tenant(keys=[], **quota) for name, quota in (tenants or {}).items()})
    return engine


def submit(engine, tenant, prompt, max_tokens=1, **fields):
    spec = RunRequest(
        tenant=tenant,
        namespace_key=tenant.encode(),
        scope_id=b"scope",
        token_ids=pack_tokens(prompt),
        lease_id=os.urandom(16),
        max_tokens=max_tokens,
        **fields,
    )
    request = Request(spec, B)
    engine.submit(request)
    return request


async def steps(engine, count):
    for _ in range(count):
        await engine._step()


def computed(requests):
    totals = Counter()
    for request in requests:
        done = len(request.tokens) - 1 if request.done else request.num_computed
        totals[request.tenant] += done - (request.cached_tokens or 0)
    return totals


@pytest.mark.parametrize("weight", [1, 3, 20])
async def test_busy_tenants_compute_in_proportion_to_their_weights(weight):
    engine = make_engine(tenants={"a": {"weight": weight}, "b": {}}, step_tokens=256)
    requests = [submit(engine, "a", tokens(2000, n)) for n in range(20)]
    requests += [submit(engine, "b", tokens(100, n)) for n in range(200)]
    await steps(engine, 100)
    totals = computed(requests)
    assert totals.total() == 100 * 256
    assert totals["a"] / totals["b"] == pytest.approx(weight, rel=0.1)


async def test_cached_tokens_are_not_charged():
    engine = make_engine(step_tokens=128)
    prefix = tokens(1000, 0)
    submit(engine, "a", prefix)
    await steps(engine, 8)
    requests = [submit(engine, "a", prefix + tokens(32, n)) for n in range(200)]
    requests += [submit(engine, "b", tokens(1032, n)) for n in range(20)]
    await steps(engine, 40)
    totals = computed(requests)
    assert totals["a"] == pytest.approx(totals["b"], rel=0.1)


@pytest.mark.parametrize(("scheduling", "is_served"), [("fair", True), ("first-come", False)])
async def test_a_quiet_tenants_warm_request_is_in_the_very_next_step(scheduling, is_served):
    engine = make_engine(step_tokens=256, scheduling=scheduling)
    prefix = tokens(2048, 0)
    submit(engine, "quiet", prefix)
    await steps(engine, 8)
    for n in range(32):
        submit(engine, "loud", tokens(2048, n + 1))
    for n in range(20):
        await steps(engine, n % 3)
        request = submit(engine, "quiet", prefix + tokens(32, n + 100))
        await steps(engine, 1)
        assert request.done == is_served


async def test_decoding_goes_on_in_every_step_of_a_long_prefill():
    engine = make_engine(step_tokens=64)
    chat = submit(engine, "a", tokens(5, 1), max_tokens=100)
    long = submit(engine, "a", tokens(2000, 2))
    await steps(engine, 20)
    assert (len(chat.logprobs), long.num_computed) == (20, 20 * 63 - 4)


@pytest.mark.parametrize("seed", range(12))
async def test_under_any_mix_every_request_ends_right_and_no_block_leaks(seed):
    rng = random.Random(seed)
    quotas = [
        {},
        {"weight": 5},
        {"max_cached_tokens_per_worker": 24},
        {"reserved_tokens_per_worker": 400},
    ]
    tenants = {name: rng.choice(quotas) for name in "abcde"}
    engine = make_engine(
        40, tenants, step_tokens=rng.choice([1, 7, 64]), max_running_requests=rng.choice([1, 3, 64])
    )
    requests, cancelled = [], set()
    async with background(engine.run()):
        for _ in range(300):
            tenant, action = rng.choice("abcde"), rng.random()
            prompt = tokens(rng.randrange(60), rng.randrange(3)) + tokens(
                rng.randrange(1, 40), rng.random()
            )
            if action < 0.75:
                requests.append(submit(engine, tenant, prompt, rng.randrange(1, 60)))
            elif action < 0.8 and engine.quotas.standing(tenant).share > 20:
                submit(engine, tenant, tokens(2 * B, rng.randrange(3)), 0, pin_seconds=600)
            elif action < 0.83:
                await erasure.purge(engine, tenant)
                assert engine.quotas.held(tenant) == 0
            elif live := engine.requests():
                cancelled.add(victim := rng.choice(live))
                engine.end(victim)
            for _ in range(rng.randrange(12)):
                await asyncio.sleep(0)
            users = [*engine.requests(), *engine.pins.requests()]
            assert engine.pool.count_leaked(b for user in users for b in user.blocks) == 0
        await asyncio.wait_for(asyncio.gather(*(request.ended() for request in requests)), 30)
        finished = [r for r in requests if r not in cancelled and not r.refusal]
        assert len(finished) > 25
        assert {r.refusal.code.name for r in requests if r.refusal} <= {"ABORTED"}
        for request in finished:
            prompt, answer = (
                request.tokens[: request.num_input],
                request.tokens[request.num_input :],
            )
            assert list(answer) == expected_tokens(prompt, request.spec.max_tokens)
        for tenant in tenants:
            await erasure.purge(engine, tenant)
    assert (engine.pool.num_free, engine.pool.holdings, engine.outbox.leases) == (40, {}, {})
    assert not any(engine.runner.blocks)


async def steps_until_done(engine, request):
    for count in range(1, 1000):
        await engine._step()
        if request.done:
            return count
    raise AssertionError("it never ended")


async def test_a_quiet_tenant_with_a_full_share_overtakes_one_that_waits_for_room():
    engine = make_engine(1000, step_tokens=128)
    prefix = tokens(200, 0)
    for n in range(40):
        await steps_until_done(engine, submit(engine, "quiet", prefix + tokens(100, n + 1)))
    for n in range(32):
        submit(engine, "loud", tokens(500, n + 100), max_tokens=300)
    for n in range(30):
        await steps(engine, 10)
        assert (
            await steps_until_done(engine, submit(engine, "quiet", prefix + tokens(32, n + 500)))
            == 1
        )


async def test_a_slow_decode_saves_up_no_credit():
    engine = make_engine(step_tokens=128)
    submit(engine, "b", tokens(4, 0), max_tokens=5000)
    prompt = tokens(10_000, 1)
    await steps_until_done(engine, submit(engine, "a", prompt))
    for tenant in "bc":
        submit(engine, tenant, tokens(10_000, 2))
    await steps(engine, 1)
    assert await steps_until_done(engine, submit(engine, "a", [*prompt, 5])) == 1


async def pin(engine, tenant, prompt):
    await steps_until_done(engine, submit(engine, tenant, prompt, 0, pin_seconds=600))


async def test_a_tenants_own_pins_give_way_before_anothers_share():
    engine = make_engine(100)
    await steps_until_done(engine, submit(engine, "victim", tokens(45 * B, 1)))
    await pin(engine, "hog", tokens(49 * B, 2))
    await steps_until_done(engine, submit(engine, "hog", tokens(48 * B, 3)))
    assert (engine.quotas.held("victim"), [*engine.pins.requests()]) == (45, [])


async def test_a_request_that_can_never_fit_ends_no_ones_pins():
    engine = make_engine(100, {"r": {"reserved_tokens_per_worker": 20 * B}})
    await steps_until_done(engine, submit(engine, "r", tokens(20 * B, 1)))
    await pin(engine, "victim", tokens(5 * B, 2))
    await steps_until_done(engine, request := submit(engine, "hog", tokens(90 * B, 3)))
    assert "reservations" in request.refusal.message
    assert len(engine.pins.pinned_hashes("victim")) == 5


async def test_pins_are_limited_in_number_but_can_still_be_renewed():
    engine = make_engine()
    for n in range(MAX_PINS_PER_TENANT):
        await pin(engine, "a", tokens(B, n))
    await pin(engine, "a", tokens(B, 0))
    with pytest.raises(Refusal, match="256 pins"):
        await pin(engine, "a", tokens(B, "one more"))
