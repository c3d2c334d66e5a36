"""The services' HTTP ports."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from functools import partial

from prometheus_client import CollectorRegistry, generate_latest

from prefixgate.internal.runtime import keepalive
from prefixgate.internal.runtime.connections import (
    METRICS_CONNECTIONS,
    Connections,
    connections_per_port,
)
from prefixgate.internal.runtime.http_exchange import PLAIN_TEXT, Exchange, Handler
from prefixgate.internal.runtime.http_protocol import HttpProtocol, Port
from prefixgate.internal.runtime.listen import listen
from prefixgate.internal.runtime.serving import Detached
from prefixgate.internal.settings.service import ServiceSettings

_BACKLOG = 2048
_ACCEPTS_PER_TURN = 32
_ACCEPT_RETRY_SECONDS = 0.1
_DRAIN_POLL_SECONDS = 0.01
_METRICS_TEXT = {"content-type": "text/plain; version=0.0.4; charset=utf-8"}


def metrics_listener(
    registry: CollectorRegistry, is_ready: Callable[[], bool], settings: ServiceSettings
) -> contextlib.AbstractAsyncContextManager[object]:
    """Metrics and probes. They run on the event loop, so a stuck loop fails /healthz."""

    async def serve(exchange: Exchange) -> None:
        path = exchange.path.rstrip("/")
        if path not in ("/metrics", "/healthz", "/readyz"):
            exchange.respond(404, PLAIN_TEXT, b"There are /metrics, /healthz and /readyz.\n")
        elif exchange.method not in ("GET", "HEAD"):
            exchange.respond(405, PLAIN_TEXT | {"allow": "GET, HEAD"}, b"Use GET.\n")
        elif path == "/metrics":
            exchange.respond(200, _METRICS_TEXT, generate_latest(registry))
        elif path == "/healthz" or is_ready():
            exchange.respond(200, PLAIN_TEXT, b"ok\n")
        else:
            exchange.respond(503, PLAIN_TEXT, b"not ready\n")

    few = settings.model_copy(update={"max_connections": METRICS_CONNECTIONS})
    return http_listener(serve, few, settings.metrics_port, "--metrics-port")


@contextlib.asynccontextmanager
async def http_listener(
    handler: Handler, settings: ServiceSettings, port: int, flag: str
) -> AsyncIterator[Callable[[], None]]:
    """Serves requests during the block. Yields a function that starts the drain early."""
    with listen(settings.host, port, flag) as listener:
        server = _Server(listener, handler, settings)
        server.accept()
        try:
            yield server.start_drain
        finally:
            await server.close()


class _Server:
    """Accepts for itself. asyncio's server has no cap, and no sight of a connection during TLS."""

    def __init__(
        self, listener: socket.socket, handler: Handler, settings: ServiceSettings
    ) -> None:
        self._listener = listener
        self._settings = settings
        self._tls = _tls_context(settings)
        self._port = Port(handler, settings)
        self._limit = connections_per_port(settings)
        self._connections: Connections[asyncio.Task[None]] = Connections()
        self._protocols: set[HttpProtocol] = set()
        self._tasks = Detached()
        self._loop = asyncio.get_running_loop()
        self._drain_ends = 0.0
        listener.setblocking(False)
        listener.listen(_BACKLOG)
        keepalive.enable(listener)

    def accept(self) -> None:
        if not self._port.is_draining:
            self._loop.add_reader(self._listener.fileno(), self._accept_waiting)

    def start_drain(self) -> None:
        """Takes no more connections, and closes each open one after its current request."""
        if not self._port.is_draining:
            self._port.is_draining = True
            self._drain_ends = self._loop.time() + self._settings.drain_seconds
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()
            for protocol in self._protocols:
                protocol.finish()

    async def close(self) -> None:
        """Drains, and then ends the requests and connections that are left."""
        self.start_drain()
        try:
            while self._is_busy() and self._loop.time() < self._drain_ends:
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
        finally:
            await self._port.requests.close()
            await self._tasks.close()

    def _is_busy(self) -> bool:
        return self._port.num_handlers > 0 or any(each.is_busy for each in self._protocols)

    def _accept_waiting(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                accepted, _address = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of files or memory. The backlog keeps the caller meanwhile.
                self._loop.remove_reader(self._listener.fileno())
                self._loop.call_later(_ACCEPT_RETRY_SECONDS, self.accept)
                return
            if len(self._connections) >= self._limit:
                if (least_needed := self._connections.pop_least_needed()) is None:
                    accepted.close()
                    continue
                least_needed.cancel()
            task = self._tasks.start(self._serve(accepted))
            self._connections.add(task)
            task.add_done_callback(partial(self._forget, accepted))

    async def _serve(self, accepted: socket.socket) -> None:
        task = asyncio.current_task()
        assert task
        protocol = HttpProtocol(self._port, partial(self._in_use, task))
        self._protocols.add(protocol)
        try:
            with contextlib.suppress(OSError):  # It left, or its handshake failed.
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                await self._loop.connect_accepted_socket(
                    lambda: protocol,
                    accepted,
                    ssl=self._tls,
                    ssl_handshake_timeout=self._settings.header_seconds if self._tls else None,
                )
                await protocol.closed.wait()
        finally:
            self._protocols.discard(protocol)
            protocol.abort()

    def _in_use(
        self, task: "asyncio.Task[None]", tenant: str
    ) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if task.done() else self._connections.in_use(task, tenant)

    def _forget(self, accepted: socket.socket, task: "asyncio.Task[None]") -> None:
        self._connections.discard(task)
        accepted.close()


def _tls_context(settings: ServiceSettings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(settings.tls_cert, settings.tls_key)
    return context
