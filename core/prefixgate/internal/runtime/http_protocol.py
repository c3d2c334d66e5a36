"""One HTTP/1.1 connection, with limits on what it can cost before any key is seen."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import structlog

from prefixgate.internal.runtime.http_exchange import (
    PLAIN_TEXT,
    Disconnected,
    Exchange,
    Handler,
    reply_head,
)
from prefixgate.internal.runtime.http_intake import Intake
from prefixgate.internal.runtime.http_parser import (
    FREE_CHUNKS,
    MAX_HEADER_BYTES,
    MAX_HEADERS,
    Malformed,
    RequestParser,
)
from prefixgate.internal.runtime.pace import Pace, body_pace
from prefixgate.internal.runtime.serving import Detached
from prefixgate.internal.settings.service import ConnectionOptions

READ_AHEAD_BYTES = 8192  # Small, so that little of a body is read before its request is admitted.
MALFORMED_PER_SECOND = 100

_MALFORMED_AT_ONCE = 16
_MAX_UNSENT_BYTES = 64 * 1024
_BODY_READ_BYTES = 256 * 1024
_MALFORMED_TEXT = (
    f"The request is not HTTP/1.1, or has over {MAX_HEADERS} headers, over "
    f"{MAX_HEADER_BYTES} bytes of them, or over {FREE_CHUNKS} tiny chunks.\n"
).encode()

InUse = Callable[[str], contextlib.AbstractContextManager[None]]

log = structlog.get_logger()


@dataclass
class Port:
    """What all of a port's connections share."""

    handler: Handler
    options: ConnectionOptions
    is_draining: bool = False
    num_handlers: int = 0  # that are running. A handler may outlive its connection.
    requests: Detached = field(default_factory=Detached)
    intake: Intake = field(default_factory=Intake)
    buffer: memoryview = field(default_factory=lambda: memoryview(bytearray(_BODY_READ_BYTES)))
    keyless_bodies: Pace = field(default_factory=body_pace)
    malformed: Pace = field(default_factory=lambda: Pace(MALFORMED_PER_SECOND, _MALFORMED_AT_ONCE))
    _unflushed: "list[HttpProtocol]" = field(default_factory=list)

    def flush_soon(self, connection: "HttpProtocol") -> None:
        """Writes a connection's held data in the loop's next pass, together with the others'.

        Each write wakes a reader and leaves the CPU's caches cold. So preparing all of a step's
        tokens, and then writing them all, costs less than writing each as it is ready.
        """
        if not self._unflushed:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unflushed.append(connection)

    def _flush(self) -> None:
        connections, self._unflushed = self._unflushed, []
        for connection in connections:
            connection.write(b"")


