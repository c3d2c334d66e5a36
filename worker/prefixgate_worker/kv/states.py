"""The KV manager for a model that keeps a state: recurrent layers, or sliding windows.

Beside its block table, each request has a `PageTable`. A step goes through `plan_chunk`,
`allocate_pages`, `state_table` and `cache_full_blocks`, which takes the snapshots.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate.internal.cache.snapshots import INTERVAL_TOKENS, Hints, Plan, Role, plan_for
from prefixgate_worker.kv.manager import KVManager
from prefixgate_worker.kv.snapshot_pool import SnapshotPool
from prefixgate_worker.kv.snapshots import Snapshots
from prefixgate_worker.page_table import PageTable
from prefixgate_worker.policy.blocks import Block
from prefixgate_worker.policy.pins import Attachment
from prefixgate_worker.request import Request
from prefixgate_worker.runner import StateShape, StateTable, Stop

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
        self.interval = max(1, INTERVAL_TOKENS // block_size)  # in blocks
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
        in_window = (shape.window_blocks + self._max_new_blocks) * shape.window_pages
        return max(0, left // (1 + shape.window_pages), left - in_window)

    def prepare(self, request: Request) -> None:
        """Plans the request's snapshots. Its match counts as used, as a lease would make it."""
        spec, size, plan = request.spec, self.block_size, Plan()
        if request.caches:
            hints = Hints(spec.instruction_tokens, spec.history_tokens, spec.is_question)
            plan = plan_for(request.num_prompt, size, hints, self.interval, not spec.max_tokens)
            plan.add(spec.kept_instructions.num_blocks, Role.LASTING)
        request.pages = PageTable(self.shape, plan, self._max_new_blocks, request.tenant == PUBLIC)
        pages = self.pages_of(request, self.match(request))
        self.pool.touch(pages)
        self._free_pages(request, [page.id for page in pages], is_held=False)

    def match(self, request: Request) -> list[Block]:
        chain = super().match(request)
        return chain[: self._snapshots.resumable_depth(request.page_table, chain)]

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
        table, num_matched = request.page_table, len(super().match(request))
        super().reuse(request, prefix)
        self.pool.touch(self.pages_of(request, prefix))
        table.depth = len(prefix)
        table.checkpoint, table.window = self._ids_at(table, prefix)
        self.block_map.hold_pages(table.ids())
        if table.resumed is None:
            table.resumed, table.num_matched = len(prefix), max(table.num_matched, num_matched)
            self._snapshots.plan_branch(table, prefix, num_matched)
            self._snapshots.use(request, prefix)
        self._take_planned(request, table.depth)

    def plan_for_followers(self, request: Request, waiting: Iterable[Request]) -> None:
        """Plans a snapshot wherever a waiting request's prompt leaves this one, further on.

        In a burst with one new prefix, the first request then computes the prefix for all.
        """
        table, hashes = request.page_table, request.hashes
        for other in waiting:
            end, theirs = min(len(hashes), other.num_reusable), other.hashes
            if table.depth < end and theirs[table.depth] == hashes[table.depth]:
                common = bisect_left(range(end), True, key=lambda i: theirs[i] != hashes[i])
                table.plan.add(common, Role.LASTING)

    # A step

    def plan_chunk(self, request: Request, num_tokens: int) -> int:
        """Sets where the next step writes the request's state. Returns how many tokens it computes.

        A chunk that leaves a part of the prompt for later ends with a block, and so needs no stop
        for its checkpoint.
        """
        table, size = request.page_table, self.block_size
        start, end = request.num_computed, request.num_computed + num_tokens
        if not self.shape.state_pages:
            return num_tokens
        last_full = end // size * size
        if start < last_full and end < len(request.tokens):
            end = last_full
        inner = (
            each for each in {last_full, *(d * size for d in table.plan)} if start < each < end
        )
        table.stops = [*sorted(inner), end]
        return end - start

    def num_pages_missing(self, request: Request, num_tokens: int) -> int:
        """Counts the pages without which the request cannot compute `num_tokens`."""
        table, shape = request.page_table, self.shape
        in_window = len(self._new_window(request, num_tokens)) * shape.window_pages
        return in_window + (shape.state_pages if not table.slots else 0)

    def allocate_pages(self, request: Request, num_tokens: int) -> None:
        """Allocates what `num_pages_missing` has counted. That many blocks must be free."""
        self._extend_window(request, self._new_window(request, num_tokens))
        if self.shape.state_pages and not request.page_table.slots:
            self.allocate_slot(request)

    def allocate_slot(self, request: Request) -> None:
        request.page_table.slots.append(self._allocate(request, self.shape.state_pages))

    def state_table(self, request: Request, num_tokens: int) -> StateTable:
        table, size, on_device = request.page_table, self.block_size, self.block_map.device_ids
        start, end = request.num_computed, request.num_computed + num_tokens
        first = max(0, table.depth - self.shape.window_blocks)
        seen = range(first, -(-end // size)) if self.shape.window_pages else ()
        stops = [Stop(position, on_device(slot)) for position, slot in self._stops(table)]
        checkpoint = on_device(table.checkpoint)
        return StateTable(
            source=stops[-1].pages if stops and start % size else checkpoint,
            stops=stops,
            checkpoint=checkpoint,
            since_checkpoint=request.tokens[table.depth * size : start] if stops else (),
            window=[on_device(table.window[i]) for i in seen],
            window_start=first,
        )

    def num_to_keep(self, request: Request, num_tokens: int) -> int:
        table, end = request.page_table, request.num_computed + num_tokens
        if not self.shape.state_pages:
            return num_tokens
        saved = [table.depth * self.block_size, *(each for each in table.stops[:-1] if each <= end)]
        return max(saved) - request.num_computed

    def cache_full_blocks(self, request: Request) -> None:
        """Also takes the planned snapshots, and gives up the pages that are no longer needed."""
        super().cache_full_blocks(request)
        table, size = request.page_table, self.block_size
        before, table.depth = table.depth, request.num_computed // size
        if table.depth > before and request.caches:
            self._drop_duplicates(request, range(max(before, request.num_public), table.depth))
        stops, table.stops = self._stops(table), []
        for position, slot in stops:
            if position <= request.num_computed and not position % size:
                self._set_checkpoint(request, slot)
                self._take_planned(request, position // size)
        if table.depth > before and not self.shape.state_pages:
            for depth in sorted(each for each in table.plan if before < each <= table.depth):
                self._take_planned(request, depth)
        if table.depth > before or len(table.slots) > 1:
            self._release_unused(request, keeps=lambda i: i >= table.window_at(table.depth).start)

    # The store

    def allocate_for_load(self, request: Request) -> None:
        """Allocates pages for the stored snapshot. `num_pages_needed` has left room for them."""
        table = request.page_table
        self._extend_window(request, self._loaded_window(table))
        if self.shape.state_pages:
            self.allocate_slot(request)

    def pages_to_load(self, request: Request) -> list[int]:
        """Returns the pages that `allocate_for_load` has added, in the snapshot's order."""
        table = request.page_table
        parts = [*(table.window[i] for i in self._loaded_window(table)), *table.slots]
        return [page for part in parts for page in part]

    def finish_load(self, request: Request, depth: int) -> None:
        """Moves the request to the loaded snapshot's `depth`. With 0, the load has failed."""
        table = request.page_table
        if depth:
            request.num_computed = depth * self.block_size
            table.stops = [request.num_computed] if table.slots else []
            self.cache_full_blocks(request)
        else:
            self._release_unused(request, keeps=lambda i: i < table.depth, num_slots=0)

    # The end

    def free(self, request: Request) -> None:
        """Also leaves a snapshot, for the chat's next turn or for a preempted request's return."""
        self._leave_snapshot(request)
        self._free_table(request)
        super().free(request)

    def pin(self, request: Request) -> None:
        table, depth = request.page_table, request.num_cached_blocks
        self._leave_snapshot(request)
        chain = self.cache.match(request, depth)
        is_resumable = self._snapshots.resumable_depth(table, chain) == depth
        pages = self.pages_of(request, chain) if is_resumable else []
        state, window = self._ids_at(table, chain) if pages else ([], {})
        self.pool.touch(pages)
        self._free_table(request)
        blocks = self._take_blocks(request)
        self.pool.free_blocks(map(self.pool.block, blocks[depth:]))
        block_ids = [*blocks[:depth], *(page.id for page in pages)]
        restore = partial(self._snapshots.take, request, depth, Role.LASTING, state, window)
        attachment = Attachment(self.pinned_pages(request), restore)
        self.pins.add(request, block_ids, depth, request.spec.pin_seconds, attachment)
        self.quotas.recount(request.tenant)

    def keep(self, request: Request) -> None:
        """Also retires the snapshots that the request's conversation has left behind."""
        super().keep(request)
        self._snapshots.retire(request)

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
        if request.blocks and request.caches:
            table = request.page_table
            self._snapshots.take(request, table.depth, Role.TURN, table.checkpoint, table.window)

    def _take_planned(self, request: Request, depth: int) -> None:
        table = request.page_table
        if (role := table.plan.get(depth)) and self._snapshots.take(
            request, depth, role, table.checkpoint, table.window
        ):
            table.unstored.append(depth)

    # Pages

    def _stops(self, table: PageTable) -> list[tuple[int, list[int]]]:
        """Pairs each of the step's stops with its slot. The last has the working slot."""
        slots = [*table.slots[1 : len(table.stops)], *table.slots[:1]] if table.stops else []
        return [*zip(table.stops, slots, strict=True)]

    def _set_checkpoint(self, request: Request, slot: list[int]) -> None:
        """Makes a slot the checkpoint. The old checkpoint becomes a slot, unless it is shared."""
        table = request.page_table
        table.slots.remove(slot)
        old, table.checkpoint = table.checkpoint, slot
        first = self.pool.block(old[0]) if old else None
        if first and not first.hash and first.ref_count == 1 and first.tenant == request.tenant:
            table.slots.append(old)
        else:
            self._free_pages(request, old)

    def _ids_at(
        self, table: PageTable, prefix: list[Block]
    ) -> tuple[list[int], dict[int, list[int]]]:
        """Returns the ids of the cached state after `prefix`, and those of its window."""
        parts = [
            [page.id for page in part.pages] for part in self._snapshots.parts_at(table, prefix)
        ]
        state = parts.pop() if prefix and self.shape.state_pages else []
        return state, dict(zip(table.window_at(len(prefix)), parts, strict=True))

    def _new_window(self, request: Request, num_tokens: int) -> list[int]:
        table, end = request.page_table, request.num_computed + num_tokens
        filled = range(table.depth, -(-end // self.block_size))
        return [i for i in filled if i not in table.window] if self.shape.window_pages else []

    def _loaded_window(self, table: PageTable) -> list[int]:
        return [i for i in table.window_at(table.stored_depth) if i >= table.depth]

    def _extend_window(self, request: Request, indices: Iterable[int]) -> None:
        for index in indices:
            request.page_table.window[index] = self._allocate(request, self.shape.window_pages)

    def _allocate(self, request: Request, count: int) -> list[int]:
        page_ids = self.cache.allocate(request, count, max(0, request.num_blocks_lacking - count))
        self.block_map.hold_pages(page_ids)
        return page_ids

    def _release_unused(
        self, request: Request, keeps: Callable[[int], bool], num_slots: int = 1
    ) -> None:
        """Frees all but `num_slots`, and the window's pages for each block that `keeps` rejects."""
        table = request.page_table
        unused = [table.window.pop(i) for i in [*table.window] if not keeps(i)]
        unused, table.slots = [*unused, *table.slots[num_slots:]], table.slots[:num_slots]
        self._free_pages(request, [page for part in unused for page in part])

    def _free_table(self, request: Request) -> None:
        if table := request.pages:
            self._free_pages(request, table.ids())
            table.depth, table.checkpoint, table.slots, table.window = 0, [], [], {}
            table.stops = []

    def _free_pages(self, request: Request, page_ids: list[int], *, is_held: bool = True) -> None:
        if page_ids:
            if is_held:
                self.block_map.release_pages(page_ids)
            self.pool.free_blocks(map(self.pool.block, page_ids))
            self.quotas.recount(request.tenant)
