"""The KV manager: keeps each request's block table in step with the prefix cache.

A request passes through `prepare`, `match`, `reuse`, `allocate` and `cache_full_blocks`, and then
through `free` or `pin`, and `keep`. Every call returns at once. For a model that keeps a state,
`StatefulKVManager` extends these steps.
"""

from collections.abc import Callable, Sequence

from prefixgate.internal.cache.hashing import PUBLIC
from prefixgate_worker.kv.block_map import BlockMap, SwappingBlockMap
from prefixgate_worker.policy.blocks import Block, BlockPool
from prefixgate_worker.policy.lifetimes import Lifetimes
from prefixgate_worker.policy.pins import Pins
from prefixgate_worker.policy.prefix_cache import PrefixCache
from prefixgate_worker.request import Request
from prefixgate_worker.runner import StateTable


class KVManager:
    new_pool = BlockPool

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        protection_seconds: float,
        clock: Callable[[], float],
        num_host_blocks: int = 0,
        width: int = 1,
    ) -> None:
        """Creates a pool with `num_blocks` on the device and `num_host_blocks` in host memory."""
        self.block_size, self.width = block_size, width
        self.cache = PrefixCache(
            num_blocks + num_host_blocks,
            block_size,
            protection_seconds,
            clock,
            self.new_pool,
            width,
        )
        self.pool, self.quotas = self.cache.pool, self.cache.quotas
        self.pins = Pins(self.cache)
        self.lifetimes = Lifetimes(self.cache, self.pins)
        self.block_map = (
            SwappingBlockMap(num_blocks, self.pool) if num_host_blocks else BlockMap(num_blocks)
        )

    def max_request_blocks(self, num_blocks: int) -> int:
        """Returns the longest block table that a request can have in `num_blocks` of the pool."""
        return num_blocks

    def prepare(self, request: Request) -> None:
        """Sets up what a request needs before it waits. Call this once, before any other method."""

    def could_ever_fit(self, request: Request) -> bool:
        """Returns whether the request would fit if no other request were running."""
        needed = request.num_blocks_needed + request.num_pages_needed
        most = self.quotas.max_sequence_blocks(request.tenant)
        return needed - request.num_public <= most and needed <= self.block_map.num_on_device

    def match(self, request: Request) -> list[Block]:
        """Returns the longest cached prefix that the request may reuse, and changes nothing."""
        return self.cache.match(request, request.num_reusable)

    def locate(self, tenant: str, hashes: list[bytes]) -> Sequence[int] | None:
        """Returns the physical ids of the tenant's or public blocks, if all of them are cached."""
        own, public = self.pool.cached(tenant), self.pool.cached(PUBLIC)
        block_ids = [block.id for each in hashes if (block := own.get(each) or public.get(each))]
        return self.block_map.physical_ids(block_ids) if len(block_ids) == len(hashes) else None

    def pages_of(self, request: Request, prefix: list[Block]) -> list[Block]:
        """Returns the cached pages that the request reuses with a prefix from `match`."""
        return []

    def pinned_pages(self, request: Request) -> Sequence[bytes]:
        """Returns the hashes of the tenant's pages that a pin of the request would hold."""
        return ()

    def reuse(self, request: Request, prefix: list[Block]) -> None:
        """Starts the request's block table with the prefix that `match` returned."""
        self.cache.touch(request, prefix)
        request.blocks = [block.id for block in prefix]
        request.num_computed = len(prefix) * request.block_size
        request.num_cached_blocks = len(prefix)

    def allocate(self, request: Request, count: int) -> None:
        """Adds `count` blocks to the request's block table. That many blocks must be free."""
        request.blocks += self.cache.allocate(request, count, request.num_blocks_lacking - count)
        self.block_map.hold(request)

    def state_table(self, request: Request, num_tokens: int) -> StateTable | None:
        """Returns the pages for the request's next `num_tokens`, and maps them to the device."""
        return None

    def num_to_keep(self, request: Request, num_tokens: int) -> int:
        """Returns how far the request advances if only `num_tokens` of its last step may count.

        A recurrent state cannot go back by one token, so the result may be less, or negative.
        """
        return num_tokens

    def cache_full_blocks(self, request: Request) -> None:
        """Caches each of the request's blocks that is full and written."""
        # A request that bypasses the cache has no hashes. Any other has one for each full block.
        num_full = request.num_computed // request.block_size if request.caches else 0
        if self.cache.cache_full_blocks(
            request, request.blocks, request.num_cached_blocks, num_full
        ):
            request.has_added_to_cache = True
        request.num_cached_blocks = num_full

    def keep(self, request: Request) -> None:
        """Gives an ended request's cached blocks the lifetimes that it asks for."""
        whole = (len(request.hashes), request.keep_seconds)
        instructions = request.spec.kept_instructions
        for num_blocks, seconds in (whole, (instructions.num_blocks, instructions.seconds)):
            if seconds:
                ends = self._ends_to_keep(request, self.cache.match(request, num_blocks))
                self.lifetimes.keep(request.tenant, ends, seconds)

    def free(self, request: Request) -> None:
        """Empties the request's block table and ends its lease. Its cached blocks stay cached."""
        self.cache.free_blocks(request, self._take_blocks(request))

    def pin(self, request: Request) -> None:
        """Hands a finished request's blocks and lease to a pin. The blocks may be swapped out."""
        num_full = request.num_cached_blocks
        self.pins.add(request, self._take_blocks(request), num_full, request.spec.pin_seconds)

    def _ends_to_keep(self, request: Request, prefix: list[Block]) -> list[Block]:
        """Returns the tenant's blocks that need a lifetime for `prefix` to hit."""
        return prefix[request.num_public :][-1:]

    def _take_blocks(self, request: Request) -> list[int]:
        self.block_map.release(request)
        # The request gets a new list, because a step in progress may still be reading the old one.
        blocks, request.blocks = request.blocks, []
        request.num_computed = request.num_cached_blocks = 0
        return blocks
