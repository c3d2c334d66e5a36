"""Maps each of the pool's blocks to a physical block, on the device or in host memory.

The policy and the index know a block by its id in the pool. The runner knows only physical ids,
which number the device's blocks first and the host's after them.
"""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from prefixgate_worker.policy.blocks import BlockPool
from prefixgate_worker.request import Request
from prefixgate_worker.runner import Swaps

Key = TypeVar("Key")


class BlockMap:
    """The map for a pool without host memory, where a block's physical id equals its id."""

    def __init__(self, num_on_device: int) -> None:
        self.num_on_device = num_on_device
        self.on_host: Counter[str] = Counter()  # blocks, by tenant

    def hold(self, request: Request) -> None:
        """Keeps the request's blocks from being swapped out. Call this whenever its table grows."""

    def release(self, request: Request) -> None:
        """Undoes `hold`, if the request is held. Call this before its blocks are freed."""

    def replace(self, request: Request, depth: int, block_id: int) -> None:
        """Gives a held request another block with the same KV, in place of one that it computed."""
        request.blocks[depth] = block_id

    def hold_pages(self, page_ids: Iterable[int]) -> None:
        """Keeps pages that a held request has gained from being swapped out."""

    def release_pages(self, page_ids: Iterable[int]) -> None:
        """Undoes `hold_pages`. Call this before the pages are freed."""

    def demand(self, newcomer: Request | None = None, prefix: Iterable[int] = ()) -> Counter[str]:
        """Counts the device blocks that each tenant's running requests need.

        The count includes `newcomer`, which would start by reusing `prefix`. Without host memory
        the result is empty, because whatever fits the pool also fits the device.
        """
        return Counter()

    def num_on_host(self, block_ids: Iterable[int]) -> int:
        return 0

    def physical_ids(self, block_ids: Sequence[int]) -> Sequence[int]:
        """Returns where these written blocks are. The next `device_table` may swap them."""
        return block_ids

    def unmap(self, freed: list[int]) -> list[int]:
        """Forgets freed blocks, and returns their physical ids. Call this before `device_table`."""
        return freed

    def device_table(self, request: Request, num_blocks: int) -> Sequence[int]:
        """Returns the physical ids, on the device, of at least the request's first `num_blocks`.

        The ids are valid once the runner has done the swaps that `take_swaps` returns.
        """
        return request.blocks

    def device_ids(self, page_ids: Sequence[int]) -> Sequence[int]:
        """Does the same as `device_table`, for held pages."""
        return page_ids

    def num_mapped(self, request: Request) -> int:
        """Returns how many of the request's blocks `device_table` has put on the device."""
        return len(request.blocks)

    def take_swaps(self) -> Swaps:
        """Returns the swaps planned since the last call."""
        return Swaps([], [])


