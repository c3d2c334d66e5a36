"""Ends a request whose caller has stopped reading its answer."""

import asyncio
import time
from typing import Any

import grpc

from prefixgate.internal.rpc.calls import Refusal
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.fan_out import Send


class StallGuard:
    """Gives a block a `send` that ends it with a Refusal if one message takes over `seconds`.

    One timer serves a whole stream. A timeout for each token would cost more than sending it.
    """

    def __init__(self, send: Send, seconds: float) -> None:
        self._send = send
        self._seconds = seconds
        self._stalled = asyncio.timeout(None)
        self._sending_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Send:
        await self._stalled.__aenter__()
        return self._guarded_send

    async def __aexit__(self, *exception: Any) -> None:
        if self._timer:
            self._timer.cancel()
        try:
            await self._stalled.__aexit__(*exception)
        except TimeoutError:
            message = f"the caller read nothing of the answer for {self._seconds:g} s"
            raise Refusal(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None

    async def _guarded_send(self, message: pb.GenerateResponse) -> None:
        self._sending_since = time.monotonic()
        if not self._timer:
            self._check()
        await self._send(message)
        self._sending_since = None

    def _check(self) -> None:
        waited = 0 if self._sending_since is None else time.monotonic() - self._sending_since
        if waited >= self._seconds:
            self._stalled.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(self._seconds - waited, self._check)
