"""Makes the random inputs that `prefixgate audit` sends: plain texts, or the chats of an agent."""

import json
import random
from collections.abc import Callable
from typing import Any

Json = dict[str, Any]
# Returns a request's input fields. All the inputs that one of these returns share a prefix.
Prefix = Callable[[], Json]

_WORDS = "the of and to in is on at it as be we or an by".split()  # noqa: SIM905
_WORDS_PER_RESULT = 64
_CALLS_PER_TOOL = 4
_rng = random.SystemRandom()


def text(num_words: int) -> Prefix:
    prompt = _words(num_words)
    return lambda: {"prompt": prompt}


def agent_chat(num_words: int) -> Prefix:
    """Returns a chat whose tools' results have about `num_words`. Only its last message varies."""
    num_calls = -(-num_words // _WORDS_PER_RESULT)
    tools = [_tool() for _ in range(-(-num_calls // _CALLS_PER_TOOL))]
    history: list[Json] = [_message("system", 32), _message("user", 16)]
    for _ in range(num_calls):
        call_id, name = f"call_{_name()}", _rng.choice(tools)["function"]["name"]
        function = {"name": name, "arguments": json.dumps({"query": _words(4)})}
        call = {"id": call_id, "type": "function", "function": function}
        history.append({"role": "assistant", "content": "", "tool_calls": [call]})
        history.append(_message("tool", _WORDS_PER_RESULT) | {"tool_call_id": call_id})
    last = history.pop()
    return lambda: {"tools": tools, "messages": [*history, last | {"content": _words(16)}]}


def plain_chat(num_words: int) -> Prefix:
    """As `agent_chat`, for a model that takes no tools. The user's messages have the words."""
    history = []
    for _ in range(-(-num_words // _WORDS_PER_RESULT)):
        history += [_message("user", _WORDS_PER_RESULT), _message("assistant", 8)]
    return lambda: {"messages": [*history, _message("user", 16)]}


def _tool() -> Json:
    parameters = {"type": "object", "properties": {"query": {"type": "string"}}}
    function = {"name": f"tool_{_name()}", "description": _words(16), "parameters": parameters}
    return {"type": "function", "function": function}


def _message(role: str, num_words: int) -> Json:
    return {"role": role, "content": _words(num_words)}


def _name() -> str:
    return "".join(_rng.choices(_WORDS, k=6))


def _words(count: int) -> str:
    return " ".join(_rng.choices(_WORDS, k=count))
