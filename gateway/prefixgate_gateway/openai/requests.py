"""Reads OpenAI request bodies. What cannot be honoured is refused by name, never ignored."""

from dataclasses import dataclass
from typing import Any

import grpc
import pydantic_core

from prefixgate.internal.rpc.calls import Refusal
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway import shape
from prefixgate_gateway.validation import MAX_MESSAGES

MAX_DEPTH = 200  # the parser's own limit
_OPENING_BYTES = 4096
_COMPLETION_MAX_TOKENS = 16  # OpenAI's default on the older route

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# They label a request for OpenAI's own records, or matter only beside a refused feature.
_WITHOUT_EFFECT = {
    *("user", "metadata", "safety_identifier", "service_tier"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "parallel_tool_calls"),
}
# Features that are not supported, and the values that leave them off. null always does.
_OFF: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
_EVERY_TOKEN = 2**31 - 1  # as a top_k. An unset one would get the model's default.
_KINDS = {str: "a string", int: "an integer", float: "a number", bool: "true or false"}
_PLAIN_FIELDS: dict[str, type] = {
    "model": str,
    "max_tokens": int,
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "seed": int,
    "ignore_eos": bool,
    "cache_scope": str,
    "bypass_cache": bool,
}


class BadField(Refusal):
    def __init__(self, param: str | None, problem: str) -> None:
        param = param and param[:100]
        super().__init__(grpc.StatusCode.INVALID_ARGUMENT, f"{param or 'the body'} {problem}")
        self.param = param


@dataclass(frozen=True)
class Parsed:
    request: pb.GenerateRequest
    stream: bool
    include_usage: bool
    top_logprobs: int


def parse_json(body: bytes, max_values: int | None = None) -> dict[str, Any]:
    body = body.removeprefix(b"\xef\xbb\xbf")
    if max_values and len(body) > max_values:
        _loads(body[:_OPENING_BYTES], partial=True)  # Counting what is not JSON would mislead.
        shape.check_json(body, max_values)
    if not isinstance(value := _loads(body, partial=False), dict):
        raise BadField(None, "must be a JSON object")
    return value


def _loads(text: bytes, *, partial: bool) -> object:
    try:
        return pydantic_core.from_json(text, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise BadField(None, f"is nested more than {MAX_DEPTH} deep") from None
        if partial and str(error).startswith("EOF"):
            return None
        raise BadField(None, f"is not JSON: {error}") from None


def parse_request(body: dict[str, Any], *, chat: bool) -> Parsed:
    fields = {name: value for name, value in body.items() if value is not None}
    if fields.get("top_k") in (-1, 0):
        fields["top_k"] = _EVERY_TOKEN
    request = pb.GenerateRequest()
    if chat:
        request.messages.extend(parse_messages(fields.pop("messages", None)))
        request.logprobs = _take(fields, "logprobs", bool, False)
        top_name, top_logprobs = "top_logprobs", _take(fields, "top_logprobs", int, 0)
    else:
        set_prompt(request, fields.pop("prompt", None))
        request.max_tokens = _COMPLETION_MAX_TOKENS
        if fields.get("logprobs") is False:  # Here it is a count, but chat clients send this.
            del fields["logprobs"]
        request.logprobs = "logprobs" in fields
        top_name, top_logprobs = "logprobs", _take(fields, "logprobs", int, 0)
    for name, kind in _PLAIN_FIELDS.items():
        if name in fields:
            _set(request, name, name, _take(fields, name, kind))
    if (name := "max_completion_tokens") in fields:
        _set(request, "max_tokens", name, _take(fields, name, int))
        if request.max_tokens < 1:
            raise BadField(name, "must be at least 1")
    request.stop.extend(_stops(fields.pop("stop", [])))

    # Only the chosen token's log-probability is known. When greedy, that is the likeliest.
    is_greedy = request.HasField("temperature") and request.temperature == 0
    if not 0 <= top_logprobs <= is_greedy:
        raise BadField(top_name, "above 0 (above 1 at temperature 0) is not supported")
    stream = _take(fields, "stream", bool, False)
    options = fields.pop("stream_options", {})
    if not isinstance(options, dict):
        raise BadField("stream_options", "must be an object")
    if not isinstance(options.get("include_usage"), bool | None):
        raise BadField("stream_options.include_usage", f"must be {_KINDS[bool]}")
    for name, value in fields.items():
        if name not in _WITHOUT_EFFECT and value not in _OFF.get(name, ()):
            raise BadField(name, "is not supported")
    return Parsed(request, stream, options.get("include_usage") is True, top_logprobs)


def parse_messages(messages: object) -> list[pb.Message]:
    if not isinstance(messages, list) or not messages:
        raise BadField("messages", "must be a list of at least one message")
    if len(messages) > MAX_MESSAGES:
        raise BadField("messages", f"takes at most {MAX_MESSAGES} items")
    return [_message(message, f"messages[{i}]") for i, message in enumerate(messages)]


def set_prompt(request: pb.GenerateRequest, prompt: object) -> None:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise BadField("prompt", "as a batch is not supported; send one prompt per request")
        prompt = prompt[0]
    if isinstance(prompt, str) and prompt:
        request.prompt = prompt
    elif isinstance(prompt, list) and set(map(type, prompt)) == {int}:
        try:
            request.token_ids.extend(prompt)
        except (ValueError, OverflowError):
            raise BadField("prompt", "has a token id outside the vocabulary") from None
    else:
        raise BadField("prompt", "must be a string or a list of token ids, and not empty")


def _message(message: object, place: str) -> pb.Message:
    if not isinstance(message, dict):
        raise BadField(place, "must be an object")
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise BadField(
            f"{place}.role", f"must be one of {', '.join(_ROLES)}; no other is supported"
        )
    for name, value in message.items():
        if value and name not in ("role", "content", "name"):
            raise BadField(f"{place}.{name}", "is not supported")
    content = message.get("content")
    if isinstance(content, list):
        content = "\n".join(_text(part, f"{place}.content[{i}]") for i, part in enumerate(content))
    if not isinstance(content, str):
        raise BadField(f"{place}.content", "must be a string or a list of text parts")
    return pb.Message(role=_ROLES[role], content=content)


def _text(part: object, place: str) -> str:
    kind = part.get("type") if isinstance(part, dict) else None
    if isinstance(kind, str) and kind != "text":
        raise BadField(place, f"has type {kind[:40]!r}, which is not supported; only text is")
    if not isinstance(part, dict) or not isinstance(part.get("text"), str):
        raise BadField(place, 'must be {"type": "text", "text": "..."}')
    return str(part["text"])


def _stops(stop: object) -> list[str]:
    if stop == "":  # Some clients send this for none.
        return []
    stops = [stop] if isinstance(stop, str) else stop
    if not isinstance(stops, list) or not all(isinstance(each, str) for each in stops):
        raise BadField("stop", "must be a string or a list of strings")
    return stops


def _take(fields: dict[str, Any], name: str, kind: type, default: object = None) -> Any:
    value = fields.pop(name, default)
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise BadField(name, f"must be {_KINDS[kind]}")
    return value


def _set(request: pb.GenerateRequest, field: str, param: str, value: object) -> None:
    try:
        setattr(request, field, value)
    except (ValueError, OverflowError, TypeError):
        raise BadField(param, "is out of range") from None
