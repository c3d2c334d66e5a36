"""What the index has yet to hear, and what to do about its answers. No I/O; see link.py.

Only one batch is ever unanswered, so a digest describes exactly what the index should hold once
the batch is applied. Changes that cannot be delivered are thrown away: the next digest differs,
and the tenant's inventory replaces them all.
"""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate_worker.kv.blocks import PUBLIC, Block, BlockPool, Cause, Holding

MAX_CHANGES_PER_UPDATE = 512  # One update is one script, and Redis runs nothing beside it.
MAX_UPDATES_PER_BATCH = 32


class _Listing(NamedTuple):
    hash: bytes
    parent: bytes
    block: int
    used: float


_Item = _Listing | pb.Change | asyncio.Event


class Outbox:
    def __init__(self, pool: BlockPool) -> None:
        self.pending = asyncio.Event()  # there is something to send
        self.urgent = asyncio.Event()  # and it should not wait for more
        self.leases: dict[str, dict[bytes, bytes]] = {}  # tenant -> lease id -> hash
        self.describe_room: Callable[[], pb.Shortfall | None] = lambda: None
        self.connected = False
        self.num_inventories = 0
        self._pool = pool
        self._queues: dict[str, deque[_Item]] = {}
        self._known: set[str] = set()  # tenants that the index may hold something for
        self._to_check: set[str] = set()
        self._failing: set[str] = set()
        self._room_waiters: list[asyncio.Event] = []
        self._batch_waiters: list[asyncio.Event] = []
        self._evicted_by_index: Block | None = None
        pool.on_unlist.append(self._drop)

    @property
    def away(self) -> bool:
        return not self.connected or bool(self._failing)

    def publish(self, tenant: str, blocks: Iterable[Block]) -> None:
        """They go with the next batch. A batch for every step would take CPU from the model."""
        self._put(tenant, [_listing(block) for block in blocks], wake=False)

    def adopt(self, tenant: str, lease_id: bytes, block_hash: bytes) -> None:
        """Takes over the renewal of a lease that Acquire made."""
        if tenant != PUBLIC:
            self.leases.setdefault(tenant, {})[lease_id] = block_hash
            self._known.add(tenant)

    def hold(self, tenant: str, lease_id: bytes, block_hash: bytes) -> None:
        if self.leases.get(tenant, {}).get(lease_id) != block_hash:
            self.adopt(tenant, lease_id, block_hash)
            self._put(tenant, [_hold(lease_id, block_hash)], wake=False)

    def release(self, tenant: str, lease_id: bytes) -> None:
        leases = self.leases.get(tenant, {})
        if leases.pop(lease_id, None):
            self._put(tenant, [pb.Change(release=lease_id)])
            if not leases:
                del self.leases[tenant]

    def flush(self, tenant: str) -> asyncio.Event:
        """Returns an event that is set when the tenant's changes so far are applied, or lost."""
        done = asyncio.Event()
        if not self._put(tenant, [done], urgent=True):
            done.set()
        return done

    def ask_for_room(self) -> asyncio.Event:
        """Returns an event that is set when the index has answered, or cannot."""
        done = asyncio.Event()
        if self.connected and not (self._failing and self._failing >= self._known):
            self._room_waiters.append(done)
            self._signal(urgent=True)
        else:
            done.set()
        return done

    def check_all(self) -> None:
        """Has every tenant's digest compared, its leases renewed and its keys kept alive."""
        self._known.update(self._pool.holdings.keys() - {PUBLIC})
        self._to_check.update(self._known)
        for tenant in self._known:  # A place in line, or busy tenants could fill every batch.
            self._queues.setdefault(tenant, deque())
        self._signal(urgent=True)  # Even an empty batch shows that the stream is alive.

    def take_batch(self, pool_id: str) -> pb.SyncRequest:
        """Follow it with `answered` or `disconnected`, before the next."""
        batch = pb.SyncRequest(pool_id=pool_id)
        tenants = [*self._queues, *(self._to_check - self._queues.keys())]
        for tenant in tenants[:MAX_UPDATES_PER_BATCH]:
            self._fill_update(batch.updates.add(tenant=tenant))
        if self._room_waiters:
            if room := self.describe_room():
                batch.shortfall.CopyFrom(room)
            self._batch_waiters += self._room_waiters
            self._room_waiters = []
        if not self._queues and not self._to_check:
            self.pending.clear()
            self.urgent.clear()
        return batch

    def answered(self, batch: pb.SyncRequest, response: pb.SyncResponse) -> None:
        for eviction in response.evictions:
            self._obey(eviction)
        for tenant in response.failed:
            self._failing.add(tenant)
            self._known.add(tenant)
            self._discard(tenant)
        for update in batch.updates:
            if update.HasField("digest") and update.tenant not in response.failed:
                self._checked(update, differs=update.tenant in response.differing)
        self._wake(self._batch_waiters)

    def disconnected(self) -> None:
        self.connected = False
        for tenant in list(self._queues):
            self._discard(tenant)
        self._wake(self._batch_waiters)
        self._wake(self._room_waiters)

    def _fill_update(self, update: pb.Update) -> None:
        tenant, now = update.tenant, self._pool.clock()
        queue = self._queues.pop(tenant, None) or deque()
        for _ in range(min(len(queue), MAX_CHANGES_PER_UPDATE)):
            item = queue.popleft()
            if isinstance(item, _Listing):
                entry = update.changes.add().publish
                entry.hash, entry.parent, entry.block = item.hash, item.parent, item.block
                entry.idle_seconds = now - item.used
            elif isinstance(item, asyncio.Event):
                self._batch_waiters.append(item)
            else:
                update.changes.append(item)
        if queue:
            self._queues[tenant] = queue  # At the back, so a long inventory delays no one else.
        elif tenant in self._to_check:
            self._to_check.remove(tenant)
            update.changes.extend(_hold(*lease) for lease in self.leases.get(tenant, {}).items())
            holding = self._pool.holdings.get(tenant) or Holding()
            update.digest.CopyFrom(pb.Digest(count=len(holding.listed), sum=holding.digest))

    def _checked(self, update: pb.Update, *, differs: bool) -> None:
        tenant = update.tenant
        self._failing.discard(tenant)
        if differs:
            self.num_inventories += 1
            inventory = [_listing(block) for block in self._pool.listed(tenant).values()]
            self._put(tenant, [pb.Change(reset=True), *inventory], urgent=True)
        elif not update.digest.count and tenant not in self._queues and tenant not in self.leases:
            self._known.discard(tenant)

    def _obey(self, eviction: pb.Evicted) -> None:
        for entry in eviction.entries:
            block = self._pool.listed(eviction.tenant).get(entry.hash)
            if block and block.id == entry.block:
                # A busy block is relisted by its user. Saying nothing of a quiet leaf is the
                # common case; any other must be dropped again, after what is queued about it.
                self._evicted_by_index = None if block.refs or block.children else block
                self._pool.unlist(block, Cause.INDEX)

    def _drop(self, block: Block, cause: Cause) -> None:
        if block is not self._evicted_by_index:
            self._put(block.tenant, [pb.Change(drop=block.hash)])

    def _put(
        self, tenant: str, items: Iterable[_Item], *, wake: bool = True, urgent: bool = False
    ) -> bool:
        if tenant == PUBLIC or not self.connected or tenant in self._failing:
            return False
        self._known.add(tenant)
        self._queues.setdefault(tenant, deque()).extend(items)
        if wake:
            self._signal(urgent=urgent)
        return True

    def _signal(self, *, urgent: bool) -> None:
        self.pending.set()
        if urgent:
            self.urgent.set()

    def _discard(self, tenant: str) -> None:
        self._wake([i for i in self._queues.pop(tenant, ()) if isinstance(i, asyncio.Event)])

    @staticmethod
    def _wake(waiters: list[asyncio.Event]) -> None:
        for waiter in waiters:
            waiter.set()
        waiters.clear()


def _listing(block: Block) -> _Listing:
    return _Listing(block.hash, block.parent.hash if block.parent else b"", block.id, block.used)


def _hold(lease_id: bytes, block_hash: bytes) -> pb.Change:
    return pb.Change(hold=pb.Lease(lease_id=lease_id, hash=block_hash))
