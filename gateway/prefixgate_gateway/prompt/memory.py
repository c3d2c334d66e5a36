"""The gateway's memory of recent prompts, which lets a turn cost only what is new in it.

An entry is what some step made of a list of items, such as the tokens of a chat's messages. A
later list finds the entry with which it shares the most leading items.

Every entry belongs to one namespace, since a shared entry would show by its speed what others sent.
"""

import asyncio
import heapq
import operator
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress, count
from typing import Any, Generic, NamedTuple, TypeVar

Value = TypeVar("Value")

LIFETIME_SECONDS = 300  # Entries hold callers' text, so they are kept only between turns.

_EXPIRE_SECONDS = 10
_SLICE_SECONDS = 0.001
_ENTRY_BYTES = 1024  # more than it takes, since very many entries would slow the garbage collector
_KEY_BYTES = 120
# An entry replaces the one that it was found by, unless that has more items of its own than this.
_MAX_REPLACED_ITEMS = 4
_SPARE_PART = 1 / 64  # A full memory frees this much at a time, since ranking tenants takes long.


class _Content(NamedTuple):
    label: tuple[bytes, bytes]  # its namespace and its kind
    items: Sequence[Hashable]
    # A hash of its label and first item, of those and the second item, and so on. Keys only find an
    # entry. What it shares with a list is decided by comparing the items.
    keys: Sequence[int]
    value: Any
    num_bytes: int
    kept_at: float


@dataclass(slots=True, eq=False)
class _Entry:
    content: _Content  # A chat's next turn replaces it, so that the shared keys need no change.


class _Replaced(NamedTuple):
    entry: _Entry
    content: _Content  # as it was found. Another request may have replaced it since.
    num_shared: int


class _Shelf:
    """One tenant's entries."""

    def __init__(self) -> None:
        self.entries: OrderedDict[_Entry, None] = OrderedDict()  # oldest first
        self.by_key: dict[int, _Entry] = {}  # A key of several entries finds the last to gain it.
        self.num_bytes = 0

    @property
    def oldest(self) -> _Entry:
        return next(iter(self.entries))


