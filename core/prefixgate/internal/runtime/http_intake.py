"""Decides whose HTTP request to parse next."""

import asyncio
import re
from collections import deque
from collections.abc import Callable

_CREDENTIAL = re.compile(rb"\nauthorization:[^\r\n]*", re.IGNORECASE)

# Starts on a request. Returns False if its connection has closed meanwhile.
Start = Callable[[], bool]


class Intake:
    """Starts one request of each sender in each pass of the event loop.

    Reading a head costs far less than serving it, so another's request gets past a burst. A
    sender is told by its raw credential, or without one by its route; that decides only the order.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: dict[bytes, deque[Start]] = {}

    def add(self, head: bytes, start: Start) -> None:
        """Calls `start` now, or in the sender's next free pass. `head` may be incomplete."""
        credential = _CREDENTIAL.search(head)
        sender = credential[0] if credential else head.partition(b"\n")[0]
        if sender in self._waiting:
            self._waiting[sender].append(start)
        else:
            self._waiting[sender] = deque()
            self._loop.call_soon(self._next, sender)
            start()

    def _next(self, sender: bytes) -> None:
        waiting = self._waiting[sender]
        while waiting:
            if waiting.popleft()():
                self._loop.call_soon(self._next, sender)
                return
        del self._waiting[sender]
