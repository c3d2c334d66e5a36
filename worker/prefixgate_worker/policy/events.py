"""The events that the prefix cache emits. Each subscriber reads them later, in order."""

import asyncio
from collections import deque
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    """Why a block was dropped from the cache."""

    INDEX = "index"  # The index evicted the block, before its space was needed.
    WORKER = "worker"  # The worker evicted the block, because the index had not freed enough.
    TTL = "ttl"
    PURGE = "purge"
    SUPERSEDED = "superseded"  # The block held a snapshot that its conversation has left behind.


class Cached(NamedTuple):
    """A block can now be found by its hash."""

    tenant: str
    hash: bytes
    parent: bytes  # empty for the first block of a tenant's chain
    block: int
    rank: float  # as in `Ranked`
    resumable: bool = True


class Marked(NamedTuple):
    """A cached block has become resumable, or has stopped being so."""

    tenant: str
    hash: bytes
    resumable: bool


class Ranked(NamedTuple):
    """A cached block has gained or lost a lifetime, and so has moved in the order of eviction."""

    tenant: str
    hash: bytes
    rank: float  # the end of its lifetime, or else its last use


class Dropped(NamedTuple):
    """A block can no longer be found. Its children were dropped before it."""

    tenant: str
    hash: bytes
    cause: Cause


class Leased(NamedTuple):
    """A sequence now relies on this block and its ancestors."""

    tenant: str
    lease_id: bytes
    hash: bytes


class Released(NamedTuple):
    """A sequence no longer relies on any block."""

    tenant: str
    lease_id: bytes


class RunningLow(NamedTuple):
    """Blocks should be evicted soon. `PrefixCache.shortfall` says how many, and whose."""

    is_urgent: bool  # A prompt that is being computed needs more blocks than are free.


Event = Cached | Marked | Ranked | Dropped | Leased | Released | RunningLow


class Subscription:
    """The events that one subscriber has not yet read."""

    def __init__(self) -> None:
        self.ready = asyncio.Event()  # set by each event, and cleared by the subscriber
        self._events: deque[Event] = deque()

    def put(self, event: Event) -> None:
        self._events.append(event)
        self.ready.set()

    def take(self) -> Iterator[Event]:
        """Yields and removes the unread events, oldest first."""
        while self._events:
            yield self._events.popleft()


class Events:
    def __init__(self) -> None:
        self._subscriptions: list[Subscription] = []

    def subscribe(self) -> Subscription:
        """Returns a new subscription, which keeps every later event until the event is taken."""
        self._subscriptions.append(subscription := Subscription())
        return subscription

    def emit(self, event: Event) -> None:
        for subscription in self._subscriptions:
            subscription.put(event)
