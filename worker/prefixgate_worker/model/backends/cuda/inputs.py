"""Describes a wave to the kernels in one array of integers, so that it takes one upload."""

import struct
from itertools import accumulate, chain
from typing import NamedTuple

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cuda.plan import TILE_FIELDS, Plan
from prefixgate_worker.model.backends.cuda.tiling import Shape, Tiling
from prefixgate_worker.model.batch import Batch


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    first_parts: Tensor
    tiles: Tensor
    shared_tiles: Tensor
    tables: Tensor  # last, because the shape does not fix its length


def pack(batch: Batch, rows: slice, plan: Plan, tiling: Tiling) -> Tensor:
    """A row of padding has no slot and no parts, and a tile of padding has no rows."""
    fields = [
        (batch.token_ids[rows], 0),
        (batch.positions[rows], 0),
        (batch.slots[rows], -1),
        (plan.first_parts, plan.first_parts[-1]),
        ([*chain.from_iterable(plan.tiles)], 0),
        ([*chain.from_iterable(plan.shared_tiles)], 0),
    ]
    packed = bytearray()
    for (values, filler), length in zip(fields, _lengths(plan.shape, tiling), strict=True):
        packed += _int32(values) + _int32([filler]) * (_aligned(length) - len(values))
    return torch.frombuffer(packed + _int32(plan.tables), dtype=torch.int32)


def unpack(packed: Tensor, shape: Shape, tiling: Tiling) -> Inputs:
    lengths = _lengths(shape, tiling)
    *starts, end = [0, *accumulate(map(_aligned, lengths))]
    fields = [packed[start : start + n] for start, n in zip(starts, lengths, strict=True)]
    return Inputs._make([*fields, packed[end:]])


def _lengths(shape: Shape, tiling: Tiling) -> list[int]:
    shared_tiles = tiling.shared_tiles(shape) if shape.shares else 0
    return [
        *[shape.rows] * 3,
        shape.rows + 1,
        shape.tiles * TILE_FIELDS,
        shared_tiles * TILE_FIELDS,
    ]


def _int32(values: list[int]) -> bytes:
    """Several times as fast as `array` or `torch.tensor`, and the device waits meanwhile."""
    return struct.Struct(f"{len(values)}i").pack(*values)


def _aligned(length: int) -> int:
    """Triton compiles a kernel again for a pointer that is not aligned to 16 bytes."""
    return -(-length // 4) * 4
