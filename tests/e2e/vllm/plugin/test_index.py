"""The index promises what vLLM reuses, and miss reasons, status and metrics agree with it."""

import random

import pytest

from tests.e2e.vllm.plugin.helpers import (
    CAPACITY,
    POOL,
    SERVERS,
    TENANTS,
    on,
)
from tests.support.system import B, eventually, tokens
from tests.support.vllm.variants import VARIANTS


async def ask(served, prompt, max_tokens=1, tenant="a"):
    """Returns the tokens promised, the tokens that vLLM reused, and the miss reason."""
    await served.system.settled()
    served.answer = answer = await served.ask(tenant, prompt, max_tokens)
    return served.promised, answer.usage.cached_tokens, answer.miss_reason


@on("plain")
async def test_chats_on_one_system_prompt_are_promised_what_they_get(serve):
    served, size = await serve(), 20 * B
    first, second, third = (tokens(size, "system") + tokens(170, n) for n in range(3))
    assert await ask(served, first) == (0, 0, "new_content")
    # Windows and recurrent layers keep their state at a fork only once it has been seen.
    at_fork = (0, 0, "not_resumable") if served.state_blocks else (size, size, "new_content")
    assert await ask(served, second) == at_fork
    assert await ask(served, third) == (size, size, "new_content")
    whole = (len(third) - 1) // B * B
    assert await ask(served, third, 2 * B) == (whole, whole, "none")

    next_turn = third + served.answer.token_ids + tokens(40, "question")
    reused = whole if served.vllm.name == "windows" else whole + 2 * B  # no window for answers
    assert await ask(served, next_turn) == (reused, reused, "new_content")
    assert await ask(served, third, tenant="b") == (0, 0, "new_content")
    await served.flood("a", 1)
    assert await ask(served, first) == (0, 0, "evicted")


async def converse(served, seed, num_requests):
    """Sends chats that share their starts, go on and repeat, and checks each promise."""
    rng, size, results = random.Random(seed), served.vllm.block_size, []
    prompts = [tokens(200, f"{seed} {n}") for n in range(3)]
    for _ in range(num_requests):
        earlier = rng.choice(prompts[:3] + prompts[-6:])
        kept = rng.choice([len(earlier), len(earlier), rng.randrange(len(earlier))])
        prompt = earlier[: min(kept, 600)] + tokens(rng.choice([1, 1, 30, 300]), rng.random())
        result = await ask(served, prompt, rng.choice([1, 1, 1, 20]), rng.choice("aaab"))
        promised, reused, reason = result
        assert promised <= reused
        assert (reason == "none") == (0 < reused // size == (len(prompt) - 1) // size)
        results.append(result)
        prompts.append(prompt + served.answer.token_ids * rng.randrange(2))
    promised, reused, reasons = zip(*results, strict=True)
    if served.vllm.name == "windows":
        # One hit of seed 0 may end where two requests' windows overlap, which neither reports.
        # That depends on which block of a window was evicted first, and so on the tenant's salt.
        assert sum(reused) - sum(promised) <= size
    elif served.vllm.name in VARIANTS:
        assert promised == reused
    else:  # Other layouts can also resume inside a block.
        assert sum(promised) > sum(reused) / 3
    assert {"none", "new_content"} <= {*reasons}
    assert await served.worker.metric("prefixgate_evicted_blocks_total") > 10
    assert not await served.worker.metric("prefixgate_worker_stale_plans_total")


@on("windows", "mamba", also=SERVERS)
async def test_each_hit_is_foretold_through_evictions(serve):
    await converse(await serve(), 0, 50)


@on()
@pytest.mark.parametrize("seed", [1, 2])
async def test_each_hit_is_foretold_with_other_seeds(serve, seed):
    await converse(await serve(), seed, 80)


@on("plain", also=VARIANTS)
async def test_status_and_metrics_count_vllms_blocks(serve):
    served = await serve(tenants=TENANTS | {"a": {"reserved_tokens_per_worker": 40 * B}})
    prompt, pinned = served.prompt(20, 1), served.prompt(10, 2)
    await served.ask("a", prompt, 3)
    await served.ask("a", prompt)
    await served.ask("b", prompt)
    await served.client("a").warm(token_ids=pinned, pin_seconds=600)
    await served.holds("a", 30)

    status, share = await served.client("a").cache_status(), 40 + (CAPACITY - 40) // 2
    sizes = (status.held_tokens, status.pinned_tokens, status.share_tokens, status.reserved_tokens)
    assert sizes == (30 * B, 10 * B, share * B, 40 * B)
    assert (status.prompt_tokens, status.cached_tokens) == (2 * len(prompt), len(prompt) - 1)
    samples = {(s.name, *s.labels.values()): s.value for s in await served.worker.samples()}
    expected = {
        ("prefixgate_worker_blocks", "free"): POOL - 50,
        ("prefixgate_worker_blocks", "cached"): 40,
        ("prefixgate_worker_blocks", "in_use"): 10,
        ("prefixgate_worker_requests", "running"): 0,
        ("prefixgate_worker_reserved_ratio",): 40 / CAPACITY,
        ("prefixgate_tenant_held_tokens", "a"): 30 * B,
        ("prefixgate_tenant_held_tokens", "b"): 20 * B,
        ("prefixgate_tenant_share_tokens", "a"): share * B,
        ("prefixgate_tenant_share_tokens", "b"): (CAPACITY - share) * B,
        ("prefixgate_tenant_tier_tokens", "a", "device"): 30 * B,
        ("prefixgate_reused_tokens_total", "a", "device"): len(prompt) - 1,
        ("prefixgate_worker_reused_blocks_total", "planned"): len(prompt) // B,
        ("prefixgate_worker_generated_tokens_total",): 5,
        ("prefixgate_worker_preemptions_total",): 0,
    }
    assert {key: samples[key] for key in expected} == expected
    # A warm computes one token more than it was given, and speculation may run past an answer.
    least = 2 * len(prompt) + 2 + 1 + len(pinned)
    assert least <= samples["prefixgate_worker_computed_tokens_total",] <= least + 4
    assert samples["prefixgate_worker_busy_seconds_total",] > 0

    await served.client("b").purge()
    purged = await served.worker.metric("prefixgate_evicted_blocks_total", cause="purge")
    assert purged == len(prompt) // B


@on("plain")
async def test_a_cancelled_prefill_is_billed_as_far_as_it_got(serve):
    served, prompt = await serve(step_tokens=4), tokens(2000, 0)
    stream = served.slow_reader("a", prompt, 1)
    await eventually(lambda: sum(step["a"] for step in served.steps) >= 2 * B)
    stream.cancel()
    metric = served.system.gateway.metric
    await eventually(lambda: metric("prefixgate_requests_total", code="CANCELLED"))
    await served.system.settled()
    billed = await metric("prefixgate_prompt_tokens_total")
    assert 2 * B <= billed <= await served.counted("computed_tokens") < len(prompt)
    assert (await served.client("a").cache_status()).prompt_tokens == billed
