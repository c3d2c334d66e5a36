"""Tools, schemas, several answers and log-probabilities, through OpenAI's package."""

import json
import threading

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.http import encoding
from prefixgate_gateway.model.token_bytes import token_bytes_table
from prefixgate_gateway.openai import logprobs
from tests.gateway.openai.bodies import ASK, THOUGHT, WEATHER, Trip, arguments, calls, user
from tests.support.scripted import scripted
from tests.support.system import B, tokens

TOOLS = [{"type": "function", "function": WEATHER}]

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


async def chat(client, stream, **ask):
    """The whole answer, or what the streaming helper makes of the chunks."""
    if not stream:
        answer = await client.chat.completions.create(**ASK | ask)
        return ChatCompletion.model_validate(answer.to_dict())
    ask |= {"stream_options": {"include_usage": True}}
    async with client.chat.completions.stream(**ASK | ask) as events:
        async for event in events:
            if event.type == "chunk":
                ChatCompletionChunk.model_validate(event.chunk.to_dict())
        return events.current_completion_snapshot


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["", "Let me look."])
async def test_calls_sent_back_as_they_came_hit(system, client, stream, text):
    messages = [user(f"{stream}{text} How is the weather?")]
    with scripted(system, THOUGHT + (text and f"{text}\n") + calls("Köln", "서울"), "Fine."):
        first = await chat(client, stream, messages=messages, tools=TOOLS)
        [choice] = first.choices
        made = choice.message.tool_calls
        results = [{"role": "tool", "tool_call_id": call.id, "content": "Sun"} for call in made]
        messages += [choice.message.model_dump(), *results]
        second = await chat(client, stream, messages=messages, tools=TOOLS)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", text or None)
    assert choice.message.reasoning_content == "They want the weather."
    assert [(c.type, c.function.name, c.function.arguments) for c in made] == [
        ("function", "weather", arguments(city)) for city in ("Köln", "서울")
    ]
    assert len({call.id for call in made}) == 2
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - B
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("Fine.", "stop")


