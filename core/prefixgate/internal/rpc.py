"""gRPC servers and channels, with TLS and the internal token."""

import hmac
import math
import ssl
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.message import Message

from prefixgate.errors import RETRY_HEADER
from prefixgate.internal.errors import ConfigError
from prefixgate.internal.local_streams import LocalStream, socket_path
from prefixgate.internal.settings import ServiceSettings, join_address, split_address

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Metadata = tuple[tuple[str, str], ...]

_TOKEN_HEADER = "x-prefixgate-internal-token"
_INTERNAL_MESSAGE_BYTES = 64 * 1024 * 1024
_LEAN_OPTIONS = [
    # A fixed window, in place of the pings with which gRPC sizes one. Each wakes both peers.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    ("grpc.enable_channelz", 0),
]
_CHANNEL_OPTIONS = [
    *_LEAN_OPTIONS,
    # By default gRPC backs off for up to two minutes, long after a peer has come back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", _INTERNAL_MESSAGE_BYTES),
]


class Refusal(Exception):
    """Ends a call with a status that its caller should see."""

    def __init__(self, code: grpc.StatusCode, message: str, retry_seconds: float | None = None):
        super().__init__(message)
        self.code = code
        self.message = message
        self.retry_seconds = retry_seconds


async def abort(context: Context, refusal: Refusal) -> NoReturn:
    hint: Metadata = ()
    if refusal.retry_seconds is not None:
        hint = ((RETRY_HEADER, str(math.ceil(refusal.retry_seconds * 1000))),)
    await context.abort(refusal.code, refusal.message, hint)


def public_server(settings: ServiceSettings, max_message_bytes: int) -> grpc.aio.Server:
    return _server(settings, max_message_bytes, interceptors=[], client_ca=None)


def internal_server(settings: ServiceSettings) -> grpc.aio.Server:
    client_ca = settings.internal_ca if settings.mutual_tls else None
    check = _TokenCheck(settings.internal_token)
    return _server(settings, _INTERNAL_MESSAGE_BYTES, [check], client_ca)


class Dialer:
    """Opens channels to the other services. Pass `metadata` with every call."""

    def __init__(
        self, settings: ServiceSettings, cert: Path | None = None, key: Path | None = None
    ) -> None:
        self.metadata: Metadata = ((_TOKEN_HEADER, settings.internal_token),)
        self._tls_name = settings.internal_tls_name
        self._socket_folder = settings.socket_folder
        self._credentials = None
        if settings.internal_ca:
            identity: tuple[bytes, ...] = ()
            if settings.mutual_tls:
                own = (cert, key) if cert or key else (settings.tls_cert, settings.tls_key)
                identity = _read_identity(*own)
            roots = _read_roots(settings.internal_ca)
            self._credentials = grpc.ssl_channel_credentials(roots, *identity)

    def open(self, address: str, host: str) -> grpc.aio.Channel:
        """`address` is what `host` resolved to."""
        if self._credentials is None:
            return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)
        name = ("grpc.ssl_target_name_override", self._tls_name or host)
        return grpc.aio.secure_channel(address, self._credentials, [*_CHANNEL_OPTIONS, name])

    def streams(
        self, address: str, stub: object, method: str, response_type: type[Message]
    ) -> Callable[[], Any]:
        """Returns a function that opens a two-way stream, which has read, write and cancel."""
        if self._socket_folder is None:
            return partial(getattr(stub, method), metadata=self.metadata)
        path = socket_path(self._socket_folder, split_address(address)[1], method)
        return partial(LocalStream, path, response_type)


def _server(
    settings: ServiceSettings,
    max_message_bytes: int,
    interceptors: Sequence[Any],
    client_ca: Path | None,
) -> grpc.aio.Server:
    options = [
        *_LEAN_OPTIONS,
        ("grpc.max_receive_message_length", max_message_bytes),
        ("grpc.so_reuseport", 0),  # Or a second server would silently take half of the calls.
        # Finds callers that vanished without closing their connection, and cancels their calls.
        ("grpc.keepalive_time_ms", 30_000),
        ("grpc.keepalive_timeout_ms", 20_000),
    ]
    server = grpc.aio.server(interceptors=interceptors, options=options)
    address = join_address(settings.host, settings.grpc_port)
    try:
        if settings.tls_cert:
            identity = _read_identity(settings.tls_cert, settings.tls_key)
            roots = _read_roots(client_ca) if client_ca else None
            credentials = grpc.ssl_server_credentials([identity], roots, roots is not None)
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise ConfigError(f"cannot listen on {address} (--grpc-port): is it in use?") from None
    return server


def _read_identity(cert: Path | None, key: Path | None) -> tuple[bytes, bytes]:
    if cert is None or key is None:
        raise ConfigError("a TLS certificate and its key go together")
    try:
        # gRPC would report a bad pair only as a failure to bind or to connect.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, password="")
    except OSError as error:
        raise ConfigError(f"{cert} and {key} are not a PEM certificate and key: {error}") from None
    return key.read_bytes(), cert.read_bytes()


def _read_roots(path: Path) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        raise ConfigError(f"{path} holds no PEM certificates: {error}") from None
    return path.read_bytes()


class _TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = token.encode()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        given = str(dict(handler_call_details.invocation_metadata).get(_TOKEN_HEADER, ""))
        is_probe = handler_call_details.method.startswith("/grpc.health.v1.Health/")
        if is_probe or hmac.compare_digest(given.encode(), self._token):
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing internal token")
