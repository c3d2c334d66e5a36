"""What the host tier and the store keep, who gets it back, and what is said about it."""

import asyncio
from functools import partial

import pytest

from prefixgate.internal.cache.hashing import PUBLIC, TOKEN_BYTES
from tests.support.checkpoints import HYBRIDS, make_tiny
from tests.support.load import ask
from tests.support.reference import Reference
from tests.support.stores import (
    POOL,
    PROMPT,
    RUN,
    WHOLE,
    loads,
    only_in_store,
    push_out,
    replace_worker,
    reuse,
    store_prompt,
    until_loaded,
    writes,
    written,
)
from tests.support.system import GREEDY, B, eventually, tokens

HOST = {"kv_blocks": POOL, "kv_host_bytes": POOL * B * TOKEN_BYTES}  # as many blocks again
RULES = [{"role": "system", "content": "Answer politely and briefly. " * 19}]
PUBLIC_TOKENS = 2 * RUN + 3 * B  # 561 tokens, in whole blocks
CHAT = [*RULES, {"role": "user", "content": "My account number is 12345. " * 18}]

pytestmark = pytest.mark.slow


async def reused(system, tenant="a"):
    name, [worker] = "prefixgate_reused_tokens_total", system.workers
    return [await worker.metric(name, tenant=tenant, tier=t) for t in ("device", "host", "store")]


async def held(system, tenant="a"):
    name, [worker] = "prefixgate_tenant_tier_tokens", system.workers
    return [await worker.metric(name, tenant=tenant, tier=tier) for tier in ("device", "host")]


@pytest.mark.parametrize("decoder", ["native", "transformers"])
async def test_every_tier_gives_the_cold_answer(folder_store, start, tiny_model, decoder):
    options = {"model": tiny_model, "model_free": False, "threads": 1, "decoder": decoder}
    system = await start(**folder_store.settings(kv_host_bytes="8MiB", **options))

    async def answer():
        return await system.client().generate(
            token_ids=PROMPT, max_tokens=8, logprobs=True, **GREEDY
        )

    cold, from_device = await answer(), await answer()
    await written(system)
    await push_out(system)
    assert await held(system) == [0, WHOLE]
    from_host = await answer()
    assert await reused(system) == [WHOLE, WHOLE, 0]
    await replace_worker(system)
    from_store = await answer()
    assert await reused(system) == [0, 0, WHOLE]

    for each in (from_device, from_host, from_store):
        assert each.token_ids == cold.token_ids
        assert each.logprobs == pytest.approx(cold.logprobs, abs=1e-4)
        assert each.logprobs == from_device.logprobs, "the same steps on the same KV"


@pytest.mark.parametrize(
    "make",
    [HYBRIDS["gated_delta"], partial(make_tiny, model_type="gemma2", max_position_embeddings=2048)],
    ids=["recurrent", "windows"],
)
async def test_every_tier_keeps_a_models_state(folder_store, start, tmp_path, make):
    options = {"model": make(tmp_path / "model"), "model_free": False, "threads": 1}
    system = await start(**folder_store.settings(kv_host_bytes="8MiB", **options))
    client = system.client()

    async def answer():
        reply = await client.generate(token_ids=PROMPT, max_tokens=8, logprobs=True, **GREEDY)
        return reply.token_ids, reply.logprobs

    token_ids, logprobs = cold = await answer()
    expected = Reference(options["model"]).logprobs(PROMPT + token_ids[:-1])[-8:]
    assert logprobs == pytest.approx(expected.amax(dim=1).tolist(), abs=1e-3)
    assert await answer() == cold
    await written(system)
    filling = tokens(system.engine.context_tokens - 1, "all of the device")
    await client.generate(token_ids=filling, max_tokens=1, bypass_cache=True)
    assert await answer() == cold
    on_device, on_host, _ = await reused(system)
    assert on_device + on_host == 2 * WHOLE and on_host
    await replace_worker(system)
    assert await answer() == cold
    assert await reused(system) == [0, 0, WHOLE]


