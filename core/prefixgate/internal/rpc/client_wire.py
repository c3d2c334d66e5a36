"""What the sync and async clients share: channels, and the translation to and from messages."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import grpc

from prefixgate.errors import Error, retry_hint
from prefixgate.internal.runtime import keepalive
from prefixgate.results import (
    CacheStatus,
    Chunk,
    Completion,
    Model,
    ModelCacheStatus,
    Usage,
    Warmed,
)
from prefixgate.v1 import gateway_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"
_CHANNEL_OPTIONS = [
    *keepalive.client_options(),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.max_receive_message_length", 2**26),  # ListTenants grows with tenants times models.
    # Or all clients in a process share a connection, and one tenant's calls queue behind another's.
    ("grpc.use_local_subchannel_pool", 1),
]

Metadata = tuple[tuple[str, str], ...]


def open_channel(api: Any, address: str | None, tls: bool, ca_file: str | Path | None) -> Any:
    """`api` is grpc or grpc.aio."""
    target = address or os.environ.get("PREFIXGATE_ADDRESS") or DEFAULT_ADDRESS
    if not (tls or ca_file):
        return api.insecure_channel(target, _CHANNEL_OPTIONS)
    roots = Path(ca_file).read_bytes() if ca_file else None
    return api.secure_channel(target, grpc.ssl_channel_credentials(roots), _CHANNEL_OPTIONS)


def authorization(api_key: str | None) -> Metadata:
    key = (os.environ.get("PREFIXGATE_API_KEY", "") if api_key is None else api_key).strip()
    if not (key.isascii() and key.isprintable()):
        raise ValueError("api_key has characters that no API key has")
    return (("authorization", f"Bearer {key}"),)


def with_request_id(metadata: Metadata, request_id: str | None) -> Metadata:
    if not request_id:
        return metadata
    if not (request_id.isascii() and request_id.isprintable()):
        raise ValueError("request_id must be printable ASCII")
    return (*metadata, ("x-request-id", request_id))


def request_fields(prompt: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    if isinstance(given.get("stop"), str):
        given["stop"] = [given["stop"]]
    return {"prompt": prompt, **given}


@contextlib.contextmanager
def translating_errors() -> Iterator[None]:
    try:
        yield
    except grpc.RpcError as error:
        raise Error(error.code(), error.details() or "", retry_hint(error)) from None


def chunk(message: pb.GenerateResponse) -> Chunk:
    last = bool(message.finish_reason)
    return Chunk(
        text=message.text,
        token_ids=list(message.token_ids),
        logprobs=list(message.logprobs),
        request_id=message.request_id,
        finish_reason=_name(pb.FinishReason, message.finish_reason) if last else None,
        worker_id=message.worker_id if last else None,
        usage=_usage(message.usage) if last else None,
        miss_reason=_name(pb.MissReason, message.miss_reason) if last else None,
    )


def completion(chunks: Sequence[Chunk]) -> Completion:
    last = chunks[-1]
    assert last.finish_reason and last.usage and last.miss_reason, "an OK stream has a last message"
    return Completion(
        text="".join(each.text for each in chunks),
        token_ids=[token_id for each in chunks for token_id in each.token_ids],
        logprobs=[logprob for each in chunks for logprob in each.logprobs],
        request_id=last.request_id,
        finish_reason=last.finish_reason,
        worker_id=last.worker_id or "",
        usage=last.usage,
        miss_reason=last.miss_reason,
    )


def warmed(message: pb.WarmResponse) -> Warmed:
    return Warmed(message.warmed_tokens, message.worker_id, _usage(message.usage))


def cache_status(message: pb.CacheStatus) -> CacheStatus:
    values = _fields(CacheStatus, message)
    values["models"] = tuple(
        ModelCacheStatus(**_fields(ModelCacheStatus, part)) for part in message.models
    )
    return CacheStatus(**values)


def models(message: pb.ListModelsResponse) -> list[Model]:
    return [Model(m.id, m.context_tokens, m.block_size, m.alias_of or None) for m in message.models]


def _fields(result: Any, message: object) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in fields(result)}


def _usage(message: pb.Usage) -> Usage:
    return Usage(message.prompt_tokens, message.cached_tokens, message.completion_tokens)


def _name(enum: Any, number: int) -> str:
    """A newer gateway may send a value that this client does not know."""
    return enum.Name(number).split("_", 2)[2].lower() if number in enum.values() else "unknown"
