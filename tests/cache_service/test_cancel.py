import asyncio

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
