"""Decides how much to read of each HTTP connection, and whose request to parse next."""

import asyncio
import re
from collections import deque
from typing import Any

import h11

from prefixgate.internal.runtime.http_protocol import LimitedProtocol

_HEAD_READ_BYTES = 8192  # Small, so that little of a body comes with it.
_BODY_READ_BYTES = 256 * 1024
_CREDENTIAL = re.compile(rb"\nauthorization:[^\r\n]*", re.IGNORECASE)


class Intake:
    """Parses one request of each sender in each pass of the event loop.

    Reading a head costs far less than parsing it, so another's request gets past a burst. A
    sender is told by its raw credential, or without one by its route; that decides only the order.
    """

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(_BODY_READ_BYTES))  # for all connections
        self._waiting: dict[bytes, deque[LimitedProtocol]] = {}

    def begin(self, protocol: LimitedProtocol, head: bytes) -> None:
        credential = _CREDENTIAL.search(head)
        sender = credential[0] if credential else head.partition(b"\n")[0]
        if sender in self._waiting:
            protocol.hold(head)
            self._waiting[sender].append(protocol)
        else:
            self._waiting[sender] = deque()
            asyncio.get_running_loop().call_soon(self._next, sender)
            protocol.data_received(head)

    def _next(self, sender: bytes) -> None:
        waiting = self._waiting[sender]
        while waiting:
            if not (protocol := waiting.popleft()).transport.is_closing():
                asyncio.get_running_loop().call_soon(self._next, sender)
                protocol.handle_events()
                return
        del self._waiting[sender]


class Reader(asyncio.BufferedProtocol):
    """Stands between a transport and its protocol."""

    def __init__(self, protocol: LimitedProtocol, intake: Intake) -> None:
        self._protocol = protocol
        self._intake = intake

    def get_buffer(self, sizehint: int) -> memoryview:
        is_body = self._protocol.conn.their_state is h11.SEND_BODY
        return self._intake.buffer if is_body else self._intake.buffer[:_HEAD_READ_BYTES]

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._intake.buffer[:nbytes])
        if self._protocol.is_between_requests:
            self._intake.begin(self._protocol, data)
        else:
            self._protocol.data_received(data)

    def connection_made(self, transport: Any) -> None:
        self._protocol.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
