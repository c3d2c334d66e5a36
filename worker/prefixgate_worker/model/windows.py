"""A step's attention for a model whose sliding-window layers keep their KV in pages.

To a backend, the layers that share a page are a model of their own, with their own block tables.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer
from prefixgate_worker.model.layout import Lane
from prefixgate_worker.model.operations import Attention
from prefixgate_worker.runner import Chunk

# The exact kernels cut a context at multiples of their segments, which all divide this. Moving a
# window by a multiple of it therefore changes no bit.
SHIFT_TOKENS = 512


class _Group(NamedTuple):
    """The attention of some layers. Its batch may order the chunks in another way."""

    attention: Attention
    rows: Tensor | None  # the step's row for each of its own; None if they are the same


class WindowedAttention:
    def __init__(
        self, attention_of: Callable[[KVMemory, Batch], Attention], memory: KVMemory, batch: Batch
    ) -> None:
        self._attention_of, self._memory, self._batch = attention_of, memory, batch
        self._full = _Group(attention_of(memory, batch), None)
        self._groups: dict[object, _Group] = {}

    def __call__(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> Tensor:
        attention, rows = self._group(layer)
        out = attention(layer, *_reordered(rows, qkv, rotations))
        return out if rows is None else torch.empty_like(out).index_copy_(0, rows, out)

    def store(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> None:
        attention, rows = self._group(layer)
        attention.store(layer, *_reordered(rows, qkv, rotations))

    def _group(self, layer: AttentionLayer) -> _Group:
        memory, batch = self._memory, self._batch
        if (lane := memory.layout.lanes.get(layer.kv_index)) is None:
            return self._full
        if (key := (lane.page, lane.part, layer.window)) not in self._groups:
            period = layer.window.size if layer.window and not layer.window.slides else 1
            multiple = math.lcm(SHIFT_TOKENS, memory.block_size, period) // memory.block_size
            chunks = [_in_lane(chunk, lane, multiple, memory.block_size) for chunk in batch.chunks]
            own, first, rows = Batch.of(chunks, memory.block_size), batch.first_rows, None
            if own.order != sorted(own.order):
                order = [row for i in own.order for row in range(first[i], first[i + 1])]
                rows = torch.tensor(order, device=memory.device)
            self._groups[key] = _Group(
                self._attention_of(memory.window_views[lane.page], own), rows
            )
        return self._groups[key]


def _in_lane(chunk: Chunk, lane: Lane, multiple: int, block_size: int) -> Chunk:
    """Returns the chunk with the lane's block table, moved towards position 0 to keep that short.

    Kernels read a little before the window, and weigh what they find by 0. So the table repeats the
    window's first block there, whose numbers are finite.
    """
    assert chunk.state
    table = [pages[lane.page] * lane.num_parts + lane.part for pages in chunk.state.window]
    num_repeats = chunk.state.window_start % multiple
    start = chunk.start - (chunk.state.window_start - num_repeats) * block_size
    return Chunk(chunk.token_ids, start, table[:1] * num_repeats + table, None)


def _reordered(
    rows: Tensor | None, qkv: Tensor, rotations: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    if rows is None:
        return qkv, rotations
    return qkv[rows], None if rotations is None else rotations[rows]
