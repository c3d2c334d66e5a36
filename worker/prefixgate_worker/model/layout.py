"""Decides what a block of the KV memory holds, and how a model's state fits into such blocks.

A block holds 16 tokens' KV. It lies in planes, one for each key head and value head of each layer.
A block that holds state instead is called a page. There are two kinds of state:

- Recurrent state is one array of float32, which is cut into pages.
- A layer with a sliding window keeps its KV in pages, so that it can give up all but the window.
  For example, Gemma 3 1B has 4 full layers and 22 with a window. A block then has the planes of 4
  layers, and 16 tokens in the other 22 layers take 6 pages.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from prefixgate_worker.model.layers import AttentionLayer, Heads, stored_heads
from prefixgate_worker.runner import StateShape

_FLOAT_BYTES = 4
# A model without attention has no KV to give its blocks a size. Its state takes this many pages.
_PAGES_WITHOUT_ATTENTION = 128
_HEAD_MULTIPLE = 16


class Shape(NamedTuple):
    """Some layers that have one shape of KV."""

    num_layers: int
    num_kv: int
    size: int

    @property
    def num_planes(self) -> int:
        return self.num_layers * 2 * self.num_kv


class Lane(NamedTuple):
    """Where one layer keeps a block of its window, among the pages for that block's tokens."""

    page: int
    first_plane: int
    # A page may have room for several layers side by side, if their heads are smaller than its own.
    part: int
    num_parts: int


class Layout:
    def __init__(
        self,
        layers: Sequence[AttentionLayer],
        block_size: int,
        dtype: torch.dtype,
        state_floats: int = 0,
        trims_windows: bool = False,
    ) -> None:
        """Without `trims_windows`, every layer keeps its KV in blocks."""
        self.heads = stored_heads(layers)
        self.lanes = _assign_lanes(layers) if trims_windows else {}  # by `kv_index`
        # The `kv_index` of each layer that is in blocks, by shape. Pages use the first shape.
        self.shapes = _by_shape({i: each for i, each in self.heads.items() if i not in self.lanes})
        if not self.shapes:
            page_numbers = _PAGES_WITHOUT_ATTENTION * 2 * block_size * _HEAD_MULTIPLE
            size = -(-state_floats * _FLOAT_BYTES // dtype.itemsize // page_numbers)
            self.shapes = {Shape(1, 1, max(size, 1) * _HEAD_MULTIPLE): []}
        sizes = [each.num_planes * block_size * each.size * dtype.itemsize for each in self.shapes]
        self.block_bytes = sum(sizes)
        windows = [x.window.size for x in layers if x.window and x.kv_index in self.lanes]
        self.state_shape = StateShape(
            state_pages=-(-state_floats * _FLOAT_BYTES // sizes[0]),
            window_pages=max((lane.page + 1 for lane in self.lanes.values()), default=0),
            window_blocks=-(-max(windows, default=0) // block_size),
        )


def _by_shape(heads: dict[int, Heads]) -> dict[Shape, list[int]]:
    indices: dict[tuple[int, int], list[int]] = {}
    for index, each in heads.items():
        indices.setdefault((each.num_kv, each.size), []).append(index)
    return {Shape(len(group), *shape): group for shape, group in indices.items()}


def _assign_lanes(layers: Sequence[AttentionLayer]) -> dict[int, Lane]:
    """Gives a lane to each layer with a window, if it fits into the planes of the full layers."""
    heads = stored_heads(layers)
    full = {layer.kv_index: layer.heads for layer in layers if not layer.window}
    windowed = _by_shape({index: each for index, each in heads.items() if index not in full})
    page = next(iter(_by_shape(full)), None)
    if not page or any(page.size % x.size or page.num_planes < 2 * x.num_kv for x in windowed):
        return {}
    lanes, first_page = {}, 0
    for shape, indices in windowed.items():
        num_stacked, num_parts = page.num_planes // (2 * shape.num_kv), page.size // shape.size
        for number, index in enumerate(indices):
            column, row = divmod(number, num_stacked)
            where = first_page + column // num_parts, row * 2 * shape.num_kv
            lanes[index] = Lane(*where, column % num_parts, num_parts)
        first_page = lanes[indices[-1]].page + 1
    return lanes
