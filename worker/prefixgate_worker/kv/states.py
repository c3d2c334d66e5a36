"""The KV manager for a model that keeps a state: recurrent layers, or sliding windows.

Beside its block table, each request has a `PageTable`. `Pages` keeps that table while the request
runs, and `Snapshots` caches its pages for later requests.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.cache.snapshots import Hints, Plan, Role, interval_blocks, plan_for
from prefixgate_worker.kv.manager import KVManager
from prefixgate_worker.kv.pages import Pages
from prefixgate_worker.kv.snapshot_pool import SnapshotPool
from prefixgate_worker.kv.snapshots import Snapshots
from prefixgate_worker.page_table import PageTable
from prefixgate_worker.policy.blocks import Block
from prefixgate_worker.policy.pins import Attachment
from prefixgate_worker.request import Request
from prefixgate_worker.runner import StateShape, StateTable

_FREE_SLOTS = 3


class StatefulKVManager(KVManager):
    new_pool = SnapshotPool

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        protection_seconds: float,
        clock: Callable[[], float],
        num_host_blocks: int,
        shape: StateShape,
        step_tokens: int,
        has_store: bool,
    ) -> None:
        width = 1 + shape.window_pages
        super().__init__(num_blocks, block_size, protection_seconds, clock, num_host_blocks, width)
        self.shape = shape
        self.interval = interval_blocks(block_size)
        self.pages = Pages(self.cache, self.block_map, shape)
        self._snapshots = Snapshots(self.cache)
        # A request's first step takes several slots, before the index could evict for them.
        ahead = min(_FREE_SLOTS * shape.state_pages, self.pool.num_blocks // 10)
        self.quotas.watermark = max(self.quotas.watermark, ahead)
        # A step's tokens may start inside a block. A load brings a whole window.
        step_blocks = -(-step_tokens // block_size) + 1
        self._max_new_blocks = max(step_blocks, shape.window_blocks if has_store else 0)

    # Admission

    def max_request_blocks(self, num_blocks: int) -> int:
        left, shape = num_blocks - 2 * self.shape.state_pages, self.shape
        in_window = (1 + shape.window_blocks + self._max_new_blocks) * shape.window_pages
        return max(0, left // (1 + shape.window_pages), left - in_window)

    def prepare(self, request: Request) -> None:
        """Plans the request's snapshots. Its match counts as used, as a lease would make it."""
        spec, size, plan = request.spec, self.block_size, Plan()
        if request.caches:
            hints = Hints(spec.instruction_tokens, spec.history_tokens, spec.is_question)
            plan = plan_for(request.num_prompt, size, hints, self.interval, not spec.max_tokens)
            plan.add(spec.kept_instructions.num_blocks, Role.LASTING)
        request.pages = PageTable(self.shape, plan, self._max_new_blocks, request.tenant == PUBLIC)
        self._snapshots.refresh(request, self.match(request)[-1:])

    def match(self, request: Request) -> list[Block]:
        """Backs off to a snapshot. The request's page table gets the lengths before and after."""
        table, chain = request.page_table, super().match(request)
        table.num_cached = len(chain)
        table.num_resumable = self._snapshots.resumable_depth(table, chain)
        return chain[: table.num_resumable]

    def pages_of(self, request: Request, prefix: list[Block]) -> list[Block]:
        parts = self._snapshots.parts_at(request.page_table, prefix)
        return [page for part in parts for page in part.pages]

    def pinned_pages(self, request: Request) -> Sequence[bytes]:
        depth = len(request.hashes)
        if depth <= request.num_public:
            return ()
        table = request.page_table
        num_public = table.num_common_pages(request.num_public, depth)
        return table.snapshot_hashes(request.hashes, depth)[num_public:]

    def reuse(self, request: Request, prefix: list[Block]) -> None:
        table = request.page_table
        super().reuse(request, prefix)
        table.depth = len(prefix)
        table.checkpoint, table.window = self._ids_at(table, prefix)
        self.pool.touch(map(self.pool.block, page_ids := table.ids()))
        self.block_map.hold_pages(page_ids)
        if table.resumed is None:
            self._snapshots.start(request, prefix)
        self._take_planned(request, table.depth)

    def plan_for_followers(self, request: Request, waiting: Iterable[Request]) -> None:
        """Plans a snapshot wherever a waiting request's prompt leaves this one, further on.

        In a burst with one new prefix, the first request then computes the prefix for all.
        """
        table, hashes = request.page_table, request.hashes
        depth, ahead = table.depth, hashes[table.depth : table.depth + 1]
        for other in [each for each in waiting if each.hashes[depth : depth + 1] == ahead]:
            end, theirs = min(len(hashes), other.num_reusable), other.hashes
            if depth < end:
                common = bisect_left(range(end), True, key=lambda i: theirs[i] != hashes[i])
                is_repeat = common == other.num_reusable  # as each of `n` answers is
                table.plan.add(common, Role.TURN if is_repeat else Role.LASTING)

    # A step

    def state_table(self, request: Request, num_tokens: int) -> StateTable:
        return self.pages.state_table(request, num_tokens)

    def num_to_keep(self, request: Request, num_tokens: int) -> int:
        return self.pages.num_to_keep(request, num_tokens)

    def cache_full_blocks(self, request: Request) -> None:
        """Also takes the snapshots that are due, and gives up pages that are no longer needed."""
        first = max(request.num_cached_blocks, request.num_public)
        super().cache_full_blocks(request)
        if first < request.num_cached_blocks:
            self._drop_duplicates(request, range(first, request.num_cached_blocks))
        for depth in self.pages.commit(request):
            self._take_planned(request, depth)
            self._take_in_answer(request, depth)

    def finish_load(self, request: Request, depth: int) -> None:
        """Moves the request to the loaded snapshot's `depth`. With 0, the load has failed."""
        table = request.page_table
        if depth:
            request.num_computed = depth * self.block_size
            table.stops = [request.num_computed] if table.slots else []
            self.cache_full_blocks(request)
            return
        self.pages.cancel_load(request)
        if table.depth < request.num_public:  # It must not compute into a public prefix's blocks.
            self.block_map.release(request)
            self.pool.free_blocks(map(self.pool.block, request.blocks[table.depth :]))
            request.blocks = request.blocks[: table.depth]
            self.block_map.hold(request)
            self.quotas.recount(request.tenant)

    # The end

    def free(self, request: Request) -> None:
        """Also leaves a snapshot, for the chat's next turn or for a preempted request's return."""
        self._leave_snapshot(request)
        self.pages.free(request)
        super().free(request)

    def pin(self, request: Request) -> None:
        table, depth = request.page_table, request.num_cached_blocks
        self._leave_snapshot(request)
        chain = self.cache.match(request, depth)
        is_resumable = self._snapshots.resumable_depth(table, chain) == depth
        pages = self.pages_of(request, chain) if is_resumable else []
        state, window = self._ids_at(table, chain) if pages else ([], {})
        self.pool.touch(pages)
        self.pages.free(request)
        self.cache.allocate(request, 0)  # It will need no more.
        blocks = self._take_blocks(request)
        self.pool.free_blocks(map(self.pool.block, blocks[depth:]))
        block_ids = [*blocks[:depth], *(page.id for page in pages)]
        restore = partial(self._snapshots.take, request, depth, Role.LASTING, state, window)
        attachment = Attachment(self.pinned_pages(request), restore)
        self.pins.add(request, block_ids, depth, request.spec.pin_seconds, attachment)
        self.quotas.recount(request.tenant)

    def keep(self, request: Request) -> None:
        """Also retires the snapshots that the request's conversation has left behind."""
        self._snapshots.retire(request)
        super().keep(request)

    def _ends_to_keep(self, request: Request, prefix: list[Block]) -> list[Block]:
        """A next turn resumes after the history or the answer, so each of those is kept."""
        history = (request.spec.history_tokens or request.num_prompt - 1) // self.block_size
        ends = prefix[max(0, min(history, len(prefix)) - 1) :]
        pages = self._snapshots.last_pages(request.tenant, ends)
        return [*super()._ends_to_keep(request, prefix), *pages]

    def _drop_duplicates(self, request: Request, depths: range) -> None:
        """Swaps blocks that the request has computed again for the cached ones.

        A request that resumes at a snapshot computes the cached blocks after it, for their state.
        """
        cached = self.pool.cached(request.tenant)
        for depth in depths:
            if (block := cached[request.hashes[depth]]).id != (own := request.blocks[depth]):
                self.pool.touch([block])
                self.block_map.replace(request, depth, block.id)
                self.pool.free_blocks([self.pool.block(own)])
        self.quotas.recount(request.tenant)

    def _leave_snapshot(self, request: Request) -> None:
        if not (request.blocks and request.caches):
            return
        table, take = request.page_table, self._snapshots.take
        if request.spec.may_end_early and request.logprobs:  # The gateway may have cut its end off.
            take(request, table.depth - 1, Role.TURN, table.previous, table.window)
        take(request, table.depth, Role.TURN, table.checkpoint, table.window)

    def _take_planned(self, request: Request, depth: int) -> None:
        table = request.page_table
        if (role := table.plan.get(depth)) and self._snapshots.take(
            request, depth, role, table.checkpoint, table.window
        ):
            table.unstored.append(depth)

    def _take_in_answer(self, request: Request, depth: int) -> None:
        """Keeps a snapshot at the last end of a run in the answer, for the store."""
        table, in_answer = request.page_table, (depth + 1) * self.block_size >= request.num_prompt
        if not (table.store_interval and in_answer) or depth % table.store_interval:
            return
        if self._snapshots.take(request, depth, Role.TURN, table.checkpoint, table.window):
            if table.answer_depth and table.answer_depth not in table.plan:
                self._snapshots.drop_unused(request, table.answer_depth)
            table.answer_depth = depth

    def _ids_at(
        self, table: PageTable, prefix: list[Block]
    ) -> tuple[list[int], dict[int, list[int]]]:
        """Returns the ids of the cached state after `prefix`, and those of its window."""
        parts = [
            [page.id for page in part.pages] for part in self._snapshots.parts_at(table, prefix)
        ]
        state = parts.pop() if prefix and self.shape.state_pages else []
        return state, dict(zip(table.window_at(len(prefix)), parts, strict=True))
