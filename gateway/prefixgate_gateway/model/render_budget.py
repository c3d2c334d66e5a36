"""How much time and text one rendering of a chat template may take."""

import contextlib
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

from prefixgate_gateway.request import inline

MAX_SECONDS = 1.0  # of CPU time
SECONDS_PER_MESSAGE = 0.0001  # added to MAX_SECONDS
MAX_CHARS = 2**23

_LOOP_SECONDS = 0.002
_LOOP_CHARS = 2**14
_KEPT_PER_CHAR = 4  # A message may pass through several macros on its way into the prompt.
_CHECK_SECONDS = 0.001  # The CPU clock takes a system call to read, and the wall clock does not.

# Set while work is on a thread, to the event that says its caller has left.
_caller_left: ContextVar[threading.Event | None] = ContextVar("caller_left", default=None)


class Stopped(Exception):
    """A rendering was ended from outside the template."""


class OverBudget(Stopped):
    """The template takes too much time or text for this chat."""


@contextlib.contextmanager
def until(caller_left: threading.Event) -> Iterator[None]:
    """In the block, a rendering raises Stopped once the event is set."""
    token = _caller_left.set(caller_left)
    try:
        yield
    finally:
        _caller_left.reset(token)


class Budget:
    """The time and text that one rendering has left.

    Each method raises Stopped to end it, or NeedsThread if it runs on the event loop.
    """

    def __init__(self, num_messages: int) -> None:
        self._on_loop = inline.allowance.get()
        self._caller_left = _caller_left.get()
        seconds = MAX_SECONDS + num_messages * SECONDS_PER_MESSAGE
        self._seconds = _LOOP_SECONDS if self._on_loop else seconds
        self.max_chars = _LOOP_CHARS + 2 * self._on_loop.input_bytes if self._on_loop else MAX_CHARS
        self._chars_kept = 0
        self._deadline = time.thread_time() + self._seconds
        self._next_check = 0.0 if self._caller_left else time.monotonic() + _CHECK_SECONDS

    def check_time(self) -> None:
        if (now := time.monotonic()) < self._next_check:
            return
        self._next_check = now + _CHECK_SECONDS
        if self._caller_left and self._caller_left.is_set():
            raise Stopped
        if time.thread_time() > self._deadline:
            raise self._over(f"takes more than {self._seconds:.1f} s")

    def check_size(self, size: int) -> None:
        """Checks the size of one value, in characters or items."""
        if size > self.max_chars:
            raise self._over(f"makes more than {MAX_CHARS} characters")

    def keep(self, size: int) -> None:
        """Counts text that stays in memory, such as the pieces of a macro's result."""
        self._chars_kept += size
        self.check_size(self._chars_kept // _KEPT_PER_CHAR)

    def _over(self, excess: str) -> Exception:
        if self._on_loop:
            return inline.NeedsThread()
        return OverBudget(
            f"the chat template {excess} to render them; "
            "send fewer or smaller messages, tools or chat_template_kwargs"
        )
