"""Ends a request's answers at once when it is interrupted, or its caller has stopped reading."""

import asyncio
import time
from typing import Any

from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_gateway.request.job import Job
from prefixgate_gateway.serving.outlet import Outlet


class Watchdog:
    """Ends a block with a Refusal if `job` is interrupted, or one drain takes over `seconds`.

    The block must send through the outlet that this gives it. One timer serves a whole stream,
    since a timeout for each token would cost more than sending it.
    """

    def __init__(self, job: Job, outlet: Outlet, seconds: float) -> None:
        self.send = outlet.send
        self._job = job
        self._outlet = outlet
        self._seconds = seconds
        self._block = asyncio.timeout(None)
        self._refusal: Refusal | None = None
        self._draining_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Outlet:
        await self._block.__aenter__()
        self._job.interrupt = self._end
        return self

    async def __aexit__(self, *exception: Any) -> None:
        self._job.interrupt = None
        if self._timer:
            self._timer.cancel()
        try:
            await self._block.__aexit__(*exception)
        except TimeoutError:
            assert self._refusal
            raise self._refusal from None
        finally:
            self._refusal = None  # Its traceback would keep the request in a reference cycle.

    async def drain(self) -> None:
        self._draining_since = time.monotonic()
        if not self._timer:
            self._check()
        await self._outlet.drain()
        self._draining_since = None

    def _check(self) -> None:
        waited = 0 if self._draining_since is None else time.monotonic() - self._draining_since
        if waited >= self._seconds:
            message = f"the caller read nothing of the answer for {self._seconds:g} s"
            self._end(Refusal(Kind.READER_STALLED, message))
        else:
            self._timer = asyncio.get_running_loop().call_later(self._seconds - waited, self._check)

    def _end(self, refusal: Refusal) -> None:
        if not self._refusal:
            self._refusal = refusal
            self._block.reschedule(0)
