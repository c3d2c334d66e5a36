"""Shares, reservations, ceilings and idle TTLs hold in vLLM's own pool."""

import asyncio

import grpc
import pytest

from prefixgate import Error
from tests.e2e.vllm.plugin.helpers import (
    CAPACITY,
    POOL,
    QUICK,
    SLOTS,
    TENANTS,
    is_same,
    on,
)
from tests.support.system import B, eventually, tokens
from tests.support.vllm.variants import VARIANTS

SHARE = CAPACITY // 2


async def one_after_another(served):
    await served.flood("b", 10)


async def many_at_once(served):
    """The first answers grow while their prompts fill the flooder's share."""
    growing = [served.ask("b", tokens(12 * B - 2, n), max_tokens=B + 4) for n in range(SLOTS)]
    await asyncio.gather(*growing, served.flood("b", 10, at_once=40))


async def long_answers(served):
    """Together the answers would take nearly the whole pool."""
    await asyncio.gather(*(served.ask("b", tokens(B, n), max_tokens=20 * B) for n in range(SLOTS)))
    assert served.preempted


async def keeps_its_share(served, flood):
    prompts = [served.prompt(SHARE // 4, seed) for seed in range(4)]
    before = await asyncio.gather(*(served.ask("a", prompt, 4) for prompt in prompts))
    await served.holds("a", SHARE)

    await flood(served)

    status = await served.client("a").cache_status()
    assert (status.held_tokens, status.share_tokens) == (SHARE * B, SHARE * B)
    assert await served.blocks_held("b") >= SHARE // 2
    await served.client("b").purge()  # A tenant that is at its share makes room from its own.
    after = await asyncio.gather(*(served.ask("a", prompt, 4) for prompt in prompts))
    assert [each.usage.cached_tokens for each in after] == [len(x) - 1 for x in prompts]
    assert all(map(is_same, after, before))


@on(*QUICK, also=VARIANTS)
async def test_a_quiet_tenant_keeps_its_share_through_ten_pools_at_once(serve):
    await keeps_its_share(await serve(), many_at_once)


@on("plain")
@pytest.mark.parametrize("flood", [one_after_another, long_answers])
async def test_a_quiet_tenant_keeps_its_share_through_other_floods(serve, flood):
    await keeps_its_share(await serve(), flood)


@on("plain")
async def test_a_tenant_alone_has_the_whole_pool_and_later_keeps_its_weights_part(serve):
    served = await serve(tenants={"a": {"weight": 3}, "b": {}})

    async def fill(tenant, seeds):
        for seed in seeds:
            await served.ask(tenant, served.prompt(10, seed))
        return [await served.blocks_held(each) for each in "ab"]

    # A prompt takes a few more blocks while it is computed than it leaves.
    assert await fill("a", range(20)) == [pytest.approx(CAPACITY, abs=10), 0]
    of_a, of_b = await fill("b", range(10))
    assert (of_a, of_b) == (CAPACITY * 3 // 4, pytest.approx(CAPACITY // 4, abs=10))
    assert (await fill("a", range(20, 30)))[1] >= min(of_b, CAPACITY // 4)


@on("plain")
async def test_protection_lapses_but_a_reservation_does_not(serve):
    tenants = TENANTS | {"a": {"reserved_tokens_per_worker": 20 * B}}
    served = await serve(tenants=tenants, protection_seconds=0)
    older, newer = (served.prompt(20, seed) for seed in range(2))
    for tenant, prompt in (("c", older), ("a", older), ("a", newer)):
        await served.ask(tenant, prompt)
    await served.flood("b", 2)
    assert [await served.blocks_held(tenant) for tenant in "ac"] == [20, 0]
    assert await served.hits_whole("a", newer)


@on("plain")
async def test_a_request_that_cannot_fit_beside_a_reservation_is_refused_and_takes_nothing(serve):
    served = await serve(tenants=TENANTS | {"a": {"reserved_tokens_per_worker": 120 * B}})
    await served.ask("a", served.prompt(120, 1))
    await served.ask("c", served.prompt(10, 1))
    with pytest.raises(Error, match="beside other tenants' reservations") as caught:
        await served.ask("b", tokens((POOL - 110) * B, 2))
    assert caught.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert [await served.blocks_held(tenant) for tenant in "abc"] == [120, 0, 10]


@on("plain")
async def test_an_answer_that_outgrows_what_a_reservation_leaves_ends_with_length(serve):
    served = await serve(tenants=TENANTS | {"a": {"reserved_tokens_per_worker": 120 * B}})
    await served.ask("a", served.prompt(120, 1))
    room = POOL - 120
    prompt = tokens((room // 2 if served.vllm.name == "windows" else room - 4) * B - 2 * B, 2)
    answer = await served.ask("b", prompt, max_tokens=2048 - len(prompt))
    assert answer.finish_reason == "length"
    assert (room - 5) * B < len(prompt) + len(answer.token_ids) <= room * B + 1
    assert await served.blocks_held("a") == 120


@on("plain")
async def test_a_ceiling_holds_and_one_of_zero_leaves_nothing(serve):
    served = await serve(tenants={"a": {"max_cached_tokens_per_worker": 25 * B}})
    await served.ask("a", served.prompt(40, 1))  # A request may be larger than the ceiling.
    await served.holds("a", 25)
    await served.ask("a", prompt := served.prompt(20, 2))
    # While the request ran, the blocks that it has since freed counted towards the ceiling too.
    assert 20 <= await served.blocks_held("a") <= 25
    assert await served.hits_whole("a", prompt)

    served.edit_tenants({"a": {"max_cached_tokens_per_worker": 0}})
    await eventually(served.is_empty)
    assert [await served.hit("a", prompt) for _ in range(3)] == [0, 0, 0]
    await eventually(served.is_empty)


@on("plain")
async def test_an_idle_engine_zeroes_the_blocks_whose_ttl_has_passed(serve):
    served = await serve(tenants=TENANTS | {"a": {"idle_ttl_seconds": 0.5}})
    await served.ask("b", prompt := served.prompt(10, 1))
    await served.holds("b", 10)
    of_b = await served.memory.nonzero_bytes()
    await served.ask("a", prompt)

    async def has_only_b():
        return await served.memory.nonzero_bytes() == of_b

    await eventually(has_only_b)
    await served.system.settled()
    answer = await served.ask("a", prompt)
    assert (served.promised, answer.usage.cached_tokens) == (0, 0)
    assert answer.miss_reason == "expired_or_purged"
    assert await served.hits_whole("b", prompt)
