"""Tool loops and thoughts through the whole system, over gRPC."""

import json
from unittest import mock

import pytest

from prefixgate_worker.request import Request
from tests.support.scripted import scripted
from tests.support.system import B

PORTS = {"type": "object", "properties": {"port": {"enum": ["Brest", "Sète"]}}}
PORTS |= {"required": ["port"], "additionalProperties": False}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": PORTS}},
    {"type": "function", "function": {"name": "clock"}},
]
QUESTION = {"role": "user", "content": "Is the tide in?"}
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port":"Sète"}}\n</tool_call>'


@pytest.fixture
async def system(start, agent_model):
    return await start(model=agent_model)


def results(answer):
    return [{"role": "tool", "tool_call_id": c.id, "content": "High."} for c in answer.tool_calls]


def whole_blocks(answer):
    """The answer's last token has no KV."""
    return (answer.usage.prompt_tokens + answer.usage.completion_tokens - 1) // B * B


async def test_each_turn_of_a_loop_reuses_the_turn_before_with_its_answer(system):
    client, chat, turns = system.client(), [QUESTION], []
    script = [f"<think>\nAsk twice.\n</think>\n\nOne moment.\n{CALL}\n{CALL}", CALL, "It is."]
    with scripted(system, *script):
        for _ in script:
            turns.append(await client.generate(messages=chat, tools=TOOLS))
            chat += [turns[-1].message, *results(turns[-1])]

    assert [(t.reasoning_content, t.text, len(t.tool_calls), t.finish_reason) for t in turns] == [
        ("Ask twice.", "One moment.", 2, "tool_calls"),
        ("", "", 1, "tool_calls"),
        ("", "It is.", 0, "stop"),
    ]
    assert [t.usage.cached_tokens for t in turns[1:]] == [whole_blocks(t) for t in turns[:-1]]


@pytest.mark.parametrize("choice", ["required", TOOLS[0]], ids=["required", "named"])
async def test_a_model_that_knows_nothing_still_makes_the_call_that_it_must(system, choice):
    client = system.client()
    options = {"tools": TOOLS[:1], "reasoning_effort": "none", "parallel_tool_calls": False}
    answer = await client.generate(messages=[QUESTION], tool_choice=choice, **options)

    [call] = answer.tool_calls
    assert (answer.text, answer.finish_reason, call.name) == ("", "tool_calls", "tide")
    assert json.loads(call.arguments) in ({"port": "Brest"}, {"port": "Sète"})


async def test_warming_the_tools_serves_any_first_question(system):
    client = system.client()
    warmed = await client.warm(tools=TOOLS)
    answer = await client.generate(messages=[QUESTION], tools=TOOLS, max_tokens=1)
    assert answer.usage.cached_tokens == warmed.warmed_tokens > len(json.dumps(PORTS))


async def test_a_continued_message_gets_only_its_rest(system):
    chat = [QUESTION, {"role": "assistant", "content": "One, two,"}]
    client = system.client()
    opened = await client.generate(messages=chat[:1], max_tokens=1)
    with scripted(system, " three."):
        answer = await client.generate(messages=chat, continue_final_message=True)
    assert answer.text == " three."
    assert answer.usage.prompt_tokens == opened.usage.prompt_tokens + len("One, two,")


async def test_text_after_a_call_comes_after_it_though_the_worker_sends_both_at_once(
    system, monkeypatch
):
    append = Request.append

    def quietly(request, sampled):
        with mock.patch.object(request, "changed"):
            append(request, sampled)

    monkeypatch.setattr(Request, "append", quietly)
    monkeypatch.setattr("prefixgate_gateway.serving.answering.MAX_MESSAGE_TOKENS", 128)
    with scripted(system, f"One moment.{CALL}\nDone."):
        chunks = [c async for c in system.client().stream(messages=[QUESTION], tools=TOOLS)]
    said = [(c.text.strip(), len(c.tool_calls)) for c in chunks if c.text or c.tool_calls]
    assert said == [("One moment.", 1), ("Done.", 0)]
    assert sum(len(chunk.token_ids) for chunk in chunks) == chunks[-1].usage.completion_tokens
