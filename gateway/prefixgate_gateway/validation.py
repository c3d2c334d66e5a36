"""Checks of a request's fields. Each refusal names the field and its limit."""

import grpc

from prefixgate.internal.rpc.calls import Refusal
from prefixgate.v1 import gateway_pb2 as pb

MAX_MESSAGES = 20_000  # Each wire format checks it before it builds any.
MAX_ROLE_CHARS = 256
MAX_STOPS = 16
MAX_STOP_CHARS = 256
MAX_SCOPE_CHARS = 256
MAX_PIN_SECONDS = 86_400


def invalid(message: str) -> Refusal:
    return Refusal(grpc.StatusCode.INVALID_ARGUMENT, message)


def check(request: pb.GenerateRequest | pb.WarmRequest) -> None:
    if isinstance(request, pb.GenerateRequest):
        check_generate(request)
    else:
        _check_warm(request)


def check_generate(request: pb.GenerateRequest) -> None:
    _check_input(request)
    if request.HasField("max_tokens") and request.max_tokens < 1:
        raise invalid("max_tokens must be at least 1")
    if not 0 <= request.temperature <= 2:  # NaN fails every comparison.
        raise invalid("temperature must be from 0 to 2")
    if not 0 <= request.top_p <= 1:
        raise invalid("top_p must be from 0 to 1")
    if request.HasField("top_k") and request.top_k < 1:
        raise invalid("top_k must be at least 1")
    if len(request.stop) > MAX_STOPS:
        raise invalid(f"stop takes at most {MAX_STOPS} strings")
    if not all(0 < len(stop) <= MAX_STOP_CHARS for stop in request.stop):
        raise invalid(f"stop strings must have 1 to {MAX_STOP_CHARS} characters")


def _check_warm(request: pb.WarmRequest) -> None:
    _check_input(request)
    if request.pin_seconds > MAX_PIN_SECONDS:
        raise invalid(f"pin_seconds must be at most {MAX_PIN_SECONDS}")


def check_fits(num_input: int, max_tokens: int, context_tokens: int) -> None:
    limit = f"a request can hold {context_tokens} (the model's context, or the pool if smaller)"
    if num_input + min(max_tokens, 1) > context_tokens:
        raise invalid(f"the input has {num_input} tokens; with the answer, {limit}")
    if num_input + max_tokens > context_tokens:
        raise invalid(f"max_tokens is {max_tokens} and the input has {num_input} tokens; {limit}")


def check_could_fit(
    request: pb.GenerateRequest | pb.WarmRequest, context_tokens: int, longest_token_chars: int
) -> None:
    """Refuses an input that is sure to be too long, before it is rendered or hashed."""
    check_fits(len(request.token_ids), 0, context_tokens)
    if len(request.messages) > context_tokens:
        raise invalid(f"messages: there are more than a request's {context_tokens} tokens")
    num_chars = len(request.prompt) + sum(len(message.content) for message in request.messages)
    if num_chars > context_tokens * longest_token_chars:
        name = "messages" if request.messages else "prompt"
        raise invalid(f"{name}: {num_chars} characters exceed a request's {context_tokens} tokens")


def _check_input(request: pb.GenerateRequest | pb.WarmRequest) -> None:
    given = [name for name in ("prompt", "messages", "token_ids") if getattr(request, name)]
    if len(given) != 1:
        found = " and ".join(given) or "none"
        raise invalid(f"set exactly one of prompt, messages and token_ids; got {found}")
    for i, message in enumerate(request.messages):
        if not message.role:
            raise invalid(f"messages[{i}].role is empty")
        if len(message.role) > MAX_ROLE_CHARS:
            raise invalid(f"messages[{i}].role must have at most {MAX_ROLE_CHARS} characters")
    if len(request.cache_scope) > MAX_SCOPE_CHARS:
        raise invalid(f"cache_scope must have at most {MAX_SCOPE_CHARS} characters")
