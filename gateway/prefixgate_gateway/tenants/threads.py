"""Parses, renders and tokenises large inputs off the event loop, at their tenant's cost."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from prefixgate_gateway.model import render_budget
from prefixgate_gateway.request import inline
from prefixgate_gateway.tenants.caller import Caller

Result = TypeVar("Result")

_THREADS = 8
_MAX_INLINE_BYTES = 512 * 1024  # Passing over this much takes a few milliseconds.


class InputThreads:
    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(_THREADS, "input")

    async def run(
        self, caller: Caller, work: Callable[[], Result], *, is_long: bool, may_repeat: bool = False
    ) -> Result:
        """Returns the result of `work`, which runs on a thread if it `is_long`.

        Other work takes about a millisecond, and runs on the event loop. So does work on a long
        input that `may_repeat` an earlier one. Either starts again on a thread if it is too much.
        """
        with contextlib.suppress(inline.NeedsThread):
            if not is_long:
                return inline.on_event_loop(work)
            if may_repeat and caller.input_bytes <= _MAX_INLINE_BYTES:
                return await self._try_on_loop(caller, work)
        return await self._run_on_thread(caller, work)

    async def _try_on_loop(self, caller: Caller, work: Callable[[], Result]) -> Result:
        """Runs `work` under the limits of the tenant's threads, and at the same cost to it."""
        await caller.reserve_thread()
        await asyncio.sleep(0)  # A tenant thus gets few such inputs into one pass of the loop.
        started = time.thread_time()
        try:
            return inline.on_event_loop(work, caller.input_bytes)
        finally:
            caller.thread_seconds += time.thread_time() - started

    async def _run_on_thread(self, caller: Caller, work: Callable[[], Result]) -> Result:
        await caller.reserve_thread()
        outcome: list[Result | Exception] = []
        caller_left = threading.Event()

        def timed() -> None:
            started = time.thread_time()
            try:
                with render_budget.until(caller_left):
                    outcome.append(work())
            except Exception as error:
                # Raised through the future, its traceback would keep the input in a cycle.
                outcome.append(error)
            caller.thread_seconds += time.thread_time() - started

        running = asyncio.get_running_loop().run_in_executor(self._executor, timed)
        try:
            await asyncio.shield(running)
            if isinstance(outcome[0], Exception):
                raise outcome[0]
            return outcome[0]
        finally:
            # A cancel stops only a rendering, so the request keeps its slot until the thread ends.
            caller_left.set()
            while not running.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([running])
            outcome.clear()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