class SwappingBlockMap(BlockMap):
    """The map for a pool with host memory.

    A block gets a physical block on the device when it is first written, or when it is used again.
    If the device is full, the block that has been idle longest is swapped out to the host. Some
    block is always idle, because the scheduler keeps the running requests within the device.
    """

    def __init__(self, num_on_device: int, pool: BlockPool) -> None:
        super().__init__(num_on_device)
        self._pool = pool
        self._physical: dict[int, int] = {}  # by block id
        self._swapped_out: dict[int, str] = {}  # the tenant of each block that is on the host
        # Two heaps. Taking the lowest physical ids keeps block tables consecutive.
        self._free_on_device = list(range(num_on_device))
        self._free_on_host = list(range(num_on_device, pool.num_blocks))
        self._holds: Counter[int] = Counter()  # how many running requests hold each block
        self._held_by_tenant: Counter[str] = Counter()  # how many blocks are in `_holds`
        self._idle: OrderedDict[int, None] = OrderedDict()  # on the device, longest idle first
        self._num_held: dict[Request, int] = {}
        self._tables: dict[Request, list[int]] = {}
        self._swaps = Swaps([], [])

    def hold(self, request: Request) -> None:
        self.hold_pages(request.blocks[self._num_held.get(request, 0) :])
        self._num_held[request] = len(request.blocks)

    def release(self, request: Request) -> None:
        self._tables.pop(request, None)
        # The last blocks are swapped out first, since fewer requests share them.
        self.release_pages(reversed(request.blocks[: self._num_held.pop(request, 0)]))

    def replace(self, request: Request, depth: int, block_id: int) -> None:
        old, physical = request.blocks[depth], self._physical
        if block_id in self._swapped_out:  # The two change places, which spares a copy.
            physical[old], physical[block_id] = physical[block_id], physical[old]
            self._swapped_out[old] = self._swapped_out.pop(block_id)
        self.hold_pages([block_id])
        self.release_pages([old])
        request.blocks[depth], self._tables[request][depth] = block_id, physical[block_id]

    def hold_pages(self, page_ids: Iterable[int]) -> None:
        for block_id in page_ids:
            if not self._holds[block_id]:
                self._held_by_tenant[self._pool.block(block_id).tenant] += 1
                self._idle.pop(block_id, None)
            self._holds[block_id] += 1

    def release_pages(self, page_ids: Iterable[int]) -> None:
        for block_id in page_ids:
            if not _count_down(self._holds, block_id):
                _count_down(self._held_by_tenant, self._pool.block(block_id).tenant)
                if block_id in self._physical and block_id not in self._swapped_out:
                    self._idle[block_id] = None

    def demand(self, newcomer: Request | None = None, prefix: Iterable[int] = ()) -> Counter[str]:
        demand = self._held_by_tenant.copy()
        for request in self._num_held:
            demand[request.tenant] += request.num_blocks_lacking
        if newcomer:
            num_shared = sum(block_id in self._holds for block_id in prefix)
            demand[newcomer.tenant] += newcomer.num_blocks_lacking - num_shared
        return demand

    def num_on_host(self, block_ids: Iterable[int]) -> int:
        return sum(block_id in self._swapped_out for block_id in block_ids)

    def physical_ids(self, block_ids: Sequence[int]) -> Sequence[int]:
        return [self._physical[block_id] for block_id in block_ids]

    def unmap(self, freed: list[int]) -> list[int]:
        return [self._unmap(block_id) for block_id in freed if block_id in self._physical]

    def device_table(self, request: Request, num_blocks: int) -> Sequence[int]:
        table = self._tables.setdefault(request, [])
        table += [self._map_to_device(each) for each in request.blocks[len(table) : num_blocks]]
        return table

    def device_ids(self, page_ids: Sequence[int]) -> Sequence[int]:
        return [*map(self._map_to_device, page_ids)]

    def num_mapped(self, request: Request) -> int:
        return len(self._tables.get(request, ()))

    def take_swaps(self) -> Swaps:
        swaps, self._swaps = self._swaps, Swaps([], [])
        return swaps

    def _map_to_device(self, block_id: int) -> int:
        """Returns the block's physical id on the device, and plans a swap if it is on the host."""
        if block_id in self._physical and block_id not in self._swapped_out:
            return self._physical[block_id]
        source = self._unmap(block_id) if block_id in self._swapped_out else None
        target = heapq.heappop(self._free_on_device) if self._free_on_device else self._swap_out()
        if source is not None:
            self._swaps.to_device.append((source, target))
        self._physical[block_id] = target
        return target

    def _swap_out(self) -> int:
        """Plans to swap out the block that has been idle longest. Returns the id that it leaves."""
        block_id, _ = self._idle.popitem(last=False)
        source, target = self._physical[block_id], heapq.heappop(self._free_on_host)
        self._physical[block_id] = target
        self._swapped_out[block_id] = tenant = self._pool.block(block_id).tenant
        self.on_host[tenant] += 1
        self._swaps.to_host.append((source, target))
        return source

    def _unmap(self, block_id: int) -> int:
        physical_id = self._physical.pop(block_id)
        if block_id in self._swapped_out:
            _count_down(self.on_host, self._swapped_out.pop(block_id))
            heapq.heappush(self._free_on_host, physical_id)
        else:
            self._idle.pop(block_id, None)
            heapq.heappush(self._free_on_device, physical_id)
        return physical_id


def _count_down(counts: Counter[Key], key: Key) -> int:
    """Subtracts 1 from a count and returns the rest. A count of 0 is deleted."""
    counts[key] -= 1
    if not counts[key]:
        del counts[key]
    return counts[key]
