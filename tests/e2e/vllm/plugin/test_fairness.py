"""Each step is divided by weight. These tests go by counts and order, and never by time."""

import asyncio
from collections import Counter

import pytest

from tests.e2e.vllm.plugin.helpers import SECONDS, SLOTS, cancel, on
from tests.support.system import B, eventually, tokens


@on("plain")
async def test_prompt_tokens_are_divided_by_weight(serve):
    served = await serve(tenants={"a": {"weight": 3}, "b": {}}, step_tokens=256)
    counts = {"b": 18, "a": 36}  # Either share has room for two of these prompts at a time.
    async with served.frozen():
        calls = [served.ask(t, tokens(10 * B, n)) for t in counts for n in range(counts[t])]
        tasks = await served.queue(*calls)
    await asyncio.gather(*tasks)
    last = max(n for n, step in enumerate(served.steps) if step["a"])
    total = sum(served.steps[:last], Counter())
    assert total["a"] / total["b"] == pytest.approx(3, rel=0.12), served.steps
    assert max(step.total() for step in served.steps) == 256


@on("plain")
async def test_a_quiet_tenant_starts_at_once_beside_32_cold_prompts(serve):
    served = await serve(step_tokens=128)
    async with served.frozen():
        cold = await served.queue(*(served.ask("b", tokens(60 * B, n)) for n in range(32)))
    await eventually(lambda: len(served.steps) > 2, SECONDS)
    async with served.frozen():
        [quiet] = await served.queue(served.ask("a", tokens(6 * B, 0)))
        del served.steps[:]
    await quiet
    assert sum(task.done() for task in cold) < 16
    await cancel(cold)
    assert sum(step["a"] for step in served.steps[:3]) == 6 * B
    assert all(step["b"] for step in served.steps[:3])


@on("plain")
async def test_a_tenant_that_fills_every_slot_loses_one_to_a_newcomer(serve):
    served = await serve()
    hogs = [asyncio.create_task(served.ask("b", tokens(B, n), 18 * B)) for n in range(SLOTS)]
    await eventually(lambda: sum(bool(r.logprobs) for r in served.engine.requests()) == SLOTS)
    await served.ask("a", tokens(2 * B, 0), 2)
    assert not any(task.done() for task in hogs)
    [victim] = served.preempted
    assert victim.tenant == "b"
    num_tokens = len(victim.logprobs)
    await eventually(lambda: len(victim.logprobs) > num_tokens + 2, SECONDS)
    await cancel(hogs)


@on("plain")
@pytest.mark.parametrize("own_tokens", [0, 3 * B], ids=["one prompt", "one system prompt"])
async def test_a_burst_on_a_new_prefix_computes_it_once(serve, own_tokens):
    served, prefix = await serve(step_tokens=128), tokens(21 * B, "prefix")
    await served.ask("a", earlier := served.prompt(10, "earlier"))
    async with served.frozen():
        calls = [served.hit("a", [*prefix, *tokens(own_tokens, n), 5]) for n in range(6)]
        tasks = await served.queue(*calls)
    # The second prompt shows where the prompts fork, so that windows or a state are kept there.
    num_cold = 2 if own_tokens and served.state_blocks else 1
    assert sorted(await asyncio.gather(*tasks)) == [0] * num_cold + [len(prefix)] * (6 - num_cold)
    assert await served.hits_whole("a", earlier)
