"""Puts the policy in the place of vLLM's queue of free blocks.

vLLM's pool tells that queue whenever a block gains its first reference or loses its last, and asks
it for every new block. So the queue is vLLM's whole eviction policy.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock

from prefixgate_worker.vllm_plugin.blocks import Blocks
from prefixgate_worker.vllm_plugin.host import Unsupported

FIRST_ID = 1  # vLLM's block 0 is a placeholder. The policy numbers the others from 0.


def uncacher(pool: BlockPool) -> Callable[[int], None]:
    """Returns a function that removes a block, by the policy's id, from vLLM's cache."""
    blocks, evict = pool.blocks[FIRST_ID:], pool._maybe_evict_cached_block

    def uncache(block_id: int) -> None:
        if (block := blocks[block_id]).block_hash is not None:
            evict(block)

    return uncache


def adopt(pool: BlockPool, blocks: Blocks) -> None:
    unused = pool.free_block_queue.popleft_n(pool.get_num_free_blocks())
    if [block.block_id for block in unused] != [*range(FIRST_ID, pool.num_gpu_blocks)]:
        raise Unsupported("it keeps blocks for the model's own use")
    pool.free_block_queue = _FreeBlocks(unused, blocks)


class _FreeBlocks:
    def __init__(self, by_id: list[KVCacheBlock], blocks: Blocks) -> None:
        # As vLLM counts them: all that it does not reference. The scheduler's plan is stricter.
        self.num_free_blocks = len(by_id)
        self._by_id = by_id
        self._blocks = blocks

    def popleft_n(self, count: int) -> list[KVCacheBlock]:
        self.num_free_blocks -= count
        return [self._by_id[each] for each in self._blocks.take(count)]

    def remove(self, block: KVCacheBlock) -> None:
        self.num_free_blocks -= 1
        self._blocks.touch(block.block_id - FIRST_ID)

    def append_n(self, released: list[KVCacheBlock]) -> None:
        if released:
            self.num_free_blocks += len(released)
            block_ids = [block.block_id - FIRST_ID for block in released]
            self._blocks.release(block_ids, [block.block_hash for block in released])

    prepend_n = append_n

    def insert_before_cached(self, blocks: Any) -> None:
        """vLLM hints that a recurrent state is outdated. The policy goes by age alone."""

    def reset_cached_head(self) -> None:
        """vLLM has emptied its cache. `TenantScheduler.reset_prefix_cache` follows that."""