class HttpProtocol(asyncio.BufferedProtocol):
    """Serves a connection's requests one at a time, each in a task of its own.

    It reads on while it answers, to notice a disconnect, but only until `READ_AHEAD_BYTES` wait.
    """

    _transport: asyncio.Transport

    def __init__(self, port: Port, in_use: InUse) -> None:
        self.in_use = in_use
        self.closed = asyncio.Event()
        self._port = port
        self._loop = asyncio.get_running_loop()
        self._parser = RequestParser()
        self._exchange: Exchange | None = None
        self._unsent = b""
        self._is_made = False  # It has a transport, which has not been lost.
        self._is_open = False  # It is connected, and has sent nothing malformed.
        self._is_idle = True  # No byte of the next request has come.
        self._wants_head = self._wants_body = False
        self._is_reading = self._is_writable = True
        self._arrived, self._drained = asyncio.Event(), asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        # The TLS handshake counts towards the first head's time.
        self._head_due: float | None = self._loop.time() + port.options.header_seconds

    @property
    def is_busy(self) -> bool:
        """Whether a request has begun to arrive, and its connection is not yet closed or idle."""
        return not self._is_idle or (self._is_made and self._transport.get_write_buffer_size() > 0)

    def connection_made(self, transport: Any) -> None:
        assert self._head_due is not None
        self._transport, self._is_made, self._is_open = transport, True, True
        self._set_timer(self._head_due - self._loop.time(), transport.abort)
        if self._port.is_draining:
            self._close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_made = False
        self.closed.set()
        self._disconnect()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._port.buffer if self._wants_body else self._port.buffer[:READ_AHEAD_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        if not self._is_open:
            return
        self._parser.unparsed += self._port.buffer[:nbytes]
        if self._is_idle:
            self._queue_request()
        elif self._wants_head:
            self._parse_head()
        else:
            self._arrived.set()
        if len(self._parser.unparsed) >= READ_AHEAD_BYTES and not self._wants_head:
            self._set_reading(False)

    def pause_writing(self) -> None:
        self._is_writable = False
        self._drained.clear()

    def resume_writing(self) -> None:
        self._is_writable = True
        self._drained.set()

    def write(self, data: bytes) -> None:
        """Sends whatever `write_soon` holds, and then `data`."""
        data, self._unsent = self._unsent + data, b""
        if data and self._is_open and not self._transport.is_closing():
            self._transport.write(data)

    def write_soon(self, data: bytes) -> bool:
        """Sends `data` in the loop's next pass. Returns False if the write buffer is full."""
        if not self._unsent:
            self._port.flush_soon(self)
        self._unsent += data
        return self._is_writable and len(self._unsent) < _MAX_UNSENT_BYTES

    async def drain(self) -> None:
        """Waits until the write buffer has room, or the connection is lost."""
        self.write(b"")
        while not self._is_writable:
            await self._drained.wait()

    def has_whole_body(self, length: int) -> bool:
        """Whether all of a body that is `length` bytes long waits to be read."""
        return 0 < length <= len(self._parser.unparsed)

    async def read_body(self) -> bytes:
        """Returns the body's next piece, or nothing at its end. Raises Disconnected."""
        parser = self._parser
        while self._is_open:
            try:
                piece = parser.take_body()
            except Malformed:
                self._reject()
                break
            self._wants_body = parser.is_in_body
            if not parser.is_in_body:
                self._set_reading(len(parser.unparsed) < READ_AHEAD_BYTES)
                return piece
            if piece:
                return piece
            self._set_reading(True)
            self._arrived.clear()
            await self._arrived.wait()
        raise Disconnected

    def finish(self) -> None:
        """Closes the connection now if it is idle, and otherwise after its reply."""
        if self._exchange:
            self._exchange.keeps_alive = False
        elif self._is_open and (self._is_idle or self._wants_head):
            self._close()

    def abort(self) -> None:
        """Closes the connection at once, and drops whatever has not been sent."""
        if self._is_made:
            self._transport.abort()
            self.connection_lost(None)  # uvloop does not call it while it is still setting up.

    def _queue_request(self) -> None:
        self._is_idle = False
        self._port.intake.add(self._parser.unparsed[:READ_AHEAD_BYTES], self._parse_head)

    def _parse_head(self) -> bool:
        """Starts the next request if all of its head has come. Returns False if it never will."""
        if not self._is_open:
            return False
        try:
            head = self._parser.take_head()
        except Malformed:
            self._reject()
            return True
        self._wants_head = head is None
        if head:
            self._head_due = None
            self._stop_timer()
            self._exchange = exchange = Exchange(head, self, self._port.keyless_bodies)
            exchange.keeps_alive &= not self._port.is_draining
            self._port.requests.start(self._serve(exchange))
        else:
            self._set_reading(True)
            if self._head_due is None:
                self._head_due = self._loop.time() + self._port.options.header_seconds
                self._set_timer(self._port.options.header_seconds, self._transport.abort)
        return True

    async def _serve(self, exchange: Exchange) -> None:
        self._port.num_handlers += 1
        try:
            await self._port.handler(exchange)
        except Disconnected:
            pass
        except Exception:
            log.exception("handler failed")
            exchange.keeps_alive = False
            if not exchange.has_begun:
                exchange.respond(500, PLAIN_TEXT, b"The server failed; see its log.\n")
        finally:
            self._port.num_handlers -= 1
        if exchange.has_ended and self._parser.is_in_body:
            await self._discard_body(exchange.discard_pace)
        if not self._is_writable:  # Or the replies to requests that were sent ahead would pile up.
            await self.drain()
        self._exchange = None
        if not self._is_open:
            return
        if exchange.has_ended and exchange.keeps_alive and not self._parser.is_in_body:
            self._await_request()
        else:
            self._close()

    async def _discard_body(self, pace: Pace) -> None:
        """Reads off the rest of a request's body, after its reply has been sent.

        Many clients look for a reply only once they have sent everything. Closing a connection
        with data unread resets it, which would lose them the reply.
        """
        with contextlib.suppress(TimeoutError, Disconnected):
            async with asyncio.timeout(self._port.options.body_seconds):
                while (size := len(await self.read_body())) and self._parser.is_in_body:
                    await asyncio.sleep(pace.spend(size))

    def _await_request(self) -> None:
        if self._parser.unparsed:
            self._queue_request()
        else:
            self._is_idle = True
            self._set_reading(True)
            self._set_timer(self._port.options.idle_connection_seconds, self._close)

    def _reject(self) -> None:
        """Answers a malformed request, and closes. Past a rate, the answer waits."""
        exchange, reply = self._exchange, b""
        if not (exchange and exchange.has_begun):
            framing = f"content-length: {len(_MALFORMED_TEXT)}\r\nconnection: close\r\n"
            reply = reply_head(400, PLAIN_TEXT, framing)
            reply += b"" if exchange and exchange.method == "HEAD" else _MALFORMED_TEXT

        def answer() -> None:
            if not self._transport.is_closing():
                self._transport.write(reply)
                self._transport.close()

        self._set_reading(False)
        self._disconnect()
        self._set_timer(self._port.malformed.spend(1), answer)

    def _close(self) -> None:
        self._disconnect()
        self._transport.close()

    def _disconnect(self) -> None:
        """Drops the input, and wakes whatever waits for the caller."""
        self._is_open, self._parser.unparsed = False, b""
        self._stop_timer()
        self._arrived.set()
        self.resume_writing()
        if self._exchange:
            self._exchange.disconnect()

    def _set_reading(self, is_reading: bool) -> None:
        if is_reading != self._is_reading and not self._transport.is_closing():
            self._is_reading = is_reading
            if is_reading:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()

    def _set_timer(self, seconds: float, callback: Callable[[], None]) -> None:
        self._stop_timer()
        self._timer = self._loop.call_later(seconds, callback)

    def _stop_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
