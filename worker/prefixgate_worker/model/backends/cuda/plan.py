"""Describes a step to the kernels in one array of integers, so that it takes one upload."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from prefixgate_worker.model.batch import Batch, used_blocks

_TILE_FIELDS = 4


class Inputs(NamedTuple):
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    tiles: Tensor
    tables: Tensor


@dataclass(frozen=True)
class Shape:
    """All that a step's kernel launches depend on. A step that needs less is padded."""

    rows: int
    tiles: int
    tile_rows: int  # the most rows that a tile may have

    def holds(self, batch: Batch) -> bool:
        fits_rows = len(batch.token_ids) <= self.rows
        return fits_rows and count_tiles(batch, self.tile_rows) <= self.tiles

    def pack(self, batch: Batch, block_size: int) -> Tensor:
        tiles, tables = [], array("i")
        for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=False):
            for done in range(0, len(chunk.token_ids), self.tile_rows):
                rows = min(self.tile_rows, len(chunk.token_ids) - done)
                tiles.append((first_row + done, rows, chunk.start + done, len(tables)))
            tables.fromlist(used_blocks(chunk, block_size))
        # Longest context first, so that no long tile starts when the others are finishing.
        tiles.sort(key=lambda tile: -tile[2])
        packed = (
            _padded(batch.token_ids, self._row_span, 0)
            + _padded(batch.positions, self._row_span, 0)
            + _padded(batch.slots, self._row_span, -1)
            + _padded([field for tile in tiles for field in tile], self.tiles * _TILE_FIELDS, 0)
            + tables
        )
        return torch.frombuffer(packed, dtype=torch.int32)

    def unpack(self, packed: Tensor) -> Inputs:
        span = self._row_span
        tables_start = 3 * span + self.tiles * _TILE_FIELDS
        per_row = [packed[i * span : i * span + self.rows] for i in range(3)]
        return Inputs._make([*per_row, packed[3 * span : tables_start], packed[tables_start:]])

    @property
    def _row_span(self) -> int:
        # Triton compiles a kernel again for a pointer that is not aligned to 16 bytes.
        return -(-self.rows // 4) * 4


def count_tiles(batch: Batch, tile_rows: int) -> int:
    return sum(-(-len(chunk.token_ids) // tile_rows) for chunk in batch.chunks)


def _padded(values: Sequence[int], length: int, filler: int) -> "array[int]":
    return array("i", values) + array("i", [filler]) * (length - len(values))
