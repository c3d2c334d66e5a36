"""The paged KV memory."""

import copy
import math
import mmap
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from prefixgate_worker.model.layers import AttentionLayer
from prefixgate_worker.model.layout import Layout


class KVMemory:
    """A tensor for each shape that the layers have: [layers, K and V, kv_heads, slots, head_size].

    A slot is `block id * block_size + offset`. With heads outside slots, attention reads a run
    of consecutive blocks as one stretch of memory per head. `Layout` says where the state lies.
    """

    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        num_blocks: int,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
        state_floats: int = 0,
        trims_windows: bool = False,
    ) -> None:
        self.num_blocks, self.block_size, self.device = num_blocks, block_size, device
        self.dtype, self.state_floats = dtype, state_floats
        self.layout = Layout(layers, block_size, dtype, state_floats, trims_windows)
        self.tensors: list[Tensor] = []
        self.layers: dict[int, Tensor] = {}  # views of those, by `kv_index`
        for (num_layers, num_kv, size), indices in self.layout.shapes.items():
            shape = num_layers, 2, num_kv, num_blocks * block_size, size
            self.tensors.append(zeros(shape, dtype, device))
            self.layers.update(zip(indices, self.tensors[-1], strict=False))
        self.by_block = [kv.unflatten(3, (-1, block_size)) for kv in self.tensors]
        num_pages = self.layout.state_shape.window_pages
        self.window_views = [self._window_view(page) for page in range(num_pages)]

    @cached_property
    def state_planes(self) -> Tensor:
        """The memory as float32 [planes, pages, floats], for recurrent state.

        A state is one flat array. It fills the planes of its first page in turn, and then those of
        its next page.
        """
        planes: Tensor = self.by_block[0].flatten(0, 2).flatten(2)
        return planes.view(torch.float32)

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

    def _window_view(self, page: int) -> "KVMemory":
        """Returns the memory as attention sees it in the layers whose lanes are in one page."""
        view, planes = copy.copy(self), self.tensors[0].flatten(0, 2)
        view.layers = {}
        for index, lane in self.layout.lanes.items():
            if lane.page == page:
                heads = self.layout.heads[index]
                own = planes[lane.first_plane : lane.first_plane + 2 * heads.num_kv]
                view.layers[index] = own.view(2, heads.num_kv, -1, heads.size)
                view.num_blocks = self.num_blocks * lane.num_parts
        return view


def trial_memory(
    layers: Sequence[AttentionLayer],
    num_blocks: int,
    block_size: int,
    dtype: torch.dtype,
    device: torch.device,
    state_floats: int,
    num_states: int,
) -> tuple[KVMemory, list[range]]:
    """Returns a memory with room for some recurrent states after its blocks, and their pages."""
    num_pages = Layout(layers, block_size, dtype, state_floats).state_shape.state_pages
    end = num_blocks + num_states * num_pages
    memory = KVMemory(layers, end, block_size, dtype, device, state_floats)
    return memory, [range(num_blocks + i, end, num_states) for i in range(num_states)]


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    # Fresh pages are zero, and take no memory until they are used.
    pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
    return torch.frombuffer(pages, dtype=dtype).view(shape)
