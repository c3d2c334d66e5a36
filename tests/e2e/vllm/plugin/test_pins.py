"""Pins, and public prefixes."""

import asyncio

import pytest

from prefixgate import Error
from prefixgate_worker import public_prefixes
from tests.e2e.vllm.plugin.helpers import CAPACITY, TENANTS, is_same, on
from tests.support.system import GREEDY, B, eventually, tokens

RULES = [{"role": "system", "content": "Answer politely and briefly. " * 7}]
PUBLIC = [{"name": "rules", "messages": RULES}]
PUBLIC_TOKENS = 208  # 213 tokens, in whole blocks
START = RULES[0]["content"][:100]
QUESTION = {"role": "user", "content": "My account number is 12345. " * 4}
CHAT = [*RULES, QUESTION]


async def chat(served, tenant, messages=CHAT, **options):
    options |= {"max_tokens": 4, "logprobs": True, **GREEDY}
    return await served.client(tenant).generate(messages=messages, **options)


async def hits(served, tenants, messages=CHAT):
    return [(await chat(served, tenant, messages)).usage.cached_tokens for tenant in tenants]


@on("plain")
async def test_a_pin_survives_its_tenants_own_flood_and_must_fit_in_its_share(serve):
    served = await serve()
    client, pinned = served.client("a"), served.prompt(40, 1)
    await served.ask("b", served.prompt(10, 0))
    await client.warm(token_ids=pinned, pin_seconds=600)
    again = await client.warm(token_ids=pinned, pin_seconds=600)
    assert again.usage.cached_tokens == len(pinned) - 1
    await served.flood("a", 2, at_once=4)
    assert await served.hits_whole("a", pinned)

    share = CAPACITY // 2
    with pytest.raises(Error, match=f"RESOURCE_EXHAUSTED.*{(share + 1) * B} tokens.*{share * B}"):
        await client.warm(token_ids=served.prompt(share - 39, 2), pin_seconds=600)
    assert (await client.cache_status()).pinned_tokens == 40 * B
    await client.warm(token_ids=served.prompt(share - 40, 3), pin_seconds=600)
    assert (await client.cache_status()).pinned_tokens == share * B


@on("plain")
async def test_a_pin_outlasts_the_idle_ttl_and_then_expires(serve):
    served = await serve(tenants={"a": {"idle_ttl_seconds": 0.1}})
    await served.client("a").warm(token_ids=(pinned := served.prompt(10, 1)), pin_seconds=2)
    await served.ask("a", served.prompt(10, 2))
    await served.holds("a", 10)
    assert await served.hits_whole("a", pinned)
    await eventually(served.is_empty)
    assert (await served.client("a").cache_status()).pinned_tokens == 0


@on("plain")
async def test_every_tenant_hits_a_public_prefix_whatever_the_others_do(serve):
    served = await serve(public_prefixes=PUBLIC)
    await served.client("c").purge()  # Its receipt comes after every freed block is zeroed.
    only_public = await served.memory.nonzero_bytes()
    cold = await chat(served, "a", bypass_cache=True)
    first, again = await chat(served, "a"), await chat(served, "a")
    others = await asyncio.gather(*(chat(served, tenant) for tenant in "bc"))
    whole = (cold.usage.prompt_tokens - 1) // B * B
    answers = [cold, first, again, *others]
    assert [each.usage.cached_tokens for each in answers] == [0, 208, whole, 208, 208]
    assert all(is_same(each, cold) for each in answers)

    await served.flood("a", 2, at_once=8)
    for tenant in TENANTS:
        await served.client(tenant).purge()
    assert await served.memory.nonzero_bytes() == only_public
    assert await hits(served, "ab") == [PUBLIC_TOKENS] * 2


@on("plain")
async def test_a_chat_that_matches_a_part_of_a_public_prefix_adds_nothing_for_others(serve):
    served = await serve(public_prefixes=PUBLIC)
    # Windows and recurrent layers can resume only at the prefix's end.
    part = 0 if served.state_blocks else 6 * B
    half = [{"role": "system", "content": START + "!" * 50}, QUESTION]
    cold = await chat(served, "a", half, bypass_cache=True)
    first, again = await chat(served, "a", half), await chat(served, "a", half)
    assert first.usage.cached_tokens == part
    assert first.miss_reason == ("new_content" if part else "not_resumable")
    assert again.usage.cached_tokens == (cold.usage.prompt_tokens - 1) // B * B
    assert is_same(first, cold) and is_same(again, cold)
    # This chat forks where the public part ends, so windows or a state are kept there.
    await chat(served, "a", [{"role": "system", "content": START + "?" * 50}])
    assert await hits(served, "bc", half) == [part, part]


@on("plain")
async def test_no_tenant_brings_back_a_public_prefix_that_vllm_has_lost(serve, monkeypatch):
    monkeypatch.setattr(public_prefixes, "_RENEW_SECONDS", 600)
    served = await serve(public_prefixes=PUBLIC)
    assert await hits(served, "c") == [PUBLIC_TOKENS]
    await served.vllm.clear_cache()
    first, again, other = await hits(served, "aab")
    assert (first, other) == (0, 0)
    assert again > PUBLIC_TOKENS


@on("plain")
async def test_a_public_prefix_that_is_refused_is_shared_by_nobody(serve):
    text = bytes(n % 26 + 97 for n in tokens((CAPACITY // 2 + 2) * B, 0)).decode()
    rules = [{"role": "system", "content": text}]
    served = await serve(public_prefixes=[{"name": "over half of the pool", "messages": rules}])
    first, again, other = await hits(served, "aab", [*rules, QUESTION])
    assert (first, other) == (0, 0)
    assert again > len(text)
