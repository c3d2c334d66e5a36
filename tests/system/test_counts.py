"""Usage and counters tell the truth."""

import asyncio
import contextlib

from tests.support.system import GREEDY, B, cached, eventually, tokens


async def test_unique_prompts_count_no_hits_under_preemption(start):
    system = await start(kv_blocks=24)
    clients = [system.client("a"), system.client("b")]
    requests = (cached(clients[n % 2], tokens(3 * B, n), max_tokens=6 * B) for n in range(16))
    assert await asyncio.gather(*requests) == [0] * 16
    assert system.engine.stats.preemptions > 0
    assert await system.gateway.metric("prefixgate_cached_tokens_total") == 0


async def test_a_retry_that_finds_its_own_blocks_counts_no_hit(start):
    system = await start(model_free_step_seconds=0.005)
    request = asyncio.create_task(cached(system.client(), tokens(4 * B, 1), max_tokens=100))
    await eventually(lambda: system.engine.stats.generated_tokens > 3)
    [worker] = system.gateway.model.fleet.serving.values()
    for interrupt in list(worker.on_lost):  # as a broken connection does
        interrupt()
    assert await request == 0
    assert sum(system.engine.stats.reused_blocks.values()) >= 4
    assert await system.gateway.metric("prefixgate_resumed_requests_total") == 1
    assert await system.gateway.metric("prefixgate_prompt_tokens_total") == 4 * B


async def test_summed_usage_equals_the_counters_and_the_work_done(start):
    system = await start()
    usages = {"a": [], "b": []}

    async def one(n):
        tenant = "ab"[n % 2]
        prompt = tokens(40 + n, n % 3)
        answer = await system.client(tenant).generate(token_ids=prompt, max_tokens=n + 1, **GREEDY)
        usages[tenant].append(answer.usage)

    await asyncio.gather(*map(one, range(30)))
    for tenant, each in usages.items():
        labels = {"tenant": tenant, "model": "tiny"}
        for kind in ("prompt", "cached", "completion"):
            total = sum(getattr(usage, f"{kind}_tokens") for usage in each)
            assert (
                await system.gateway.metric(f"prefixgate_{kind}_tokens_total", **labels)
                == total
                > 0
            )
        assert await system.gateway.metric("prefixgate_requests_total", code="OK", **labels) == 15
        first_tokens = "prefixgate_time_to_first_token_seconds_count"
        assert await system.gateway.metric(first_tokens, **labels) == 15
        status = await system.client(tenant).cache_status()
        assert status.cached_tokens == sum(usage.cached_tokens for usage in each)
    every = usages["a"] + usages["b"]
    work = sum(u.prompt_tokens - u.cached_tokens + u.completion_tokens - 1 for u in every)
    assert await system.workers[0].metric("prefixgate_worker_computed_tokens_total") == work
    assert (
        await system.cache_services[0].metric("prefixgate_index_seconds_count", operation="acquire")
        == 30
    )


async def test_a_cancelled_stream_is_metered(start):
    system = await start(model_free_step_seconds=0.005)
    client, prompt = system.client(), tokens(50, 1)
    await cached(client, prompt)
    async with contextlib.aclosing(
        client.stream(token_ids=prompt, max_tokens=3000, **GREEDY)
    ) as stream:
        seen = sum([len((await anext(stream)).token_ids) for _ in range(5)])
    metric = system.gateway.metric
    await eventually(lambda: metric("prefixgate_requests_total", tenant="a", code="CANCELLED"))
    assert await metric("prefixgate_prompt_tokens_total") == 100
    assert await metric("prefixgate_cached_tokens_total") == 48
    assert 1 + seen <= await metric("prefixgate_completion_tokens_total") < 3000
