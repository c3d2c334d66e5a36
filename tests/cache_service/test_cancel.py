import asyncio

import pytest

from prefixgate_cache.index import Index


async def test_a_cancel_is_never_lost_at_whatever_point_of_a_script_it_comes(redis_url):
    index = Index(redis_url)

    async def keep_applying():
        while True:
            await index.apply("a", "cancelled", [])

    for delay in range(60):
        task = asyncio.create_task(keep_applying())
        for _ in range(delay):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=5)
        ended = task.done()
        while task.cancel():
            await asyncio.sleep(0.001)
        assert ended, f"it ran on after a cancel {delay} turns in"
    await index.close()


@pytest.mark.slow
async def test_a_cancel_that_meets_a_dead_connection_is_still_a_cancel(own_redis, open_index):
    index, node = open_index(own_redis.url), own_redis.master()
    for delay in range(6):
        await index.apply("a", "cancelled", [])
        node.kill()
        task = asyncio.create_task(index.apply("a", "cancelled", []))
        for _ in range(delay):
            await asyncio.sleep(0)
        was_running = task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        assert task.cancelled() == was_running, f"a cancel {delay} turns in was lost"
        node.start()
