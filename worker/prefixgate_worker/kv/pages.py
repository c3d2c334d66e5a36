"""Keeps each running request's `PageTable` in step with the tokens that it computes or loads.

A step goes through `plan_chunk`, `allocate`, `state_table` and `commit`.
"""

from collections.abc import Callable, Iterable, Iterator

from prefixgate_worker.kv.block_map import BlockMap
from prefixgate_worker.page_table import PageTable
from prefixgate_worker.policy.prefix_cache import PrefixCache
from prefixgate_worker.request import Request
from prefixgate_worker.runner import StateShape, StateTable, Stop


class Pages:
    def __init__(self, cache: PrefixCache, block_map: BlockMap, shape: StateShape) -> None:
        self.shape = shape
        self._cache, self._pool, self._block_map = cache, cache.pool, block_map
        self._block_size = cache.block_size

    def plan_chunk(self, request: Request, num_tokens: int) -> int:
        """Sets where the next step writes the request's state. Returns how many tokens it computes.

        A chunk that leaves a part of the prompt for later ends with a block, and so needs no stop
        for its checkpoint.
        """
        table, size = request.page_table, self._block_size
        start, end = request.num_computed, request.num_computed + num_tokens
        if not self.shape.state_pages:
            return num_tokens
        last_full = end // size * size
        if start < last_full and end < len(request.tokens):
            end = last_full
        wanted = {last_full, *(depth * size for depth in table.plan)}
        table.stops = [*sorted(each for each in wanted if start < each < end), end]
        return end - start

    def num_missing(self, request: Request, num_tokens: int) -> int:
        """Counts the pages without which the request cannot compute `num_tokens`."""
        in_window = len(self._new_window(request, num_tokens)) * self.shape.window_pages
        return in_window + (0 if request.page_table.slots else self.shape.state_pages)

    def allocate(self, request: Request, num_tokens: int) -> None:
        """Allocates what `num_missing` has counted. That many blocks must be free."""
        self._extend(request, self._new_window(request, num_tokens))

    def allocate_slot(self, request: Request) -> None:
        request.page_table.slots.append(self._allocate(request, self.shape.state_pages))

    def state_table(self, request: Request, num_tokens: int) -> StateTable:
        table, size, on_device = request.page_table, self._block_size, self._block_map.device_ids
        start, end = request.num_computed, request.num_computed + num_tokens
        first = max(0, table.depth - self.shape.window_blocks)
        seen = range(first, -(-end // size)) if self.shape.window_pages else ()
        stops = [Stop(position, on_device(slot)) for position, slot in _pair_stops(table)]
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
        """Returns how far the request advances if it must stop within `num_tokens`."""
        table, end = request.page_table, request.num_computed + num_tokens
        if not self.shape.state_pages:
            return num_tokens
        inner = (each for each in table.stops[:-1] if each <= end)
        return max([table.depth * self._block_size, *inner]) - request.num_computed

    def commit(self, request: Request) -> Iterator[int]:
        """Moves the table up to the computed tokens, and frees what is no longer needed.

        On the way, it yields each depth at which the table has all of the state for a snapshot.
        """
        table, size = request.page_table, self._block_size
        before, table.depth = table.depth, request.num_computed // size
        stops, table.stops = _pair_stops(table), []
        for position, slot in stops:
            if position <= request.num_computed and not position % size:
                self._set_checkpoint(request, slot, is_next=table.depth == before + 1)
                yield position // size
        if not self.shape.state_pages:
            yield from range(before + 1, table.depth + 1)
        if table.depth > before or len(table.slots) > 1:
            first = table.window_at(table.depth - 1).start
            self._free_unused(request, keeps=lambda index: index >= first, num_slots=1)

    def allocate_for_load(self, request: Request) -> None:
        """Allocates pages for the stored snapshot. `num_pages_needed` has left room for them."""
        self._extend(request, _loaded_window(request.page_table))

    def to_load(self, request: Request) -> list[int]:
        """Returns the pages that `allocate_for_load` has added, in the snapshot's order."""
        table = request.page_table
        parts = [*(table.window[i] for i in _loaded_window(table)), *table.slots]
        return [page for part in parts for page in part]

    def cancel_load(self, request: Request) -> None:
        depth = request.page_table.depth
        self._free_unused(request, keeps=lambda index: index < depth, num_slots=0)

    def free_previous(self, request: Request) -> None:
        table = request.page_table
        self._free(request, table.previous)
        table.previous = []

    def free(self, request: Request) -> None:
        if table := request.pages:
            self._free(request, table.ids())
            table.clear()

    def _set_checkpoint(self, request: Request, slot: list[int], *, is_next: bool) -> None:
        """Makes a slot the checkpoint. An older one becomes a slot, unless it is shared.

        `is_next` says that the old checkpoint is one block back.
        """
        table = request.page_table
        table.slots.remove(slot)
        old, table.checkpoint = table.checkpoint, slot
        if is_next and request.spec.may_end_early and request.logprobs:
            old, table.previous = table.previous, old
        else:
            self.free_previous(request)
        first = self._pool.block(old[0]) if old else None
        if first and not first.hash and first.ref_count == 1 and first.tenant == request.tenant:
            table.slots.append(old)
        else:
            self._free(request, old)

    def _new_window(self, request: Request, num_tokens: int) -> list[int]:
        table, end = request.page_table, request.num_computed + num_tokens
        filled = range(table.depth, -(-end // self._block_size))
        return [i for i in filled if i not in table.window] if self.shape.window_pages else []

    def _extend(self, request: Request, in_window: Iterable[int]) -> None:
        """Allocates these blocks' window pages, and a working slot if there is none."""
        table = request.page_table
        for index in in_window:
            table.window[index] = self._allocate(request, self.shape.window_pages)
        if self.shape.state_pages and not table.slots:
            self.allocate_slot(request)

    def _allocate(self, request: Request, count: int) -> list[int]:
        page_ids = self._cache.allocate(request, count, max(0, request.num_blocks_lacking - count))
        self._block_map.hold_pages(page_ids)
        return page_ids

    def _free_unused(self, request: Request, keeps: Callable[[int], bool], num_slots: int) -> None:
        """Frees all but `num_slots`, and the window's pages for each block that `keeps` rejects."""
        table = request.page_table
        unused = [table.window.pop(i) for i in [*table.window] if not keeps(i)]
        unused, table.slots = [*unused, *table.slots[num_slots:]], table.slots[:num_slots]
        self._free(request, [page for part in unused for page in part])

    def _free(self, request: Request, page_ids: list[int]) -> None:
        if page_ids:
            self._block_map.release_pages(page_ids)
            self._pool.free_blocks(map(self._pool.block, page_ids))
            self._cache.quotas.recount(request.tenant)


def _pair_stops(table: PageTable) -> list[tuple[int, list[int]]]:
    """Pairs each of the step's stops with its slot. The last has the working slot."""
    slots = [*table.slots[1 : len(table.stops)], *table.slots[:1]] if table.stops else []
    return [*zip(table.stops, slots, strict=True)]


def _loaded_window(table: PageTable) -> list[int]:
    return [i for i in table.window_at(table.stored_depth) if i >= table.depth]
