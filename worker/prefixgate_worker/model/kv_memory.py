"""The paged KV memory."""

import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Heads:
    """The shape of a layer's attention."""

    num_q: int
    num_kv: int
    size: int

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_q // self.num_kv

    @property
    def num_qkv(self) -> int:
        return self.num_q + 2 * self.num_kv


class KVMemory:
    """One tensor, [layers, K and V, kv_heads, slots, head_size].

    A slot is `block id * block_size + offset`. With heads outside slots, attention reads a run
    of consecutive blocks as one stretch of memory per head.
    """

    def __init__(
        self,
        num_layers: int,
        heads: Heads,
        num_blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.kv = _zeros(_shape(num_layers, heads, num_blocks * block_size), dtype, device)
        self._by_block: Tensor = self.kv.unflatten(3, (-1, block_size))

    def block(self, block_id: int) -> Tensor:
        return self._by_block[:, :, :, block_id]

    def slots(self, blocks: Sequence[int]) -> Tensor:
        ids = torch.tensor(blocks, dtype=torch.int64, device=self.kv.device)
        offsets = torch.arange(self.block_size, device=self.kv.device)
        return (ids[:, None] * self.block_size + offsets).flatten()

    def zero(self, blocks: Sequence[int]) -> None:
        index = torch.tensor(blocks, dtype=torch.int64, device=self.kv.device)
        self._by_block.index_fill_(3, index, 0)
        self.synchronize()

    def synchronize(self) -> None:
        """Waits for the device's work. It allocates nothing, so it fails only with the device."""
        if self.kv.is_cuda:
            torch.cuda.synchronize(self.kv.device)


def block_bytes(num_layers: int, heads: Heads, block_size: int, dtype: torch.dtype) -> int:
    return math.prod(_shape(num_layers, heads, block_size)) * dtype.itemsize


def _zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # Fresh pages are zero, and take no memory until they are used.
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)


def _shape(num_layers: int, heads: Heads, num_slots: int) -> tuple[int, ...]:
    return num_layers, 2, heads.num_kv, num_slots, heads.size
