"""Plans the KV that each step copies: out to the store, and in from host memory and the store.

A request that waits for its prefix stays among the running requests, but computes nothing. Each
step copies a bounded number of blocks, so the other requests keep getting tokens.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefixgate_worker.kv.manager import KVManager
from prefixgate_worker.kv.states import StatefulKVManager
from prefixgate_worker.policy.protocols import Transfer
from prefixgate_worker.request import Request
from prefixgate_worker.runner import MAX_COPIED_BYTES
from prefixgate_worker.store.reader import Load, Piece
from prefixgate_worker.store.tier import StoreTier
from prefixgate_worker.store.writer import Copy

# Copying a token's KV is much quicker than computing it. So a step may copy 2 tokens for each token
# that a full step computes, and 8 more for each token that this step computes.
_PER_STEP_TOKEN = 2
_PER_COMPUTED_TOKEN = 8


@dataclass(eq=False)
class PrefixHit:
    """The prefix that an admitted request reuses, and the tiers that it comes from."""

    request: Request
    reused: list[int]  # the blocks found in the pool
    num_from_host: int  # how many of `reused` were swapped out
    load: Load | None  # reads the blocks after `reused` from the store
    num_loaded: int = 0  # how many blocks `load` has delivered
    # If the model keeps a state, the pages of the snapshot that the request resumes from:
    cached_pages: Sequence[int] = ()  # those in the pool, until they are on the device
    awaited_pages: Sequence[int] = ()  # those that `load` has yet to deliver


class _LoadedPiece(NamedTuple):
    hit: PrefixHit
    piece: Piece
    transfer: Transfer


class StepTransfers(NamedTuple):
    """What one step copies to and from the store's buffers."""

    to_store: list[Copy]
    from_store: list[_LoadedPiece]

    @property
    def saves(self) -> list[Transfer]:
        return [copy.transfer for copy in self.to_store]

    @property
    def loads(self) -> list[Transfer]:
        return [loaded.transfer for loaded in self.from_store]


