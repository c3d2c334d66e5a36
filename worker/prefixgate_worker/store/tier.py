"""All that the engine asks of the store goes through this module."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from prefixgate.internal.cache.runs import Run, run_blocks
from prefixgate.internal.rpc import refusals
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.settings.store import WorkerStoreOptions
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.internal.store.errors import StoreUnavailable
from prefixgate.internal.store.guarded import GuardedStore
from prefixgate.internal.store.paths import SecretPath
from prefixgate.internal.store.store import Store
from prefixgate_worker.policy.protocols import BlockFormat
from prefixgate_worker.policy.sealing import OVERHEAD_BYTES, store_fingerprint
from prefixgate_worker.request import Request
from prefixgate_worker.store.buffers import Budget, Buffers, new_buffer
from prefixgate_worker.store.chain import Chain
from prefixgate_worker.store.reader import Load, Reader
from prefixgate_worker.store.sender import Record, Sender
from prefixgate_worker.store.speeds import Speeds
from prefixgate_worker.store.tasks import ScopedTasks, covers
from prefixgate_worker.store.writer import Writer

ERASE_SECONDS = 10.0


class Storage(NamedTuple):
    """A store, the call that records its objects in the index, and how to use it."""

    store: Store
    record: Record
    options: WorkerStoreOptions


async def open_storage(options: WorkerSettings, record: Record) -> Storage | None:
    """Returns the store that the options name, if any. Raises ConfigError if it is unusable."""
    if not options.kv_store:
        return None
    await (store := GuardedStore(options)).check_at_start()
    return Storage(store, record, options)


class StoreTier:
    def __init__(
        self,
        storage: Storage,
        memory: BlockFormat,
        block_size: int,
        wake: Callable[[], None],
    ) -> None:
        """Calls `wake` when there is something for a step to copy."""
        self.fingerprint = store_fingerprint(memory, block_size)
        self._store, options = storage.store, storage.options
        self._threads = ThreadPoolExecutor(1, "sealing")  # It seals several gigabytes a second.
        self.tasks = tasks = ScopedTasks()
        self._chains: dict[Request, Chain] = {}
        self._purging: Counter[SecretPath] = Counter()

        size = run_blocks(block_size) * memory.block_bytes
        budget = Budget.of(options.kv_store_buffer_bytes, size)
        reads, copies = (Buffers(n, size, self._threads) for n in (budget.reads, budget.copies))
        self.block_buffers = [*reads.all, *copies.all]  # those that steps copy to and from
        scratches = [new_buffer(size + OVERHEAD_BYTES) for _ in range(budget.sends)]
        sender = Sender(self._store, storage.record, copies)
        self.speeds = Speeds(budget.reads, options.kv_store_wait_seconds)
        self.reader = Reader(self._store, reads, self.speeds, memory.block_bytes, tasks, wake)
        self.writer = Writer(sender, copies, scratches, memory.block_bytes, tasks, wake)

    async def run(self) -> None:
        try:
            async with background(self.reader.trials.run()):
                await self.tasks.supervise()
        finally:
            self._threads.shutdown(wait=False)

    def plan_snapshots(self, request: Request) -> None:
        """Has a request take snapshots for the store. Call it once, if the model keeps a state."""
        if chain := self._chain(request):
            chain.plan_snapshots()

    def will_load(self, request: Request, depth: int) -> bool:
        """Whether a request that has `depth` blocks should wait for more from the store."""
        runs = self._loadable(request, depth)
        return bool(runs) and self.reader.is_worthwhile(self._chains[request], runs)

    def load(self, request: Request, depth: int) -> Load | None:
        if self.will_load(request, depth):
            return self.reader.start(self._chains[request], self._loadable(request, depth))
        if self._loadable(request, depth):
            self.reader.skip()
        return None

    def num_planned(self, request: Request) -> int:
        """How many of its leading blocks the index believed that the store could deliver."""
        chain = self._chains.get(request)
        return chain.num_planned if chain else 0

    def save(self, request: Request) -> None:
        """Queues the request's completed runs for writing. Call this after `cache_full_blocks`."""
        if not request.spec.in_memory and (chain := self._chain(request)):
            self.writer.offer(chain)

    def save_answer(self, request: Request) -> None:
        """Queues the last snapshot in an ended request's answer that lies at the end of a run."""
        if request.page_table.answer_depth and (chain := self._chain(request)):
            chain.add_answers_snapshot()
            self.save(request)

    def forget(self, request: Request) -> None:
        self._chains.pop(request, None)

    @contextlib.contextmanager
    def purging(self, tenant: str, scope_id: bytes) -> Iterator[None]:
        """Drops the scope's writes, and starts none of its loads or writes during the block."""
        purged = SecretPath(tenant, scope_id)
        self._purging[purged] += 1
        self.writer.purge(purged)
        try:
            yield
        finally:
            self._purging -= Counter([purged])

    async def erase(self, tenant: str, scope_id: bytes, from_pool: Awaitable[int]) -> int:
        """Awaits a scope's erasure from the pool, deletes its secrets, and returns the result.

        `from_pool` must end the scope's requests. If the store is unavailable, the call raises
        Refusal after that.
        """
        with self.purging(tenant, scope_id):
            num_blocks = await from_pool
            try:
                async with asyncio.timeout(ERASE_SECONDS):
                    # A write that is under way may make a secret, and a load may hold one.
                    await self.tasks.outlast(SecretPath(tenant, scope_id))
                    await self._store.erase_secrets(tenant, scope_id)
            except TimeoutError:
                raise refusals.store_unavailable(f"no answer in {ERASE_SECONDS:g} s") from None
            except StoreUnavailable as error:
                raise refusals.store_unavailable(error) from None
        return num_blocks

    def _loadable(self, request: Request, depth: int) -> list[Run]:
        chain = self._chain(request)
        return chain.loadable(depth) if chain else []

    def _chain(self, request: Request) -> Chain | None:
        """None for a request that must leave the store alone, at least for now."""
        if not (request.sealing_key and request.spec.HasField("stored_runs")):
            return None
        if request not in self._chains:
            self._chains[request] = Chain(request, self.fingerprint)
        chain = self._chains[request]
        return None if any(covers(each, chain.scope) for each in self._purging) else chain
