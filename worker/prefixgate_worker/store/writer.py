"""Writes runs behind the model. A run is queued by name, copied between steps, and then sent.

The queue holds no blocks, so it keeps nothing from being evicted. A run whose blocks have gone
before there is a buffer for them is dropped, and so are the runs after it.
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from prefixgate.internal.store.paths import SecretPath
from prefixgate_worker.policy.protocols import Transfer
from prefixgate_worker.store.buffers import Buffers
from prefixgate_worker.store.chain import Chain
from prefixgate_worker.store.fair_queue import FairQueue
from prefixgate_worker.store.sender import OUTCOMES, Sender, Write
from prefixgate_worker.store.tasks import ScopedTasks, covers

MAX_QUEUED_RUNS = 4096
_MAX_REMEMBERED_RUNS = 4096


# Returns where a tenant's blocks with these hashes are, or None unless all of them are cached.
Locate = Callable[[str, list[bytes]], Sequence[int] | None]


class Copy(NamedTuple):
    write: Write
    transfer: Transfer  # into the start of `buffer`
    buffer: memoryview


class _Ending(NamedTuple):
    scope: SecretPath
    is_written: bool
    at: float


class Writer:
    def __init__(
        self,
        sender: Sender,
        buffers: Buffers,
        scratches: list[memoryview],
        block_bytes: int,
        tasks: ScopedTasks,
        wake: Callable[[], None],
    ) -> None:
        """Sends a run at a time in each of `scratches`. Calls `wake` when it has more to copy."""
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self._sender = sender
        self._buffers = buffers
        self._scratches = scratches
        self._block_bytes = block_bytes
        self._tasks = tasks
        self._wake = wake
        self._queued: FairQueue[Write] = FairQueue()
        self._copied: FairQueue[Copy] = FairQueue()
        self._sending: dict[bytes, Write] = {}  # by the run's name, like the next two
        self._pending: dict[bytes, Write] = {}  # in any of those stages
        self._endings: OrderedDict[bytes, _Ending] = OrderedDict()

    @property
    def num_pending(self) -> int:
        return len(self._pending)

    def offer(self, chain: Chain) -> None:
        """Queues the runs that the request has completed, unless another request has."""
        request = chain.request
        for run in chain.take_unstored():
            ending = self._ending(run.name, chain.known_at)
            if run.name in self._pending or (ending and ending.is_written):
                continue
            sealing_key, scope = chain.owner(run)
            write = Write(scope, sealing_key, run, chain.hashes_of(run), chain.known_at)
            self._pending[run.name] = write
            self._queued.put(request.tenant, write)
            if len(self._queued) > MAX_QUEUED_RUNS:
                self._end(self._queued.shed(), "dropped")
            self._wake()

    def take_copies(self, locate: Locate, num_blocks: int) -> list[Copy]:
        """Returns about `num_blocks` to copy before any block moves. Pass each to `copied`."""
        copies = []
        while self._queued and self._buffers.num_free and num_blocks > 0:
            write = self._queued.take()
            physical_ids = locate(write.scope.tenant, write.hashes)
            if self._is_futile(write) or physical_ids is None:
                self._end(write, "dropped")
                continue
            buffer = self._buffers.take_free()
            transfer = Transfer(physical_ids, buffer[: len(physical_ids) * self._block_bytes])
            copies.append(Copy(write, transfer, buffer))
            num_blocks -= len(physical_ids)
        if self._queued and self._buffers.num_free:
            self._wake()
        return copies

    def copied(self, copy: Copy, *, has_failed: bool = False) -> None:
        if has_failed or copy.write.is_purged:
            self._discard(copy)
        else:
            self._copied.put(copy.write.scope.tenant, copy)
            self._send_more()

    def purge(self, purged: SecretPath) -> None:
        """Drops the scope's writes. What is under way lasts as long as its task."""
        for write in [each for each in self._pending.values() if covers(purged, each.scope)]:
            write.is_purged = True
            del self._pending[write.run.name]
        for write in self._queued.remove(purged.tenant, lambda each: each.is_purged):
            self._end(write, "dropped")
        for copy in self._copied.remove(purged.tenant, lambda each: each.write.is_purged):
            self._discard(copy)
        for name in [name for name, each in self._endings.items() if covers(purged, each.scope)]:
            del self._endings[name]

    def _send_more(self) -> None:
        while self._copied and self._scratches:
            copy = self._copied.take()
            if self._is_futile(write := copy.write):
                self._discard(copy)
                continue
            self._sending[write.run.name] = write
            parent = self._sending.get(write.run.parent)
            self._tasks.start(write.scope, self._send(copy, self._scratches.pop(), parent))

    async def _send(self, copy: Copy, scratch: memoryview, parent: Write | None) -> None:
        write = copy.write
        self._end(write, await self._sender.send(write, copy.transfer.buffer, scratch, parent))
        if self._sending.get(write.run.name) is write:
            del self._sending[write.run.name]
        self._scratches.append(scratch)
        self._send_more()
        await self._give_back(copy.buffer)

    def _discard(self, copy: Copy) -> None:
        self._end(copy.write, "dropped")
        self._tasks.start(copy.write.scope, self._give_back(copy.buffer))

    async def _give_back(self, buffer: memoryview) -> None:
        await self._buffers.give_back(buffer)
        if self._queued:
            self._wake()

    def _is_futile(self, write: Write) -> bool:
        """Nothing would find it, as the run before it was not stored."""
        ending = self._ending(write.run.parent, write.known_at)
        return bool(ending and not ending.is_written and write.run.parent not in self._pending)

    def _ending(self, name: bytes, since: float) -> _Ending | None:
        ending = self._endings.get(name)
        return ending if ending and ending.at > since else None

    def _end(self, write: Write, outcome: str) -> None:
        self.outcomes[outcome] += 1
        write.ended.set()
        if write.is_purged:
            return
        del self._pending[name := write.run.name]
        self._endings.pop(name, None)
        self._endings[name] = _Ending(write.scope, outcome == "written", time.monotonic())
        if len(self._endings) > _MAX_REMEMBERED_RUNS:
            self._endings.popitem(last=False)
