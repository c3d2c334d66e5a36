"""Reads off the rest of a refused request's body, after the refusal has been sent.

Many clients look for an answer only once they have sent everything, and closing a connection with
data unread resets it, which would lose them the refusal.
"""

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prefixgate.internal.runtime.pace import Pace, body_pace

_PACE = "discard_pace"


def discard_at(scope: Scope, pace: Pace) -> None:
    """Counts this request's unread body against `pace`, and not with those that have no key."""
    scope["state"][_PACE] = pace


class Lingering:
    def __init__(self, app: ASGIApp, seconds: float) -> None:
        self._app = app
        self._seconds = seconds
        self._keyless = body_pace()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_read = is_refused = False

        async def watched_receive() -> Message:
            nonlocal is_read
            message = await receive()
            is_read = not message.get("more_body")
            return message

        async def send_but_stay(message: Message) -> None:
            nonlocal is_refused
            if message["type"] == "http.response.start":
                is_refused = message["status"] >= 400 and not is_read
            elif is_refused:  # It has a Content-Length, so the caller sees it as complete.
                message = {**message, "more_body": True}
            await send(message)

        try:
            await self._app(scope, watched_receive, send_but_stay)
        finally:
            if is_refused:
                await self._discard(receive, scope["state"].get(_PACE, self._keyless))
                await send({"type": "http.response.body"})

    async def _discard(self, receive: Receive, pace: Pace) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._seconds):
                while (message := await receive()).get("more_body"):
                    await asyncio.sleep(pace.spend(len(message.pop("body"))))
