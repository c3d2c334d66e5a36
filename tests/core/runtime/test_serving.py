"""A service stops, even if a library swallows the cancel of one of its jobs."""

import asyncio
import contextlib

import pytest

from prefixgate.internal.runtime import serving
from prefixgate.internal.runtime.serving import Detached, background


async def swallow_two_cancels(ended):
    for _ in range(2):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(1)
    try:
        await asyncio.sleep(1)
        ended.append("by itself")
    except asyncio.CancelledError:
        ended.append("by a cancel")
        raise


async def block_ends(job):
    async with background(job):
        await asyncio.sleep(0)


async def block_fails(job):
    with pytest.raises(ZeroDivisionError):
        async with background(job):
            await asyncio.sleep(0)
            raise ZeroDivisionError


async def block_is_cancelled(job):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.01), background(job):
            await asyncio.Event().wait()


async def another_job_fails(job):
    async def fail():
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        async with background(job, fail()):
            await asyncio.Event().wait()


async def detached_are_closed(job):
    detached = Detached()
    detached.start(job)
    await asyncio.sleep(0)
    await detached.close()


STOPS = [block_ends, block_fails, block_is_cancelled, another_job_fails, detached_are_closed]


@pytest.mark.parametrize("stop", STOPS)
async def test_a_job_that_swallows_cancels_is_ended(stop, monkeypatch):
    monkeypatch.setattr(serving, "CANCEL_AGAIN_SECONDS", 0.01)
    ended = []
    await stop(swallow_two_cancels(ended))
    assert ended == ["by a cancel"]


@pytest.mark.parametrize("stop", STOPS)
async def test_a_job_has_time_to_clean_up(stop):
    cleaned = []

    async def job():
        try:
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    await stop(job())
    assert cleaned
