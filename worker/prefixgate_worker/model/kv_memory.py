"""The paged KV memory."""

import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from prefixgate_worker.model.layers import AttentionLayer, stored_heads


class KVMemory:
    """A tensor for each shape that the layers have: [layers, K and V, kv_heads, slots, head_size].

    A slot is `block id * block_size + offset`. With heads outside slots, attention reads a run
    of consecutive blocks as one stretch of memory per head. A layer with a window keeps all of a
    request's blocks too, since the index lists only whole chains.
    """

    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        num_blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.num_blocks, self.block_size, self.device = num_blocks, block_size, device
        self.dtype = dtype
        by_shape: dict[tuple[int, int], list[int]] = {}
        for index, heads in stored_heads(layers).items():
            by_shape.setdefault((heads.num_kv, heads.size), []).append(index)
        self.tensors: list[Tensor] = []
        self.layers: dict[int, Tensor] = {}  # views of those, by `kv_index`
        for (num_kv, size), indices in by_shape.items():
            shape = len(indices), 2, num_kv, num_blocks * block_size, size
            self.tensors.append(zeros(shape, dtype, device))
            self.layers.update(zip(indices, self.tensors[-1], strict=True))
        self.by_block = [kv.unflatten(3, (-1, block_size)) for kv in self.tensors]

    @property
    def num_bytes(self) -> int:
        return sum(kv.nbytes for kv in self.tensors)

    def slots(self, blocks: Sequence[int]) -> Tensor:
        ids = torch.tensor(blocks, dtype=torch.int64, device=self.device)
        offsets = torch.arange(self.block_size, device=self.device)
        return (ids[:, None] * self.block_size + offsets).flatten()

    def zero(self, blocks: Sequence[int]) -> None:
        index = torch.tensor(blocks, dtype=torch.int64, device=self.device)
        for kv in self.by_block:
            kv.index_fill_(3, index, 0)
        self.synchronize()

    def synchronize(self) -> None:
        """Waits for the model's stream. It allocates nothing, so it fails only with the device."""
        if self.device.type == "cuda":
            torch.cuda.current_stream(self.device).synchronize()


def block_bytes(layers: Sequence[AttentionLayer], block_size: int, dtype: torch.dtype) -> int:
    per_token = sum(2 * heads.num_kv * heads.size for heads in stored_heads(layers).values())
    return per_token * block_size * dtype.itemsize


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # Fresh pages are zero, and take no memory until they are used.
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
