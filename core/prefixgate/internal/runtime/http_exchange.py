"""One HTTP request and its reply, as a handler sees them."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Protocol

from prefixgate.internal.runtime.http_parser import Head
from prefixgate.internal.runtime.pace import Pace

PLAIN_TEXT = {"content-type": "text/plain; charset=utf-8"}

_PHRASES = {status.value: status.phrase for status in HTTPStatus}
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"
_LAST_CHUNK = b"0\r\n\r\n"


class Disconnected(Exception):
    """The caller has closed its connection, or has sent a malformed body."""


class Connection(Protocol):
    """What an exchange needs of its connection."""

    def write(self, data: bytes) -> None: ...

    def write_soon(self, data: bytes) -> bool: ...

    async def drain(self) -> None: ...

    def has_whole_body(self, length: int) -> bool: ...

    async def read_body(self) -> bytes: ...

    def in_use(self, tenant: str) -> contextlib.AbstractContextManager[None]: ...


class Exchange:
    """Reply with `respond`, or with `begin`, any number of `write`s, and `end`.

    None of those waits, and after a disconnect they do nothing.
    """

    def __init__(self, head: Head, connection: Connection, discard_pace: Pace) -> None:
        self.method, self.path, self.query = head.method, head.path, head.query
        self.headers, self.content_length = head.headers, head.content_length
        self.reply_headers: dict[str, str] = {}  # They are added to whichever reply is sent.
        self.keeps_alive = head.keeps_alive  # If cleared, the connection closes after the reply.
        self.discard_pace = discard_pace  # for the part of the body that the handler leaves unread
        self.on_disconnect: Callable[[], None] | None = None
        self.is_disconnected = self.has_begun = self.has_ended = False
        self._connection = connection
        self._may_chunk = not head.is_http_10
        self._awaits_continue = (
            self._may_chunk and self.headers.get("expect", "").lower() == "100-continue"
        )
        self._has_body = head.method != "HEAD"
        self._unsent_head = b""

    def in_use(self, tenant: str) -> contextlib.AbstractContextManager[None]:
        """Keeps the connection open during the block, however full its port gets."""
        return self._connection.in_use(tenant)

    def has_whole_body(self) -> bool:
        """Whether the first `read` would return all of the body, without waiting."""
        return self._connection.has_whole_body(self.content_length)

    def read(self) -> Awaitable[bytes]:
        """Returns the body's next piece, or nothing at its end. Raises Disconnected."""
        if self._awaits_continue and not self.has_begun:
            self._awaits_continue = False
            self._connection.write(_CONTINUE)
        return self._connection.read_body()

    def respond(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        """Sends a whole reply, in one write."""
        head = self._head(status, headers, f"content-length: {len(body)}\r\n")
        self._connection.write(head + body if self._has_body else head)
        self.has_ended = True

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        """Begins a reply of unknown length. Its head is sent with the first of its body."""
        framing = "transfer-encoding: chunked\r\n" if self._may_chunk else ""
        self._unsent_head = self._head(status, headers, framing)

    def write(self, data: bytes) -> bool:
        """Sends more of the body. If it returns False, await `drain` before writing more."""
        return self._connection.write_soon(self._framed(data))

    def drain(self) -> Awaitable[None]:
        """Waits until the caller has read enough for more to be written."""
        return self._connection.drain()

    def end(self, data: bytes) -> None:
        """Sends the last of the body."""
        ending = _LAST_CHUNK if self._may_chunk and self._has_body else b""
        self._connection.write(self._framed(data) + ending)
        self.has_ended = True

    def disconnect(self) -> None:
        """Tells the handler that nothing more can be read or sent."""
        if not self.is_disconnected:
            self.is_disconnected = True
            if self.on_disconnect:
                self.on_disconnect()

    def _framed(self, data: bytes) -> bytes:
        if not (data and self._has_body):
            data = b""
        elif self._may_chunk:
            data = b"%x\r\n%b\r\n" % (len(data), data)
        if self._unsent_head:
            data, self._unsent_head = self._unsent_head + data, b""
        return data

    def _head(self, status: int, headers: Mapping[str, str], framing: str) -> bytes:
        self.has_begun = True
        if self._awaits_continue:  # The caller may now send its body or not.
            self.keeps_alive = False
        if not self.keeps_alive:
            framing += "connection: close\r\n"
        return reply_head(status, {**headers, **self.reply_headers}, framing)


Handler = Callable[[Exchange], Awaitable[None]]


def reply_head(status: int, headers: Mapping[str, str], framing: str) -> bytes:
    """Returns a reply's head. `framing` holds whole lines, and no value may have a line break."""
    lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    start = f"HTTP/1.1 {status} {_PHRASES.get(status, '')}\r\ndate: {_date(int(time.time()))}\r\n"
    return f"{start}{lines}{framing}\r\n".encode("latin-1")


@lru_cache(maxsize=1)
def _date(seconds: int) -> str:
    return formatdate(seconds, usegmt=True)