async def test_each_call_comes_whole_in_a_chunk_of_its_own(system, client):
    ask = {"messages": [user("Deltas")], "tools": TOOLS, "stream": True, **ASK}
    with scripted(system, calls("Oslo", "Rome")):
        deltas = [c.choices[0].delta async for c in await client.chat.completions.create(**ask)]
    assert deltas[0].to_dict() == {"role": "assistant", "content": None}
    made = [delta.tool_calls for delta in deltas if delta.tool_calls]
    assert [(c.index, c.type, c.function.name, c.function.arguments) for [c] in made] == [
        (index, "function", "weather", arguments(city))
        for index, city in enumerate(["Oslo", "Rome"])
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_call_that_is_cut_short_comes_back_as_text(system, client, stream):
    said = calls("Oslo", "Rome")[:-20]
    with scripted(system, calls("Oslo", "Rome")):
        ask = {"messages": [user("Cut")], "tools": TOOLS, "max_tokens": len(said)}
        [choice] = (await chat(client, stream, **ask)).choices
    assert [call.function.arguments for call in choice.message.tool_calls] == [arguments("Oslo")]
    assert (choice.message.content, choice.finish_reason) == (said[len(calls("Oslo")) :], "length")


async def test_the_helpers_parse_a_structured_answer_and_a_strict_call(client):
    ask = {"messages": [user("Plan a trip")], "reasoning_effort": "none", **ASK}
    answer = await client.chat.completions.parse(response_format=Trip, **ask)
    async with client.chat.completions.stream(response_format=Trip, **ask) as stream:
        streamed = await stream.get_final_completion()
    assert isinstance(answer.choices[0].message.parsed, Trip)
    assert streamed.choices[0].message.parsed == answer.choices[0].message.parsed

    ask |= {"tools": [openai.pydantic_function_tool(Trip)], "tool_choice": "required"}
    answer = await client.chat.completions.parse(parallel_tool_calls=False, **ask)
    async with client.chat.completions.stream(parallel_tool_calls=False, **ask) as stream:
        streamed = await stream.get_final_completion()
    for each in (answer, streamed):
        [call] = each.choices[0].message.tool_calls
        assert isinstance(call.function.parsed_arguments, Trip)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_chat_has_n_choices_in_order(system, client, stream):
    with scripted(system, "The longest of the three", "Two", "A third"):
        answer = await chat(client, stream, messages=[user("Choices")], n=3, logprobs=True)
    assert [(c.index, c.finish_reason) for c in answer.choices] == [(i, "stop") for i in range(3)]
    first, *others = [(c.message.content, len(c.logprobs.content)) for c in answer.choices]
    assert first == ("The longest of the three", 25)
    assert sorted(others) == [("A third", 8), ("Two", 4)]  # They race to the worker.
    assert answer.usage.completion_tokens == 37


@pytest.mark.parametrize("prompts", [["One", "Another"], [tokens(20, 5), tokens(9, 6)]])
async def test_each_of_several_prompts_gets_what_it_would_alone(client, prompts):
    ask = {"max_tokens": 6, "logprobs": 0, "extra_body": {"ignore_eos": True}, **ASK}
    alone = [(await client.completions.create(prompt=p, **ask)).choices[0] for p in prompts]
    expected = [(each.text, each.logprobs.text_offset) for each in alone for _ in "12"]
    answer = await client.completions.create(prompt=prompts, n=2, **ask)
    assert [(c.text, c.logprobs.text_offset) for c in answer.choices] == expected
    assert answer.usage.prompt_tokens == sum(map(len, prompts))
    assert all(choice.miss_reason for choice in answer.choices)
    texts, offsets = [""] * 4, [[], [], [], []]
    async for chunk in await client.completions.create(prompt=prompts, n=2, stream=True, **ask):
        [choice] = chunk.choices
        texts[choice.index] += choice.text
        offsets[choice.index] += choice.logprobs.text_offset
    assert [*zip(texts, offsets, strict=True)] == expected


async def test_top_logprobs_are_those_of_grpc_and_a_large_answer_leaves_the_loop(
    start, http, monkeypatch
):
    system = await start(model_free=False)
    ask = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "bypass_cache": True}
    chat = {"messages": [user("Hi")], "logprobs": True, "top_logprobs": 20, **ask}
    token_bytes, threads = system.gateway.model.tokenizer.token_bytes, set()
    call = system.stub().Generate(
        pb.GenerateRequest(**chat), metadata=[("authorization", http.headers["authorization"])]
    )
    expected = [top async for message in call for top in message.top_logprobs]

    def watched(delta, positions=logprobs._positions):
        threads.add(threading.current_thread())
        return positions(delta)

    monkeypatch.setattr(logprobs, "_positions", watched)
    monkeypatch.setattr(encoding, "PIECE_BYTES", 4096)
    reply = await http.post(f"{system.http_url}/v1/chat/completions", json=chat | {"n": 2})
    assert reply.headers["transfer-encoding"] == "chunked"
    assert threads and threading.current_thread() not in threads
    for choice in ChatCompletion.model_validate(reply.json()).choices:
        for entry, top in zip(choice.logprobs.content, expected, strict=True):
            assert entry.bytes == entry.top_logprobs[0].bytes
            assert bytes(entry.bytes) == token_bytes[top.token_ids[0]]
            assert [t.logprob for t in entry.top_logprobs] == pytest.approx(top.logprobs, abs=1e-3)

    body = {"prompt": "Hi", "logprobs": 20, **ask}
    reply = await http.post(f"{system.http_url}/v1/completions", json=body)
    tops = reply.json()["choices"][0]["logprobs"]["top_logprobs"]
    assert [len(top) for top in tops] == [20] * 8  # Parts of characters do not share a key.


def test_the_bytes_of_tokens_join_to_the_text(tokenizer):
    text = "a 안녕\n😀\u00ad€ \ufffd b"
    ids = tokenizer.backend.encode(text, add_special_tokens=False).ids
    assert b"".join(tokenizer.token_bytes[i] for i in ids).decode().lstrip() == text
    # A model may have more rows than tokens.
    assert token_bytes_table(tokenizer.backend, tokenizer.letter_ids, 10**6)[-1] == b""


def test_an_impossible_token_has_a_number_that_json_can_hold(sentencepiece):
    delta = pb.GenerateResponse(token_ids=[260], logprobs=[float("-inf")])
    written = json.loads(encoding.encode(logprobs.Logprobs(sentencepiece).in_chat(delta)))
    assert written["content"][0]["logprob"] == -9999
