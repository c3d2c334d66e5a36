"""Ends a request whose caller has stopped reading its answer."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

import grpc

from prefixgate.internal.rpc.calls import Refusal
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.fan_out import Send


@contextlib.asynccontextmanager
async def unless_stalled(send: Send, seconds: float) -> AsyncIterator[Send]:
    """Yields a `send` that ends the block with a Refusal if one message takes over `seconds`."""
    try:
        async with asyncio.timeout(None) as stalled:
            with contextlib.closing(_Watchdog(send, seconds, stalled)) as watchdog:
                yield watchdog.send
    except TimeoutError:
        if not stalled.expired():
            raise
        message = f"the caller read nothing of the answer for {seconds:g} s"
        raise Refusal(grpc.StatusCode.DEADLINE_EXCEEDED, message) from None


class _Watchdog:
    """Has one timer for a whole stream. A timeout for each token would cost more than its send."""

    def __init__(self, send: Send, seconds: float, stalled: asyncio.Timeout) -> None:
        self._send = send
        self._seconds = seconds
        self._stalled = stalled
        self._sending_since: float | None = None
        self._timer = asyncio.get_running_loop().call_later(seconds, self._check)

    async def send(self, message: pb.GenerateResponse) -> None:
        self._sending_since = time.monotonic()
        await self._send(message)
        self._sending_since = None

    def close(self) -> None:
        self._timer.cancel()

    def _check(self) -> None:
        waited = 0 if self._sending_since is None else time.monotonic() - self._sending_since
        if waited >= self._seconds:
            self._stalled.reschedule(0)
        else:
            self._timer = asyncio.get_running_loop().call_later(self._seconds - waited, self._check)
