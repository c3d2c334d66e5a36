"""A successful reply, sent whole, in pieces, or as server-sent events."""

from collections.abc import Callable, Sequence

from starlette.types import Send

from prefixgate_gateway.http.rate_headers import rate_headers
from prefixgate_gateway.limits.rate import Rate

_JSON = (b"content-type", b"application/json")
_EVENTS = (b"content-type", b"text/event-stream; charset=utf-8")
_UNBUFFERED = ((b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))


class Reply:
    """A 200. Its status is sent with the first of its body, so until then a call can be refused."""

    def __init__(self, send: Send, request_id: str) -> None:
        self.is_streaming = False
        self.has_begun = False
        self.rates: Callable[[], Sequence[Rate]] = tuple  # gives the caller's
        self._send = send
        self._request_id = request_id

    def own_headers(self) -> dict[str, str]:
        """Returns the headers that any reply to the call carries, also a refusal."""
        return {"x-request-id": self._request_id} | rate_headers(self.rates())

    async def send_events(self, events: bytes) -> None:
        self.is_streaming = True
        await self._begin(_EVENTS, *_UNBUFFERED)
        if events:
            await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def send_piece(self, piece: bytes) -> None:
        """Sends a piece of a JSON body that is too large to hold."""
        await self._begin(_JSON)
        await self._send({"type": "http.response.body", "body": piece, "more_body": True})

    async def end(self, body: bytes) -> None:
        await self._begin(_JSON, (b"content-length", b"%d" % len(body)))
        await self._send({"type": "http.response.body", "body": body})

    async def _begin(self, *headers: tuple[bytes, bytes]) -> None:
        if not self.has_begun:
            self.has_begun = True
            headers += tuple(
                (k.encode(), value.encode()) for k, value in self.own_headers().items()
            )
            await self._send({"type": "http.response.start", "status": 200, "headers": [*headers]})
