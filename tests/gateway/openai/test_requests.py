"""Which fields are accepted, and that the rest are refused by name."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params

from prefixgate_gateway.openai.requests import BadField, parse_json, parse_request

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
LEAST = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    TEXT: {"prompt": "Hi", "max_tokens": 2},
}
OPENAI_FIELDS = {
    CHAT: chat_create_params.CompletionCreateParamsStreaming.__annotations__,
    TEXT: completion_create_params.CompletionCreateParamsStreaming.__annotations__,
}
DEFAULTS = {
    "n": 1,
    "temperature": 1,
    "top_p": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "stop": [],
    "stream": False,
    "stream_options": {"include_obfuscation": False},
    "user": "someone",
    # as clients made for other servers send them
    "top_k": -1,
    "min_p": 0,
    "repetition_penalty": 1.0,
}
CHAT_DEFAULTS = {
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "response_format": {"type": "text"},
    "modalities": ["text"],
    "store": False,
    "metadata": {"a": "b"},
    "service_tier": "auto",
    "top_logprobs": 0,
    "reasoning_effort": "none",
    "verbosity": "medium",
    "prompt_cache_key": "k",
    "prompt_cache_options": {"mode": "implicit"},
}
TOOL = {"type": "function", "function": {"name": "f"}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def said(**message):
    return {"messages": [{"role": "user", "content": "Hi"} | message]}


@pytest.mark.parametrize("path", LEAST)
async def test_fields_at_their_defaults_or_null_are_accepted(http, path):
    own = CHAT_DEFAULTS if path == CHAT else {"best_of": 1, "echo": False, "suffix": ""}
    for fields in (DEFAULTS | own, dict.fromkeys(OPENAI_FIELDS[path]), {"stop": "", "top_k": 0}):
        reply = await http.post(path, json=fields | LEAST[path])
        assert reply.is_success, reply.text
        assert reply.json()["choices"][0]["logprobs"] is None


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *(
            (CHAT, {name: value}, name)
            for name, value in {
                "n": 2,
                "tools": [TOOL],
                "tool_choice": "required",
                "functions": [{"name": "f"}],
                "response_format": {"type": "json_object"},
                "logit_bias": {"5": 1},
                "frequency_penalty": 0.5,
                "presence_penalty": -1,
                "modalities": ["text", "audio"],
                "top_logprobs": 5,
                "store": True,
                "reasoning_effort": "high",
                "tenant": "b",
                "prompt": "Hi",
            }.items()
        ),
        (CHAT, said(role="tool"), "messages[0].role"),
        (CHAT, said(role="assistant", tool_calls=[TOOL]), "messages[0].tool_calls"),
        (CHAT, said(content=[IMAGE]), "messages[0].content[0]"),
        (TEXT, {"echo": True}, "echo"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (TEXT, {"logprobs": 2}, "logprobs"),
        (TEXT, {"prompt": ["a", "b"]}, "prompt"),
    ],
)
async def test_an_unsupported_feature_gets_a_400_that_names_it(http, path, fields, param):
    reply = await http.post(path, json=LEAST[path] | fields)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"]) == (400, "invalid_request_error")
    assert error["param"] == param
    assert error["message"].startswith(param)
    assert "supported" in error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": ["Hi"]}, "messages[0]"),
        (CHAT, said(content=None), "messages[0].content"),
        (CHAT, said(content=[{"type": "text"}]), "messages[0].content[0]"),
        (CHAT, {"max_tokens": "5"}, "max_tokens"),
        (CHAT, {"max_tokens": True}, "max_tokens"),
        (CHAT, {"max_tokens": 0}, "max_tokens"),
        (CHAT, {"max_completion_tokens": 0}, "max_completion_tokens"),
        (CHAT, {"max_completion_tokens": 2**40}, "max_completion_tokens"),
        (CHAT, {"temperature": 10**400}, "temperature"),
        (CHAT, {"top_p": 2}, "top_p"),
        (CHAT, {"top_k": -2}, "top_k"),
        (CHAT, {"seed": 2**64}, "seed"),
        (CHAT, {"stop": [1]}, "stop"),
        (CHAT, {"stop": ["x"] * 17}, "stop"),
        (CHAT, {"stream": "yes"}, "stream"),
        (CHAT, {"stream_options": {"include_usage": "yes"}}, "include_usage"),
        (CHAT, {"cache_scope": "x" * 257}, "cache_scope"),
        (TEXT, {"prompt": ""}, "prompt"),
        (TEXT, {"prompt": [-1]}, "prompt"),
        (TEXT, {"prompt": [259]}, "below 259"),
        (TEXT, {"prompt": "x" * 40_000}, "40000 tokens"),
    ],
)
async def test_a_bad_value_gets_a_400_that_names_it(http, path, fields, named):
    reply = await http.post(path, json=LEAST[path] | fields)
    assert reply.status_code == 400
    assert named in reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"prompt": "x", "top_p": NaN}']
)
async def test_a_body_that_is_no_json_object_gets_a_400(http, body):
    reply = await http.post(TEXT, content=body)
    assert reply.status_code == 400
    assert reply.json()["error"]["message"].startswith("the body")


NAMES = st.sampled_from(
    sorted({*OPENAI_FIELDS[CHAT], *OPENAI_FIELDS[TEXT], "top_k", "cache_scope", "bypass_cache"})
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "user", "text"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["role", "content", "type", "text"]), inner)
    ),
)


@given(st.sampled_from([CHAT, TEXT]), NAMES, VALUES)
def test_any_value_is_read_or_refused_by_name(path, name, value):
    try:
        parse_request(
            parse_json(json.dumps(LEAST[path] | {name: value}).encode()), chat=path == CHAT
        )
    except BadField as refusal:
        assert (refusal.param or name).startswith(name)
