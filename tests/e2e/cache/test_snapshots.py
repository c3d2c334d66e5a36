"""A model that keeps a state, through the whole system. A wrong snapshot changes its answer."""

import asyncio
import json

import pytest

from prefixgate_worker.policy.events import Cause
from tests.support.scripted import scripted
from tests.support.system import GREEDY, B, cached, expected_tokens, tokens
from tests.support.templates import THINKS, copy_with

pytestmark = pytest.mark.usefixtures("state_shape")

TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Gives the tide."}}]
THOUGHT = "<think>\nThe tables will say. I should look them up, port by port.\n</think>\n\n"
CALL = f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': {}})}\n</tool_call>"
OPENING = len("assistant\n") + 1  # of an answer, in tokens


def user(text):
    return {"role": "user", "content": text * 12}


async def test_a_system_prompt_of_370_tokens_hits_on_the_second_request(start):
    client = (await start(kv_blocks=400)).client()
    system = {"role": "system", "content": "x" * (370 - len("<system\n>\n"))}
    assert (
        await client.count_tokens(messages=[system, user("")]) == 370 + len("<user\n>\n") + OPENING
    )
    replies = [
        await client.generate(messages=[system, user(text)], max_tokens=2, **GREEDY)
        for text in ("Is the tide in? ", "When is low water? ")
    ]
    assert [reply.usage.cached_tokens for reply in replies] == [0, 368]


async def test_each_turn_reuses_the_one_before_under_a_template_that_drops_thinking(
    start, agent_model, tmp_path
):
    system = await start(model=copy_with(agent_model, tmp_path / "model", THINKS), kv_blocks=2000)
    client, messages = system.client(), []

    async def turn(message, answer):
        messages.append(message)
        with scripted(system, THOUGHT + answer):
            reply = await client.generate(messages=messages, tools=TOOLS, max_tokens=200)
        assert reply.reasoning_content and bool(reply.tool_calls) == (answer == CALL)
        messages.append(reply.message)
        return reply

    asked = None
    for number in range(3):
        reply = await turn(user(f"Is tide {number} in? "), CALL)
        if asked:  # The template has dropped all of the thinking since that question.
            assert reply.usage.cached_tokens > asked.prompt_tokens - OPENING - B
        asked = reply.usage
        for answer in [CALL, CALL, CALL, "It is in."]:
            before = reply.usage.prompt_tokens + reply.usage.completion_tokens
            result = {
                "role": "tool",
                "tool_call_id": reply.tool_calls[0].id,
                "content": "High." * 9,
            }
            reply = await turn(result, answer)
            assert reply.usage.cached_tokens >= before - B
    await system.settled()


async def test_the_index_routes_to_the_worker_that_can_resume(start):
    system = await start(workers=2, kv_blocks=1000)
    client, prompt = system.client(), tokens(40 * B + 3, 0)
    assert await cached(client, prompt) == 0
    for turn in range(4):
        hit = await cached(client, longer := prompt + tokens(30 * B, turn + 1))
        assert hit == len(prompt) // B * B
        prompt = longer
    branch = await client.generate(token_ids=[*prompt[: 15 * B], 7], max_tokens=1, **GREEDY)
    assert branch.usage.cached_tokens == 0
    assert branch.miss_reason in ("not_resumable", "new_content")  # on one worker, or the other
    await system.settled()
    assert not any(worker.engine.stats.stale_plans for worker in system.workers)


async def test_the_index_evicts_snapshots_but_none_in_use_or_pinned(start):
    system = await start(kv_blocks=400, step_tokens=4 * B)
    client, pinned = system.client(), tokens(25 * B, "pinned")
    await client.warm(token_ids=pinned, pin_seconds=600)
    for wave in range(8):
        prompts = [tokens(22 * B + n, f"{wave} {n}") for n in range(3)]
        await asyncio.gather(*(cached(client, each, max_tokens=20) for each in prompts))
    assert system.engine.stats.dropped_blocks["a"][Cause.INDEX]
    assert await cached(client, [*pinned, 5]) == len(pinned)
    await client.purge()
    await system.settled()
    assert not any(system.engine.runner.blocks) and not system.outbox.num_inventories


async def test_an_answer_moves_to_another_worker(start):
    system = await start(workers=2, kv_blocks=400, model_free_step_seconds=0.002)
    prompt, answer = tokens(5 * B, 0), []
    async for chunk in system.client().stream(token_ids=prompt, max_tokens=200, **GREEDY):
        before, answer = answer, answer + chunk.token_ids
        if len(before) < 40 <= len(answer):
            await next(each for each in system.workers if each.engine.requests()).stop()
    assert answer == expected_tokens(prompt, 200)
    assert await system.gateway.metric("prefixgate_resumed_requests_total") == 1


async def test_a_public_prefix_hits_for_every_tenants_first_request(start):
    rules = [{"role": "system", "content": "Answer politely and briefly. " * 19}]
    system = await start(kv_blocks=400, public_prefixes=[{"name": "rules", "messages": rules}])
    for tenant in "ab":
        reply = await system.client(tenant).generate(
            messages=[*rules, user("Why? ")], max_tokens=1, **GREEDY
        )
        assert reply.usage.cached_tokens == 35 * B