class Transfers:
    """Each step calls `plan_saves`, `plan_loads` and `finish`, in that order."""

    def __init__(
        self, kv: KVManager, store: StoreTier | None, step_tokens: int, block_bytes: int
    ) -> None:
        self._kv = kv
        self._states = kv if isinstance(kv, StatefulKVManager) else None
        self._store = store
        self._step_tokens = step_tokens
        self._block_bytes = block_bytes
        self._pending: dict[Request, PrefixHit] = {}  # the least recently served first

    def admit(self, request: Request, reused: list[int]) -> PrefixHit | None:
        """Returns an admitted request's hit if its whole prefix is on the device.

        Otherwise the call starts to fetch the prefix, and `finish` returns the hit in a later step.
        """
        load = self._store.load(request, len(reused)) if self._store else None
        hit = PrefixHit(request, reused, self._kv.block_map.num_on_host(reused), load)
        if not request.awaits_kv:
            return hit
        if self._states:
            hit.awaited_pages = self._states.pages.to_load(request) if load else []
            hit.cached_pages = [*set(request.page_table.ids()).difference(hit.awaited_pages)]
        if not (request.loading_at or request.prefill_at):
            request.loading_at = time.monotonic()
        self._pending[request] = hit
        return None

    def cancel(self, request: Request) -> None:
        """Stops fetching the request's prefix, if that is in progress."""
        if (hit := self._pending.pop(request, None)) and hit.load:
            hit.load.stop()

    def plan_saves(self) -> StepTransfers:
        """Chooses the blocks to copy for the store. Call this before the scheduler evicts them."""
        if not self._store:
            return StepTransfers([], [])
        return StepTransfers(self._store.writer.take_copies(self._kv.locate, self._budget(0)), [])

    def plan_loads(self, step: StepTransfers, num_computed: int) -> None:
        """Chooses the blocks to swap in and to load, in a step that computes `num_computed` tokens.

        The loads are added to `step`. The block map keeps the swaps.
        """
        budget = self._budget(num_computed)
        for request, hit in list(self._pending.items()):
            if budget <= 0:
                return
            budget = self._plan_pieces(step, hit, self._plan_swaps(hit, budget))
            self._pending[request] = self._pending.pop(request)

    def finish(self, step: StepTransfers) -> list[PrefixHit]:
        """Records that the step's copies are done, and returns the hits that are now complete."""
        if self._store:
            for copy in step.to_store:
                self._store.writer.copied(copy)
        for hit, piece, transfer in step.from_store:
            piece.spent.set()
            if not hit.request.done:
                self._record_loaded(hit, piece, len(transfer.physical_ids))
        complete = [hit for hit in self._pending.values() if self._is_complete(hit)]
        for hit in complete:
            del self._pending[hit.request]
            hit.request.awaits_kv = False
            if self._states and hit.load:
                self._finish_snapshot(self._states, hit)
        return complete

    def _plan_swaps(self, hit: PrefixHit, budget: int) -> int:
        """Swaps in up to `budget` of the hit's blocks from the host. Returns the budget left."""
        block_map, request, reused = self._kv.block_map, hit.request, hit.reused
        while budget > 0 and (start := block_map.num_mapped(request)) < len(reused):
            end = min(start + budget, len(reused))
            budget -= block_map.num_on_host(reused[start:end])
            block_map.device_table(request, end)
        while budget > 0 and hit.cached_pages:
            pages, hit.cached_pages = hit.cached_pages[:budget], hit.cached_pages[budget:]
            budget -= block_map.num_on_host(pages)
            block_map.device_ids(pages)
        return budget

    def _plan_pieces(self, step: StepTransfers, hit: PrefixHit, budget: int) -> int:
        """Adds to `step` the hit's runs that the store has sent. Returns the budget left."""
        request, load, block_map = hit.request, hit.load, self._kv.block_map
        start, pages = len(hit.reused) + hit.num_loaded, hit.awaited_pages
        while budget > 0 and load and load.has_piece:
            piece = load.take()
            assert piece.blocks
            run = piece.run
            if run.snapshot:  # The request may have the first pages of its window already.
                first = request.page_table.num_pages_at(run.snapshot) - len(pages)
                physical_ids = block_map.device_ids(pages[: run.end - first])
                pages = pages[len(physical_ids) :]
            else:
                first, start = start, min(run.end, request.num_reusable)
                physical_ids = block_map.device_table(request, start)[first:start]
            buffer = piece.blocks[(first - run.start) * self._block_bytes :]
            transfer = Transfer(physical_ids, buffer[: len(physical_ids) * self._block_bytes])
            step.from_store.append(_LoadedPiece(hit, piece, transfer))
            budget -= len(physical_ids)
        return budget

    def _record_loaded(self, hit: PrefixHit, piece: Piece, num_blocks: int) -> None:
        if piece.run.snapshot:
            hit.awaited_pages = hit.awaited_pages[num_blocks:]
            return
        hit.num_loaded += num_blocks
        if not self._states:
            hit.request.num_computed += num_blocks * self._kv.block_size
            self._count_loaded(hit.request, num_blocks)
            self._kv.cache_full_blocks(hit.request)

    def _finish_snapshot(self, kv: StatefulKVManager, hit: PrefixHit) -> None:
        """Ends the load of a model that keeps a state. It counts only with the whole snapshot."""
        if hit.awaited_pages:
            hit.reused, hit.num_loaded = hit.reused[: hit.request.page_table.depth], 0
        self._count_loaded(hit.request, hit.num_loaded)
        kv.finish_load(hit.request, hit.num_loaded and len(hit.reused) + hit.num_loaded)

    def _count_loaded(self, request: Request, num_blocks: int) -> None:
        """The tokens count now. After a preemption, the request would find them in the pool."""
        if request.cached_tokens is None:
            request.loaded_tokens += num_blocks * request.block_size

    def _is_complete(self, hit: PrefixHit) -> bool:
        is_swapped_in = self._kv.block_map.num_mapped(hit.request) >= len(hit.reused)
        return is_swapped_in and not (hit.cached_pages or (hit.load and hit.load.pieces))

    def _budget(self, num_computed: int) -> int:
        """Returns how many blocks a step may copy if it computes `num_computed` tokens."""
        num_tokens = _PER_STEP_TOKEN * self._step_tokens + _PER_COMPUTED_TOKEN * num_computed
        return max(1, min(num_tokens // self._kv.block_size, MAX_COPIED_BYTES // self._block_bytes))
