"""The services' gRPC ports."""

import hmac
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import grpc

from prefixgate.internal.config.addresses import join_address
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.quotas import DEFAULT_QUOTA
from prefixgate.internal.config.tenants import Tenants
from prefixgate.internal.rpc import channels, protocol
from prefixgate.internal.rpc.calls import refuse
from prefixgate.internal.rpc.keyless import KeylessGuard, is_keyless
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime import keepalive
from prefixgate.internal.runtime.connections import connections_per_port
from prefixgate.internal.settings.gateway import GatewaySettings
from prefixgate.internal.settings.service import ServiceSettings

_PUBLIC_WINDOW_BYTES = 64 * 1024  # What a caller can send of a call that has not been admitted.
LEAST_STREAMS = 256
MAX_UNREAD_CALLS = 4096


def _default_streams(tenants: Tenants) -> int:
    """Few, since a neighbour's call can wait behind them all, but enough for any tenant."""
    quotas = *tenants.in_force.values(), *map(DEFAULT_QUOTA.on_plan, tenants.plans.values())
    limits = [each.max_concurrent_requests_per_gateway for each in quotas]
    largest = max((limit or MAX_UNREAD_CALLS for limit in limits), default=0)
    return min(max(LEAST_STREAMS, 2 * largest), MAX_UNREAD_CALLS)


def public_server(settings: GatewaySettings, tenants: Tenants) -> grpc.aio.Server:
    options = [
        ("grpc.max_receive_message_length", settings.max_request_bytes),
        ("grpc.http2.lookahead_bytes", _PUBLIC_WINDOW_BYTES),
        ("grpc.max_concurrent_streams", settings.max_streams or _default_streams(tenants)),
        # It counts ended calls until Python has freed them, and so fails callers within the limit.
        ("grpc.http.overload_protection", 0),
        # Past the first, gRPC cancels new calls at random, whoever made them.
        ("grpc.server.max_pending_requests", MAX_UNREAD_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", 2 * MAX_UNREAD_CALLS),
    ]
    return _server(settings, options, interceptors=[], client_ca=None)


def internal_server(settings: ServiceSettings) -> grpc.aio.Server:
    options = [
        ("grpc.max_receive_message_length", channels.INTERNAL_MESSAGE_BYTES),
        ("grpc.http2.lookahead_bytes", channels.INTERNAL_WINDOW_BYTES),
    ]
    client_ca = settings.internal_ca if settings.mutual_tls else None
    return _server(settings, options, [_CallerCheck(settings.internal_token)], client_ca)


def _server(
    settings: ServiceSettings,
    own_options: keepalive.GrpcOptions,
    interceptors: Sequence[Any],
    client_ca: Path | None,
) -> grpc.aio.Server:
    options = [
        *own_options,
        *channels.LEAN_OPTIONS,
        *keepalive.server_options(),
        ("grpc.per_message_decompression", 0),  # See decoding.py.
        ("grpc.so_reuseport", 0),  # Or a second server would silently take half of the calls.
        ("grpc.max_allowed_incoming_connections", connections_per_port(settings)),
        ("grpc.server_handshake_timeout_ms", round(settings.header_seconds * 1000)),
        ("grpc.max_connection_idle_ms", round(settings.idle_connection_seconds * 1000)),
    ]
    server = grpc.aio.server(interceptors=[*interceptors, KeylessGuard()], options=options)
    address = join_address(settings.host, settings.grpc_port)
    try:
        if settings.tls_cert:
            identity = channels.read_identity(settings.tls_cert, settings.tls_key)
            roots = channels.read_roots(client_ca) if client_ca else None
            credentials = grpc.ssl_server_credentials([identity], roots, roots is not None)
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"cannot listen on {address} (--grpc-port): is it in use?") from None
    return server


class _CallerCheck(grpc.aio.ServerInterceptor):
    """Refuses a call that lacks the internal token, or that has another protocol number."""

    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        headers = dict(handler_call_details.invocation_metadata)
        if not is_keyless(handler_call_details.method) and (refusal := self._refusal(headers)):
            return grpc.stream_stream_rpc_method_handler(partial(_refuse, refusal))
        return await continuation(handler_call_details)

    def _refusal(self, headers: Mapping[str, object]) -> Refusal | None:
        token = str(headers.get(channels.TOKEN_HEADER, ""))
        if not hmac.compare_digest(token.encode(), self._token):
            return Refusal(Kind.UNAUTHENTICATED, "wrong or missing internal token")
        number = str(headers.get(protocol.PROTOCOL_HEADER, 0))
        if number != str(protocol.PROTOCOL):
            message = f"the caller is incompatible: {protocol.describe_mismatch(number)}"
            return Refusal(Kind.PROTOCOL_MISMATCH, message)
        return None


async def _refuse(refusal: Refusal, requests: Any, context: Any) -> None:
    refuse(context, refusal)
