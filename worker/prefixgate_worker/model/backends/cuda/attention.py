"""Launches the Triton kernels for one step."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from prefixgate_worker.model.backends.cuda import kernels
from prefixgate_worker.model.backends.cuda.plan import Inputs, Shape, count_tiles
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads

# Queries per program. Tensor cores need at least 16; more reuse each key better in a prefill.
DECODE_QUERIES, SHORT_QUERIES, LONG_QUERIES = 16, 64, 128
_SHORT_STEP_ROWS = 512
_MAX_TILE_NUMBERS = LONG_QUERIES * 128  # Wider heads get fewer queries, to fit shared memory.
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2
_HEADS_AT_ONCE = 8


class _Launch(NamedTuple):
    shape: Shape
    inputs: Inputs
    sizes: dict[str, int]
    tiling: dict[str, int]
    num_splits: int


class TritonAttention:
    """Reads the block tables in place, and never waits for the device."""

    def __init__(self, memory: KVMemory, step: Callable[[Heads], tuple[Shape, Inputs]]) -> None:
        """`step` lays the step out in tiles that suit the heads."""
        self._memory, self._step = memory, step
        self._launches: dict[Heads, _Launch] = {}

    def store(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> None:
        kv, launch = self._memory.layers[layer.kv_index], self._launch(layer.heads, qkv.dtype)
        kernels.rotate_and_store[len(qkv), -(-layer.heads.num_qkv // _HEADS_AT_ONCE)](
            *(qkv, rotations, launch.inputs.slots, kv, kv.stride(1)),
            **launch.sizes,
            HEADS_AT_ONCE=_HEADS_AT_ONCE,
        )

    def __call__(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> Tensor:
        self.store(layer, qkv, rotations)
        shape, inputs, sizes, tiles, splits = self._launch(layer.heads, qkv.dtype)
        rows, _, head_size = qkv.shape
        heads, kv = layer.heads.num_q, self._memory.layers[layer.kv_index]
        window, slides = layer.window or (None, False)
        out = qkv.new_empty(rows, heads * head_size)
        log_sums = qkv.new_empty(rows, heads, splits, dtype=torch.float32)
        parts = log_sums.new_empty(rows, heads, splits, head_size)
        kernels.attend[shape.tiles * layer.heads.num_kv, splits](
            *(qkv, kv, kv.stride(1), inputs.tiles, inputs.tables, out, parts, log_sums, splits),
            *(layer.scale, window, layer.softcap, layer.sinks),
            SLIDES=slides,
            **tiles,
        )
        if splits > 1:
            kernels.merge_splits[(rows * heads,)](
                parts, log_sums, out, splits, head_size, sizes["HEAD_PAD"], _MAX_SPLITS
            )
        return out

    def _launch(self, heads: Heads, dtype: torch.dtype) -> _Launch:
        if heads not in self._launches:
            shape, inputs = self._step(heads)
            tiles = tiling(heads, self._memory.block_size, shape.tile_rows, dtype)
            splits = _num_splits(heads, shape, self._memory.device)
            self._launches[heads] = _Launch(shape, inputs, head_sizes(heads), tiles, splits)
        return self._launches[heads]


def exact_shape(heads: Heads, batch: Batch) -> Shape:
    """The shape that holds `batch` with no padding."""
    rows = len(batch.token_ids)
    if rows == len(batch.chunks):
        return Shape(rows, rows, 1)
    queries = SHORT_QUERIES if rows <= _SHORT_STEP_ROWS else LONG_QUERIES
    tile_rows = rows_per_tile(heads, queries)
    return Shape(rows, count_tiles(batch, tile_rows), tile_rows)


def rows_per_tile(heads: Heads, queries: int) -> int:
    queries = min(queries, _MAX_TILE_NUMBERS // head_sizes(heads)["HEAD_PAD"])
    return max(1, queries // heads.group_size)


def head_sizes(heads: Heads) -> dict[str, int]:
    return {
        "HEADS": heads.num_q,
        "KV_HEADS": heads.num_kv,
        "HEAD_SIZE": heads.size,
        "HEAD_PAD": max(16, triton.next_power_of_2(heads.size)),
    }


def tiling(heads: Heads, block_size: int, tile_rows: int, dtype: torch.dtype) -> dict[str, int]:
    """The compile-time arguments and launch options of `kernels.attend`."""
    sizes = head_sizes(heads)
    queries = max(DECODE_QUERIES, triton.next_power_of_2(tile_rows * heads.group_size))
    # Wider heads than this would overflow the shared memory of most cards.
    narrow = sizes["HEAD_PAD"] * dtype.itemsize <= 256
    return sizes | {
        "BLOCK_SIZE": block_size,
        "QUERIES": queries,
        "KEYS": 64 if narrow else 16,
        "num_warps": 4 if narrow else 8,
        "num_stages": 3 if sizes["HEAD_PAD"] <= 256 else 1,
        "enable_fp_fusion": True,
    }


def _num_splits(heads: Heads, shape: Shape, device: torch.device) -> int:
    """Splits each context into as many parts as it takes to occupy the whole device."""
    programs = -(-shape.rows // shape.tile_rows) * heads.num_kv
    return min(max(_PROGRAMS_PER_PROCESSOR * _num_processors(device) // programs, 1), _MAX_SPLITS)


@cache
def _num_processors(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 8
    return int(torch.cuda.get_device_properties(device).multi_processor_count)