async def test_usage_reasons_and_metrics_tell_what_was_loaded(store, start):
    system = await start(**store.settings())
    a = system.client("a")

    async def outcome(prompt):
        answer = await ask(a, prompt)
        return answer.usage.cached_tokens, answer.usage.loaded_tokens, answer.miss_reason

    await store_prompt(system)
    assert await writes(system, "written") == len(store.objects()) == 3
    assert await outcome(PROMPT) == (WHOLE, WHOLE, "none")
    assert await outcome(PROMPT) == (WHOLE, 0, "none")
    await push_out(system)
    assert await outcome(PROMPT[: RUN + 1]) == (RUN, RUN, "none")
    branch = PROMPT[: RUN + 3 * B] + tokens(B + 1, 2)  # It leaves the second run, so computes it.
    assert (await outcome(branch))[:2] == (RUN, 0)
    assert await outcome(PROMPT) == (WHOLE, WHOLE - RUN - 3 * B, "none")
    await push_out(system)
    assert await outcome(PROMPT[: 2 * RUN] + tokens(40, 1)) == (2 * RUN, 2 * RUN, "new_content")

    total = 2 * WHOLE - 3 * B + 2 * RUN
    assert await system.gateway.metric("prefixgate_loaded_tokens_total", tenant="a") == total
    assert (await reused(system))[2] == total
    assert await loads(system, "loaded") == 4
    assert await writes(system, "written") == 3, "what is stored is not written again"
    await system.settled()


async def test_a_prompt_that_ends_with_a_run_still_computes_its_last_token(folder_store, start):
    system = await start(**folder_store.settings())
    await store_prompt(system, token_ids=PROMPT[:WHOLE])
    assert len(folder_store.objects()) == 3
    cached, loaded = await reuse(system.client(), PROMPT[:WHOLE])
    assert 2 * RUN <= loaded == cached < WHOLE


async def test_a_run_that_an_answer_fills_is_stored_for_the_next_turn(folder_store, start):
    system = await start(**folder_store.settings())
    first = await ask(system.client(), PROMPT[:40], RUN)
    await only_in_store(system)
    assert await reuse(system.client(), PROMPT[:40] + first.token_ids) == (RUN, RUN)


async def test_nothing_stored_hits_for_another_tenant_or_scope(store, start):
    system = await start(**store.settings())
    for tenant, scope in [("a", ""), ("b", ""), ("a", "alice")]:
        await store_prompt(system, tenant, cache_scope=scope)
    assert len({path.rpartition("/")[2] for path in store.objects()}) == 9
    assert len(set(store.read(store.secrets()).values())) == 3


async def test_requests_that_want_the_same_runs_at_once_all_get_them(folder_store, start):
    system = await start(**folder_store.settings())
    await store_prompt(system)
    prompts = [PROMPT + tokens(n, n) for n in range(8)]
    usages = await asyncio.gather(*(reuse(system.client(), each) for each in prompts))
    assert [cached for cached, _ in usages] == [WHOLE] * 8
    assert sum(loaded for _, loaded in usages) == WHOLE, "they were read once"
    await system.settled()


async def test_a_drain_writes_what_is_queued(s3_store, s3_proxy, start):
    system = await start(**s3_store.settings(drain_seconds=20))
    s3_proxy.delay_seconds = 0.1
    await reuse(system.client())
    assert len(s3_store.objects()) < 3
    await replace_worker(system)
    s3_proxy.mend()
    assert await reuse(system.client()) == (WHOLE, WHOLE)


async def test_a_load_holds_up_nobody_and_leaks_nothing_if_cancelled(s3_store, s3_proxy, start):
    system = await start(**s3_store.settings(kv_store_wait_seconds=10))
    await store_prompt(system)
    hold = s3_proxy.hold("GET", "objects/a")
    loading = asyncio.create_task(reuse(system.client()))
    await hold.caught.wait()
    for tenant in "ab":
        await reuse(system.client(tenant), tokens(50, 1))
    assert loading.cancel()
    await system.settled()
    await hold.release()
    await until_loaded(system)


