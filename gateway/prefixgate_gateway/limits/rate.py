"""A tenant's or a key's two rates, as one gateway sees them."""

from typing import NamedTuple

from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.v1 import limits_pb2 as pb
from prefixgate_gateway.limits import refusals
from prefixgate_gateway.limits.window import WINDOW_SECONDS, Window

_REMEMBERED_SECONDS = 1.0  # Redis may have been flushed since.


class Room(NamedTuple):
    """What is left of one limit."""

    remaining: int
    limit: int
    reset_seconds: float  # until all of the limit is free again


def part_of(limit: int, num_gateways: int) -> int:
    """Returns how much of a limit one gateway may hand out without Redis."""
    return max(1, limit // num_gateways)


class Rate:
    """Requests and tokens a minute. A limit of 0 does not apply."""

    def __init__(self, *, is_keys: bool) -> None:
        self.is_keys = is_keys
        self.max_requests = self.max_tokens = 0
        self.own = Window()  # what this gateway has counted
        self._unshared = Window()  # the part of that which it decided without Redis
        # What the other gateways have counted, as Redis last gave it:
        self._other_requests = self._other_tokens = 0
        self._others_at = self._others_end_at = 0.0
        self._full_until = 0.0  # when Redis has said that another request will fit

    def set_limits(self, requests: int | None, tokens: int | None) -> None:
        self.max_requests, self.max_tokens, self._full_until = requests or 0, tokens or 0, 0

    def add(self, now: float, requests: int, tokens: int, *, is_shared: bool) -> None:
        self.own.add(now, requests, tokens)
        if not is_shared:
            self._unshared.add(now, requests, tokens)

    def note_others(self, now: float, others: pb.WindowUse) -> None:
        self._other_requests, self._other_tokens = others.requests, others.tokens
        self._others_at, self._others_end_at = now, now + others.seconds_left

    def has_own_requests(self, now: float) -> bool:
        """Tells whether this gateway has admitted a request within the last minute."""
        self.own.expire(now)
        return bool(self.own.requests)

    def check(self, now: float) -> None:
        """Raises Refusal if it is plain without Redis that no request has room."""
        if now < self._full_until and now < self._others_at + _REMEMBERED_SECONDS:
            raise self._refusal(Kind.OVER_REQUEST_RATE, self._full_until - now)
        if 0 < self.max_requests <= self.own.requests or 0 < self.max_tokens <= self.own.tokens:
            self._check(self.own, 1, now, num_tokens=1)  # Some of that may have left the window.

    def check_part(self, now: float, num_tokens: int, num_gateways: int) -> None:
        """Raises Refusal unless this gateway's part of the limits has room for a request."""
        self._check(self.own, 1, now, num_tokens)
        self._check(self._unshared, num_gateways, now, num_tokens)

    def part_has_tokens(self, now: float, num_gateways: int) -> bool:
        """Tells whether this gateway's part of the token rate has any room."""
        self.own.expire(now)
        self._unshared.expire(now)
        limit = self.max_tokens
        part = part_of(limit, num_gateways)
        return not limit or (self.own.tokens < limit and self._unshared.tokens < part)

    def refusal_in(self, verdict: pb.Verdict, now: float) -> Refusal:
        """Returns the refusal that Redis gave. One over the request rate is remembered."""
        if verdict.exceeded == pb.LIMIT_REQUESTS:
            self._full_until = now + verdict.retry_seconds
            return self._refusal(Kind.OVER_REQUEST_RATE, verdict.retry_seconds)
        if verdict.input_tokens > self.max_tokens:
            return refusals.never_fits(verdict.input_tokens, self.max_tokens, is_keys=self.is_keys)
        return self._refusal(Kind.OVER_TOKEN_RATE, verdict.retry_seconds)

    def room(self, now: float) -> tuple[Room | None, Room | None]:
        """Returns what is left of the requests and of the tokens, each if it has a limit."""
        self.own.expire(now)
        requests, tokens, reset = self.own.requests, self.own.tokens, self._others_end_at - now
        if reset > 0:
            requests, tokens = requests + self._other_requests, tokens + self._other_tokens
        if self.own.seconds:
            reset = max(reset, self.own.seconds[-1].time + WINDOW_SECONDS - now)

        def of(limit: int, used: int) -> Room | None:
            return Room(max(0, limit - used), limit, max(0, reset)) if limit else None

        return of(self.max_requests, requests), of(self.max_tokens, tokens)

    def _check(self, window: Window, num_parts: int, now: float, num_tokens: int) -> None:
        window.expire(now)
        excess = window.requests + 1 - part_of(self.max_requests, num_parts)
        if self.max_requests and excess > 0:
            seconds = window.seconds_until_freed(now, requests=excess)
            raise self._refusal(Kind.OVER_REQUEST_RATE, seconds)
        excess = window.tokens + num_tokens - part_of(self.max_tokens, num_parts)
        if self.max_tokens and excess > 0:
            seconds = window.seconds_until_freed(now, tokens=excess)
            raise self._refusal(Kind.OVER_TOKEN_RATE, seconds)

    def _refusal(self, kind: Kind, seconds: float) -> Refusal:
        limit = self.max_requests if kind is Kind.OVER_REQUEST_RATE else self.max_tokens
        return refusals.over_rate(kind, limit, seconds, is_keys=self.is_keys)
