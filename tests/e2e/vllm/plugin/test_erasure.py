"""After a purge, no byte of that KV is in any rank's tensors. The rig's own probe reads them."""

import asyncio
import random

import grpc
import pytest

from tests.e2e.vllm.plugin.helpers import KINDS_OF_BLOCKS, POOL, QUICK, SECONDS, SERVERS, SLOTS, on
from tests.support.system import B, eventually, tokens
from tests.support.vllm.variants import VARIANTS

# A first layer's values depend on the token alone, so the tenant that is purged has its own tokens.
SECRET = range(3, 40)
NO_SECRET = dict.fromkeys(SECRET, -100)


def secret(count, seed):
    return random.Random(seed).choices(SECRET, k=count)


def other(count, seed):
    return random.Random(seed).choices(range(SECRET.stop, 259), k=count)


async def bytes_with(served, tenant, prompt, **options):
    """Caches a prompt, and returns each rank's count of the bytes that are then not zero."""
    await served.ask(tenant, prompt, **options)
    await served.client("c").purge()  # Its receipt comes after every freed block is zeroed.
    return await served.memory.nonzero_bytes()


@on(*KINDS_OF_BLOCKS, also=VARIANTS)
async def test_a_purge_leaves_no_byte_even_in_blocks_that_changed_hands(serve, short_window):
    served = await serve()
    memory = served.memory
    for prompt in (prompts := [secret(10 * B + 5, n) for n in range(POOL // 10 + 1)]):
        await served.ask("a", prompt)
    of_a, mark = await memory.nonzero_blocks(), await memory.remember()
    # These answers stop early in their blocks, and leave the rest of each block unwritten.
    calls = [served.slow_reader("b", other(3 * B, n), 500, logit_bias=NO_SECRET) for n in range(4)]
    await served.paused(4)
    await served.ask("b", kept := other(10 * B + 1, 9))
    assert all(await memory.remaining(mark))

    assert await served.client("a").purge() > POOL // 3 * B

    assert not any(await memory.remaining(mark))
    of_b = await memory.nonzero_blocks()
    assert all(len(before & now) > 10 for before, now in zip(of_a, of_b, strict=True))
    assert await served.hits_whole("b", kept)
    assert not await served.hit("a", prompts[-1])
    for call in calls:
        call.cancel()
    for tenant in "ab":
        await served.client(tenant).purge()
    assert await served.is_empty()


@on(*QUICK, also=SERVERS)
async def test_a_purge_takes_running_paused_waiting_and_pinned_requests(serve, short_window):
    served = await serve()
    of_b = await bytes_with(served, "b", kept := tokens(12 * B + 1, 0))
    await served.client("a").warm(token_ids=tokens(5 * B, 1), pin_seconds=600)
    call = served.slow_reader("a", tokens(2 * B, 2), 900)
    await served.paused(1)
    requests = [served.ask("a", tokens(4 * B, 10 + n), 900) for n in range(2 * SLOTS)]
    ended = asyncio.gather(*requests, return_exceptions=True)

    def is_busy():
        answers = [each.logprobs for each in served.engine.requests()]
        return len(answers) > 2 * SLOTS and sum(map(bool, answers)) >= SLOTS and not all(answers)

    await eventually(is_busy, SECONDS)

    await served.client("a").purge()

    assert await served.memory.nonzero_bytes() == of_b
    assert {error.code for error in await ended} == {grpc.StatusCode.ABORTED}
    with pytest.raises(grpc.aio.AioRpcError, match="ABORTED"):
        [message async for message in call]
    status = await served.client("a").cache_status()
    assert (status.held_tokens, status.pinned_tokens) == (0, 0)
    assert await served.memory.nonzero_bytes() == of_b, "a step wrote after the receipt"
    assert await served.hits_whole("b", kept)


@on("plain")
async def test_a_scope_is_purged_alone_and_a_removed_tenant_whole(serve):
    served = await serve()
    prompt, memory = served.prompt(10, 0), served.memory
    of_b = await bytes_with(served, "b", prompt, cache_scope="x")
    without_x = await bytes_with(served, "a", prompt, cache_scope="y")
    await served.client("a").warm(token_ids=prompt, cache_scope="x", pin_seconds=600)
    await served.ask("a", prompt, B + 2, cache_scope="x")
    assert await memory.nonzero_bytes() > without_x > of_b

    await served.client("a").purge("x")
    assert await memory.nonzero_bytes() == without_x
    assert await served.hits_whole("a", prompt, cache_scope="y")
    assert not await served.hit("a", prompt, cache_scope="x")

    async def has_only_b():
        return await memory.nonzero_bytes() == of_b

    await served.client("a").warm(token_ids=prompt, pin_seconds=600)
    served.edit_tenants({"b": {}})
    await eventually(has_only_b)
    assert await served.hits_whole("b", prompt, cache_scope="x")


@on("plain")
async def test_a_request_that_bypasses_the_cache_leaves_nothing(serve):
    served = await serve()
    await served.ask("a", prompt := tokens(10 * B + 5, 0), B, bypass_cache=True)
    await eventually(served.is_empty)
    assert await served.blocks_held("a") == 0
    assert not await served.hit("a", prompt)
    assert not await served.hit("a", prompt, bypass_cache=True)
