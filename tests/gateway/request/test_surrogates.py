"""Half an emoji, as JavaScript cuts one, is mended wherever it is. It never joins two ids."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixgate.internal.rpc.refusals import Refusal
from prefixgate_gateway.http.fields import Fields, parse_json
from prefixgate_gateway.request import inline
from prefixgate_gateway.request.json_fields import load_object

PIECES = ["\ud83d", "\ude00", "\udbff", "😀", "\ufffd", "\\", "ud83d", '"', '"id": "', "a"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


def as_javascript_reads(text):
    """Two halves that meet are one character."""
    return json.loads(json.dumps(text))


def mended(text):
    return re.sub("[\ud800-\udfff]", "\ufffd", as_javascript_reads(text))


@given(TEXTS, TEXTS, st.booleans())
def test_a_half_becomes_a_replacement_character_and_all_else_stays(key, text, is_lazy):
    body = json.dumps({"messages": [{"content": text}], "stop": {key: [text]}}).encode()
    parsed = parse_json(body, is_lazy=is_lazy)
    assert parsed["stop"] == {mended(key): [mended(text)]}
    assert Fields(parsed["messages"][0]).require("content", str) == mended(text)
    assert load_object(json.dumps({"a": text}), ("tools",)) == {"a": mended(text)}


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("name", ["cache_scope", "cache_salt", "user", "safety_identifier"])
def test_different_ids_stay_different_and_each_stays_the_same(name, is_lazy):
    def read(value, prompt):
        body = {"prompt": prompt, name: value, "metadata": {"user_id": value}}
        parsed = parse_json(json.dumps(body, indent=1).encode(), is_lazy=is_lazy)
        assert parsed["metadata"]["user_id"] == parsed[name]
        return parsed[name]

    whole = ["bo", "bo\ufffd", "bo\\ud83d", 'bo"😀']
    ids = [*whole, "bo\ud83d", "bo\ud83e", "bo\ude00", "\ud83dbo", read("bo\ud83d", "Hi")]
    read_ids = [read(each, "Hi") for each in ids]
    assert read_ids == [read(each, "Cut \ud83d") for each in ids]
    assert read_ids[: len(whole)] == whole
    assert len({each.encode() for each in read_ids}) == len(ids)


@pytest.mark.parametrize("name", ["id", "user"])
@pytest.mark.parametrize("braces", ["", "{{{", '"}}}'])
def test_a_field_of_a_calls_input_is_text_though_it_is_named_like_an_id(name, braces):
    arguments = {name: "bo\ud83d"}
    calls = [{"name": braces, "input": arguments, "id": f"a{half}"} for half in "\ud83d\ud83e"]
    body = {"messages": [{"content": calls}], "user": "bo\ud83d"}
    parsed = parse_json(json.dumps(body).encode())
    first, second = parsed["messages"][0]["content"]
    assert first["input"] == second["input"] == {name: "bo\ufffd"}
    assert first["id"] != second["id"]
    assert parsed["user"] == parse_json(json.dumps({"user": "bo\ud83d"}).encode())["user"]
    assert load_object(json.dumps(arguments), ()) == {name: "bo\ufffd"}


def test_a_long_chat_with_a_half_in_its_history_is_still_read_on_the_event_loop():
    messages = [{"role": "user", "content": "Cut \ud83d"}] + [{"content": "word " * 200}] * 100
    body = json.dumps({"messages": messages}).replace("ud83d", "uD83D").encode()
    parsed = inline.on_event_loop(lambda: parse_json(body, 1000, is_lazy=True))
    assert Fields(parsed["messages"][0]).require("content", str) == "Cut \ufffd"


@pytest.mark.parametrize(
    "body", [rb'{"a": "\ud83d", "b": }', rb'{"a": "\ud8"}', rb'{"id": "\ud83d\q"}']
)
def test_a_body_with_another_fault_is_still_refused(body):
    with pytest.raises(Refusal, match="the body is not JSON"):
        parse_json(body)


def test_a_templates_variable_is_text_whatever_its_name():
    variables = {"user": "a \ud83d", "documents": [{"id": "b \ud83d", "text": "}"}]}
    body = {"chat_template_kwargs": variables, "user": "a \ud83d"}
    mended = parse_json(json.dumps(body).encode())
    assert mended["chat_template_kwargs"] == {
        "user": "a \ufffd",
        "documents": [{"id": "b \ufffd", "text": "}"}],
    }
    assert mended["user"].startswith("lone-surrogate:")