async def test_a_new_worker_loads_a_public_prefix_and_the_runs_behind_it(store, start):
    public = [{"name": "rules", "messages": RULES}]
    system = await start(**store.settings(public_prefixes=public, kv_blocks=128))

    async def answer(tenant):
        return await system.client(tenant).generate(messages=CHAT, max_tokens=4, **GREEDY)

    cold = await answer("a")
    assert (cold.usage.cached_tokens, cold.usage.loaded_tokens) == (PUBLIC_TOKENS, 0)
    await eventually(lambda: (len(store.objects(PUBLIC)), len(store.objects("a"))) == (2, 2))
    await written(system)
    await system.client("b").purge()

    await replace_worker(system)
    assert system.engine.stats.computed_tokens == PUBLIC_TOKENS - 2 * RUN
    own, other = await answer("a"), await answer("b")
    assert (own.usage.cached_tokens, own.usage.loaded_tokens) == (4 * RUN, 4 * RUN - PUBLIC_TOKENS)
    assert (other.usage.cached_tokens, other.usage.loaded_tokens) == (PUBLIC_TOKENS, 0)
    assert own.token_ids == other.token_ids == cold.token_ids


async def test_warm_stores_and_loads_and_pins_what_it_loaded(folder_store, start):
    system = await start(**folder_store.settings(kv_blocks=2 * POOL))
    a = system.client()
    await a.warm(token_ids=PROMPT)
    await only_in_store(system)
    warmed = await a.warm(token_ids=PROMPT, pin_seconds=600)
    assert (warmed.warmed_tokens, warmed.usage.loaded_tokens) == (WHOLE, WHOLE)
    assert (await a.cache_status()).pinned_tokens == WHOLE
    for seed in range(6):
        await reuse(a, tokens(WHOLE, seed))
    assert await reuse(a) == (WHOLE, 0)


async def test_bypass_cache_touches_neither_tier(s3_store, s3_proxy, start):
    system = await start(**s3_store.settings(**HOST))
    a = system.client()

    def calls():
        return [target for _, target in s3_proxy.calls if "/objects/a/" in target]

    await reuse(a)
    await written(system)
    await push_out(system)
    before = calls()
    assert len(before) >= 3
    for prompt in (PROMPT, tokens(WHOLE, 1)):
        assert await reuse(a, prompt, bypass_cache=True) == (0, 0)
    await written(system)
    assert await held(system) == [0, WHOLE]
    await replace_worker(system)
    assert await reuse(a, bypass_cache=True) == (0, 0)
    await written(system)
    assert [each for each in calls() if each not in before] == []
    assert await loads(system, "loaded") == 0
    assert len(s3_store.objects()) == 3


async def test_a_tenant_that_may_cache_nothing_is_not_stored(folder_store, start):
    tenants = {"a": {"max_cached_tokens_per_worker": 0}, "b": {}}
    system = await start(**folder_store.settings(tenants=tenants))
    for tenant in "ab":
        await store_prompt(system, tenant)
    assert [len(folder_store.objects(tenant)) for tenant in "ab"] == [0, 3]
    assert not folder_store.secrets("a")


async def test_a_flood_of_ten_times_the_store_leaves_a_quiet_tenants_share(store, start):
    limit = 16 * 1024
    system = await start(**store.settings(kv_store_bytes=limit))
    quiet = [tokens(WHOLE + 1, seed) for seed in range(2)]
    for prompt in quiet:
        await store_prompt(system, "a", prompt)
    kept, loud = store.objects("a"), system.client("b")
    assert limit / 3 < store.used_bytes("a") <= limit / 2

    object_bytes = store.used_bytes() / len(kept)
    for seed in range(100):
        await reuse(loud, tokens(4 * RUN + 1, f"flood {seed}"))
        await written(system)
        if (await writes(system, "written") - len(kept)) * object_bytes >= 10 * limit:
            break
    else:
        pytest.fail("the flood did not reach the store")

    await eventually(lambda: store.used_bytes() <= limit, 20)
    assert store.objects("a") == kept
    assert store.objects("b")
    for prompt in quiet:
        await push_out(system)
        assert await reuse(system.client("a"), prompt) == (WHOLE, WHOLE)
