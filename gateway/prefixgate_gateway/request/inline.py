"""Bounds the work on an input that may be done on the event loop.

A chat's next turn is long, but little of it is new, and moving it to a thread would cost more than
reading that part. So the work starts on the loop, and each step declares what it is about to read.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

Result = TypeVar("Result")

# Work is counted in bytes of text to tokenise. This much takes about three milliseconds.
MAX_NEW_BYTES = 12 * 1024
BYTES_PER_KNOWN_ITEM = 4  # Finding a message or a tool in the memory counts as this many.
JSON_BYTES_PER_BYTE = 4  # Reading this many bytes of JSON counts as one.


class NeedsThread(Exception):
    """The work is too much for the event loop, and can start again on a thread."""


@dataclass(slots=True)
class Allowance:
    input_bytes: int  # the whole input's size
    new_bytes: int = MAX_NEW_BYTES  # that may still be read


allowance: ContextVar[Allowance | None] = ContextVar("allowance", default=None)


def on_event_loop(work: Callable[[], Result], input_bytes: int = 0) -> Result:
    """Calls `work`, which raises NeedsThread unless it is small and quick."""
    token = allowance.set(Allowance(input_bytes))
    try:
        return work()
    finally:
        allowance.reset(token)


def spend(num_bytes: int = MAX_NEW_BYTES + 1) -> None:
    """Declares work on this many bytes, or by default on too many. It may raise NeedsThread."""
    if left := allowance.get():
        left.new_bytes -= num_bytes
        if left.new_bytes < 0:
            raise NeedsThread
