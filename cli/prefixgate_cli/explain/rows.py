"""Finds the request in a row of a log, and puts a repaired input back in its place."""

import json
from typing import Any

from prefixgate.internal.rpc.calls import Refusal
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_cli.explain.entry import Entry
from prefixgate_gateway import validation
from prefixgate_gateway.openai.requests import BadField, parse_json, parse_request

Row = dict[str, Any]

_INPUTS = ("messages", "prompt", "token_ids")
_WRAPPERS = ("body", "request", "request_body")  # OpenAI's Batch API uses the first.
_MAX_WRAPPERS = 3
# As protobuf's JSON form spells them.
_CAMEL_CASE = {"tokenIds": "token_ids", "cacheScope": "cache_scope", "bypassCache": "bypass_cache"}
_CACHE_FIELDS = ("cache_scope", "bypass_cache")
_HTTP_ONLY_ROLE = "developer"
# What a message says. Any other key, such as a time or an id, is the log's own.
_MESSAGE_KEYS = {"role", "content", "name", "tool_calls", "function_call", "audio"}


def read_request(row: Row) -> tuple[str, pb.GenerateRequest, list[str]]:
    """Returns the tenant, the request, and the other fields that the gateway would refuse.

    A log from another server is full of those, and is still worth explaining. Only an input that
    the gateway would refuse raises Refusal.
    """
    *outer, body = map(_normalised, _layers(row))
    labels = {name: value for layer in (*outer, body) for name, value in layer.items()}
    given = [name for name in _INPUTS if body.get(name)]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise validation.invalid(f"needs one of messages, prompt and token_ids; has {found}")
    tenant = labels.get("tenant", "")
    if type(tenant) not in (str, int):
        raise BadField("tenant", "must be a string or a whole number")
    chat = given == ["messages"]
    cache_fields = {name: labels[name] for name in _CACHE_FIELDS if name in labels}
    request = _parse(given[0], body[given[0]], cache_fields)
    validation.check_generate(request)
    ignored = [name for name in body if _would_refuse(name, body[name], chat=chat)]
    if chat:
        others = {key for m in body["messages"] for key in m.keys() - _MESSAGE_KEYS if m[key]}
        ignored += [f"messages[].{key}" for key in sorted(others)]
    return str(tenant), request, ignored


def with_input(row: Row, entry: Entry) -> Row:
    """Returns the row with the entry's input in place of its own."""
    if key := _wrapper(row):
        inner = with_input(_unwrapped(row[key]), entry)
        return row | {key: json.dumps(inner) if isinstance(row[key], str) else inner}
    name = next(name for name in row if _CAMEL_CASE.get(name, name) in _INPUTS and row[name])
    if entry.field == "messages":
        pairs = zip(entry.roles, entry.texts, strict=True)
        return row | {name: [{"role": role, "content": text} for role, text in pairs]}
    text = entry.texts[0]
    return row | {name: text if entry.field == "prompt" else [*map(ord, text)]}


def _parse(field: str, value: object, cache_fields: Row) -> pb.GenerateRequest:
    if field == "token_ids" and not (isinstance(value, list) and set(map(type, value)) == {int}):
        raise BadField(field, "must be a list of whole numbers")
    if field != "messages":
        return parse_request({"prompt": value, **cache_fields}, chat=False).request
    # Over gRPC a message may have any role, so only its content has to pass the HTTP rules.
    roles = {}
    if isinstance(value, list):
        roles = {i: m["role"] for i, m in enumerate(value) if _has_free_role(m)}
        value = [_said(message) for message in value]
        value = [m | {"role": "user"} if i in roles else m for i, m in enumerate(value)]
    request = parse_request({"messages": value, **cache_fields}, chat=True).request
    for i, role in roles.items():
        request.messages[i].role = role
    return request


def _said(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return {key: value for key, value in message.items() if key in _MESSAGE_KEYS}


def _has_free_role(message: object) -> bool:
    role = message.get("role") if isinstance(message, dict) else None
    return isinstance(role, str) and role != _HTTP_ONLY_ROLE


def _would_refuse(name: str, value: object, *, chat: bool) -> bool:
    if name in (*_INPUTS, *_CACHE_FIELDS, "tenant"):
        return False
    least: Row = {"messages": [{"role": "user", "content": ""}]} if chat else {"prompt": "a"}
    try:
        parse_request(least | {name: value}, chat=chat)
    except Refusal:
        return True
    return False


def _layers(row: Row) -> list[Row]:
    """From the row inwards to the request."""
    layers = [row]
    while key := _wrapper(layers[-1]):
        if len(layers) > _MAX_WRAPPERS:
            raise validation.invalid(f"the request is wrapped more than {_MAX_WRAPPERS} times")
        layers.append(_unwrapped(layers[-1][key]))
    return layers


def _wrapper(row: Row) -> str | None:
    if any(_CAMEL_CASE.get(name, name) in _INPUTS and value for name, value in row.items()):
        return None
    for key in _WRAPPERS:
        value = row.get(key)
        if isinstance(value, dict) or (isinstance(value, str) and value.lstrip()[:1] == "{"):
            return key
    return None


def _unwrapped(value: Row | str) -> Row:
    """A proxy's log holds the body as a string."""
    return parse_json(value.encode()) if isinstance(value, str) else value


def _normalised(row: Row) -> Row:
    return {_CAMEL_CASE.get(name, name): value for name, value in row.items() if value is not None}