class PromptMemory:
    """Holds every tenant's entries. Safe to call from several threads.

    It holds at most `max_bytes`, and one tenant at most half of that. When it is full, the tenant
    that holds the most loses its oldest entries.
    """

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._max_tenant_bytes = max_bytes // 2
        self._shelves: dict[str, _Shelf] = {}
        self._forgotten_at: dict[str, float] = {}
        self._cleared_at = float("-inf")
        self._lock = threading.Lock()

    def of(self, tenant: str, arrived: float) -> "TenantMemory":
        """Returns the memory as one request may use it. `arrived` is on the monotonic clock."""
        return TenantMemory(self, tenant, arrived)

    async def keep_expiring(self) -> None:
        while True:
            await asyncio.sleep(_EXPIRE_SECONDS)
            await self.expire()

    async def expire(self) -> None:
        """Removes the entries that are too old, a little in each turn of the event loop."""
        cutoff, pause_at = time.monotonic() - LIFETIME_SECONDS, 0.0
        with self._lock:
            tenants = [*self._shelves]
        for tenant in tenants:
            while self._remove_older(tenant, cutoff):
                if time.monotonic() > pause_at:
                    await asyncio.sleep(0)
                    pause_at = time.monotonic() + _SLICE_SECONDS

    def forget(self, tenant: str) -> None:
        """Erases the tenant's entries. Its requests that have already arrived can add no more."""
        with self._lock:
            self._forgotten_at[tenant] = time.monotonic()
            if shelf := self._shelves.pop(tenant, None):
                self.num_bytes -= shelf.num_bytes

    def clear(self) -> None:
        """As `forget`, for every tenant."""
        with self._lock:
            self._cleared_at, self._forgotten_at = time.monotonic(), {}
            self._shelves, self.num_bytes = {}, 0

    def find(self, tenant: str, keys: Sequence[int]) -> _Entry | None:
        """Returns the entry with the latest of these keys."""
        with self._lock:
            shelf = self._shelves.get(tenant)
            return (
                next(filter(None, map(shelf.by_key.get, reversed(keys))), None) if shelf else None
            )

    def add(self, tenant: str, arrived: float, new: _Content, old: _Replaced | None) -> None:
        with self._lock:
            is_purged = arrived <= self._forgotten_at.get(tenant, self._cleared_at)
            if is_purged or new.num_bytes > self._max_tenant_bytes:
                return
            shelf = self._shelves.get(tenant) or self._shelves.setdefault(tenant, _Shelf())
            if old and old.entry.content is old.content and old.entry in shelf.entries:
                entry, _, num_kept_keys = old
                self._remove(shelf, entry, num_kept_keys)
                entry.content = new
            else:
                entry, num_kept_keys = _Entry(new), 0
            shelf.entries[entry] = None
            shelf.by_key.update(dict.fromkeys(new.keys[num_kept_keys:], entry))
            shelf.num_bytes += new.num_bytes
            self.num_bytes += new.num_bytes
            while shelf.num_bytes > self._max_tenant_bytes:
                self._remove(shelf, shelf.oldest)
            if self.num_bytes > self._max_bytes:
                self._take_from_the_largest()

    def _remove_older(self, tenant: str, cutoff: float) -> bool:
        """Removes the tenant's oldest entry and returns True, if it was kept before `cutoff`."""
        with self._lock:
            if (shelf := self._shelves.get(tenant)) and not shelf.entries:
                del self._shelves[tenant]
            elif shelf and shelf.oldest.content.kept_at < cutoff:
                self._remove(shelf, shelf.oldest)
                return True
        return False

    def _take_from_the_largest(self) -> None:
        largest = [(-shelf.num_bytes, tenant) for tenant, shelf in self._shelves.items()]
        heapq.heapify(largest)
        while self.num_bytes > self._max_bytes * (1 - _SPARE_PART):
            shelf = self._shelves[tenant := largest[0][1]]
            self._remove(shelf, shelf.oldest)
            heapq.heapreplace(largest, (-shelf.num_bytes, tenant))

    def _remove(self, shelf: _Shelf, entry: _Entry, num_kept_keys: int = 0) -> None:
        del shelf.entries[entry]
        by_key = shelf.by_key
        for key in entry.content.keys[num_kept_keys:]:
            if by_key.get(key) is entry:
                del by_key[key]
        shelf.num_bytes -= entry.content.num_bytes
        self.num_bytes -= entry.content.num_bytes


class TenantMemory(NamedTuple):
    """The memory for a request whose scope is not known yet."""

    memory: PromptMemory
    tenant: str
    arrived: float

    def within(self, namespace: bytes) -> "Memory":
        return Memory(self, namespace)


class Memory(NamedTuple):
    """The memory of one namespace, for one request."""

    owner: TenantMemory
    namespace: bytes

    def recall(self, kind: bytes, items: Iterable[Hashable]) -> "Recalled[Any]":
        """Finds the entry of this kind that shares the most leading items with `items`."""
        return Recalled(self.owner, (self.namespace, kind), tuple(items))


class Recalled(Generic[Value]):
    """What the memory has for a list of items. Other threads may be reading the same value."""

    def __init__(
        self, owner: TenantMemory, label: tuple[bytes, bytes], items: Sequence[Hashable]
    ) -> None:
        self.value: Value | None = None
        self.num_shared = 0  # leading items
        self._owner, self._label, self._items = owner, label, items
        self._keys = tuple(accumulate(map(hash, items), initial=hash(label)))[1:]
        self._replaced: _Replaced | None = None
        entry = owner.memory.find(owner.tenant, self._keys)
        if entry and (found := entry.content).label == label:
            differing = compress(count(), map(operator.ne, items, found.items))
            self.num_shared = next(differing, min(len(items), len(found.items)))
            if self.num_shared:
                self.value = found.value
                if len(found.items) - self.num_shared <= _MAX_REPLACED_ITEMS:
                    self._replaced = _Replaced(entry, found, self.num_shared)

    def keep(self, value: Value, num_bytes: int) -> None:
        """Remembers `value`, which takes `num_bytes` of memory, for the items."""
        items, (memory, tenant, arrived) = self._items, self._owner
        num_bytes += _ENTRY_BYTES + len(self._label[0])
        num_bytes += sum(map(sys.getsizeof, items)) + _KEY_BYTES * len(items)
        content = _Content(self._label, items, self._keys, value, num_bytes, time.monotonic())
        memory.add(tenant, arrived, content, self._replaced)
