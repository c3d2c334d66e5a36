"""A long chat's turns, through the whole system. A model-free answer is its prompt's checksum."""

import httpx
import pytest

from prefixgate_gateway.serving import preparation
from tests.support.system import auth

PORT = {"type": "object", "properties": {"port": {"enum": ["Brest"]}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
QUESTION = {"role": "user", "content": "Is the tide in?"}
SHORT = {"max_tokens": 4, "temperature": 0}


def chat(num_calls):
    messages = [QUESTION]
    for i in range(num_calls):
        call = {"id": f"c{i}", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": f"c{i}", "content": f"{i}: high. " * 40})
    return messages


@pytest.fixture
async def system(start, agent_model):
    return await start(model=agent_model, kv_blocks=4000)


async def test_each_turn_gets_the_answer_that_it_gets_without_the_cache(system):
    memory, last_tokens = system.gateway.inner.memory, 0
    async with httpx.AsyncClient(base_url=system.http_url, headers=dict(auth("a"))) as http:

        async def ask(messages, **fields):
            body = {"messages": messages, "tools": TOOLS, "logprobs": True} | SHORT | fields
            reply = (await http.post("/v1/chat/completions", json=body)).json()
            return reply["choices"], reply["usage"]

        await ask(chat(9), bypass_cache=True)
        assert memory.num_bytes == 0
        for num_calls in 9, 10, 12:
            answer, usage = await ask(chat(num_calls))
            assert answer == (await ask(chat(num_calls), bypass_cache=True))[0]
            assert usage["prompt_tokens_details"]["cached_tokens"] > last_tokens - 32
            last_tokens = usage["prompt_tokens"]
    assert await system.gateway.metric("prefixgate_prompt_memory_bytes") == memory.num_bytes > 0
    await system.client().purge()
    assert memory.num_bytes == 0


async def test_a_grammar_is_written_once_for_each_scope_and_form(system, monkeypatch):
    written, write = [], preparation.grammar_for
    monkeypatch.setattr(
        preparation, "grammar_for", lambda *a: written.append(write(*a)) or written[-1]
    )

    async def is_written(tenant="a", tools=TOOLS, **fields):
        before = len(written)
        await system.client(tenant).generate(
            messages=[QUESTION], tools=tools, tool_choice="required", **SHORT, **fields
        )
        return len(written) > before

    assert [await is_written(), await is_written()] == [True, False]
    assert await is_written("b")
    assert await is_written(cache_scope="other")
    assert await is_written(bypass_cache=True)
    assert await is_written(parallel_tool_calls=False)
    assert await is_written(reasoning_effort="none")
    assert await is_written(tools=[{"type": "function", "function": {"name": "tide"}}])
