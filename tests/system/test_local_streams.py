"""The services as `up` joins them: their per-request streams go over Unix sockets."""

import asyncio

from tests.support.system import GREEDY, B, cached, eventually, tokens


async def test_hits_are_planned_and_evictions_chosen_by_the_index(start, socket_folder):
    system = await start(socket_folder=socket_folder, workers=2, kv_blocks=16)
    client = system.client()
    for seed in range(20):
        prompt = tokens(4 * B + 1, seed)
        assert [await cached(client, prompt) for _ in range(2)] == [0, 4 * B]
    await system.settled()
    stats = [worker.inner.stats for worker in system.workers]
    assert sum(each.reused_blocks["planned"] for each in stats) == 20 * 4
    assert {cause for each in stats for _, cause in each.unlisted_blocks} == {"index"}


async def test_a_cache_service_that_restarts_is_found_again(start, socket_folder):
    system = await start(socket_folder=socket_folder)
    client, prompt, [cache] = system.client(), tokens(4 * B + 1, 0), system.cache_services
    await cached(client, prompt)
    await cache.stop()
    assert await cached(client, prompt) == 4 * B
    assert not system.engine.stats.reused_blocks["planned"]
    await cache.start()

    async def is_planned():
        await cached(client, prompt)
        return system.engine.stats.reused_blocks["planned"]

    await eventually(is_planned)
    await eventually(lambda: system.engine.outbox.connected)


async def test_a_request_moves_off_a_worker_that_stops(start, socket_folder):
    system = await start(socket_folder=socket_folder, workers=2, model_free_step_seconds=0.02)
    asking = asyncio.create_task(cached(system.client(), tokens(40, 0), max_tokens=60))
    [busy] = await eventually(lambda: [w for w in system.workers if w.inner.stats.steps > 2])
    await busy.stop()
    await asking
    assert await system.gateway.metric("prefixgate_resumed_requests_total") == 1


async def test_a_cancel_reaches_the_worker(start, socket_folder):
    system = await start(socket_folder=socket_folder, model_free_step_seconds=0.05)
    call = system.client().generate(token_ids=tokens(40, 0), max_tokens=3000, **GREEDY)
    asking = asyncio.create_task(call)
    await eventually(lambda: system.engine.stats.generated_tokens)
    asking.cancel()
    await system.settled()
    assert not system.engine.requests()
