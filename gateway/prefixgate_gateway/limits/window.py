"""A sliding window of one minute. The cache service's limits.lua keeps the same in Redis.

A token bucket would let twice the limit through in one minute: a full bucket, and then its refill.
"""

from dataclasses import dataclass

WINDOW_SECONDS = 60


@dataclass(slots=True)
class Second:
    """What was counted within one second. It leaves the window a minute after the last of it."""

    time: float
    requests: int
    tokens: int


class Window:
    __slots__ = ("requests", "seconds", "tokens")

    def __init__(self) -> None:
        self.seconds: list[Second] = []  # oldest first
        self.requests = 0
        self.tokens = 0

    def expire(self, now: float) -> None:
        """Drops what is over a minute old. Call it before reading the totals."""
        while self.seconds and self.seconds[0].time + WINDOW_SECONDS <= now:
            oldest = self.seconds.pop(0)
            self.requests -= oldest.requests
            self.tokens -= oldest.tokens

    def add(self, now: float, requests: int, tokens: int) -> None:
        """Counts requests and tokens. Negative tokens are refunded from the latest seconds."""
        self.expire(now)
        if tokens < 0:
            self._refund(-tokens)
            return
        if self.seconds and int((last := self.seconds[-1]).time) == int(now):
            last.time, last.requests, last.tokens = (
                now,
                last.requests + requests,
                last.tokens + tokens,
            )
        else:
            self.seconds.append(Second(now, requests, tokens))
        self.requests += requests
        self.tokens += tokens

    def seconds_until_freed(self, now: float, requests: int = 0, tokens: int = 0) -> float:
        """Returns how long it takes until that many requests and tokens have left the window."""
        for second in self.seconds:
            requests, tokens = requests - second.requests, tokens - second.tokens
            if requests <= 0 and tokens <= 0:
                return second.time + WINDOW_SECONDS - now
        return WINDOW_SECONDS

    def _refund(self, tokens: int) -> None:
        for second in reversed(self.seconds):
            refunded = min(tokens, second.tokens)
            second.tokens -= refunded
            self.tokens -= refunded
            if not (tokens := tokens - refunded):
                return
