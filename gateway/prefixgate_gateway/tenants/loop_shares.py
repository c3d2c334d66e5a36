"""Divides a busy event loop's time between the tenants whose answers it passes on.

A tenant that is past its part waits. Its tokens are then sent several at a time, which costs less.
If that is not enough, its answers' windows stop moving, and its workers pause them.
"""

import asyncio
import time
from collections.abc import Callable, Sequence

BUSY_LOAD = 0.65  # While the loop works for less of its time than this, nobody waits.
TARGET_LOAD = 0.75
LEAST_FOR_ANSWERS = 0.25  # of the loop's time, however much other work it has
PERIOD_SECONDS = 0.25
BURST_SECONDS = 0.005  # of the loop's time, which a tenant may use at once

_UNTIMED_SECONDS = 20e-6  # Receiving a message, and the system call that sends it on.
_MAX_CHARGE_SECONDS = 0.002  # A message that took longer has waited for a core or for the GIL.


class LoopShare:
    """One tenant's use of the event loop."""

    def __init__(self) -> None:
        self.is_held = False  # If set, await `LoopShares.wait` before passing on more.
        self.seconds = 0.0  # in the current period
        self.paid_at = 0.0  # when its part of the loop's time will have covered what it used
        self.queue = asyncio.Lock()
        self.num_waiting = 0


class LoopShares:
    def __init__(
        self,
        clock: Callable[[], float] = time.monotonic,
        cpu_clock: Callable[[], float] = time.thread_time,
    ) -> None:
        self.clock = clock
        self._cpu_clock = cpu_clock
        self._period_start, self._cpu_at_start = clock(), cpu_clock()
        self._active: list[LoopShare] = []  # in the current period
        self._fair_part = 0.0  # of the loop's time, or 0 while the loop is not busy

    def charge(self, share: LoopShare, started: float) -> None:
        """Counts a message against its tenant. `started` is the `clock` before the work on it."""
        now = self.clock()
        if now - self._period_start >= PERIOD_SECONDS:
            self._start_period(now)
        if (seconds := now - started + _UNTIMED_SECONDS) > _MAX_CHARGE_SECONDS:
            seconds = _MAX_CHARGE_SECONDS
        if not share.seconds:
            self._active.append(share)
        share.seconds += seconds
        if part := self._fair_part:
            share.paid_at = max(share.paid_at, now - BURST_SECONDS / part) + seconds / part
            share.is_held |= share.paid_at > now

    async def wait(self, share: LoopShare) -> None:
        """Waits until the tenant is within its part. Its answers go on in order of arrival."""
        share.num_waiting += 1
        try:
            async with share.queue:
                await asyncio.sleep(max(0.0, share.paid_at - self.clock()))
        finally:
            share.num_waiting -= 1
            share.is_held = share.num_waiting > 0

    def _start_period(self, now: float) -> None:
        """Sets the fair part from the period that has ended."""
        elapsed, cpu_now = now - self._period_start, self._cpu_clock()
        uses = sorted(share.seconds / elapsed for share in self._active)
        other_work = max(0.0, (cpu_now - self._cpu_at_start) / elapsed - sum(uses))
        is_busy = sum(uses) + other_work > BUSY_LOAD
        capacity = max(LEAST_FOR_ANSWERS, TARGET_LOAD - other_work)
        self._fair_part = _fair_part(uses, capacity) if is_busy else 0
        for share in self._active:
            share.seconds = 0
        self._active, self._period_start, self._cpu_at_start = [], now, cpu_now


def _fair_part(uses: Sequence[float], capacity: float) -> float:
    """Returns an equal part of what the tenants that use less than that leave. `uses` ascend."""
    num_left = len(uses) or 1
    for use in uses[:-1]:
        if use >= capacity / num_left:
            break
        capacity, num_left = capacity - use, num_left - 1
    return capacity / num_left
