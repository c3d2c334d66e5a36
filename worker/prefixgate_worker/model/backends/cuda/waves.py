"""Cuts a step into waves: runs of rows that attend together and then free their scratch memory.

Only exact attention ever needs more than one, since its rows have a part for every segment.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from typing import NamedTuple

from prefixgate_worker.model.backends.cuda.tiling import Shape, Tiling
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.runner import Chunk

# A wave starts at a multiple of this, so that its slices of tensors are aligned to 16 bytes.
# Triton compiles another kernel for a pointer that is not.
_ROW_MULTIPLE = 8


class Wave(NamedTuple):
    rows: slice  # of the batch
    positions: list[int]
    chunks: list[Chunk]  # those with a row in it
    first_rows: list[
        int
    ]  # of each chunk, counted from the wave's first, and then the number of rows

    def chunk_rows(self) -> list[int]:
        return [stop - first for first, stop in pairwise(self.first_rows)]

    def shape(self, tiling: Tiling) -> Shape:
        """The shape that holds it with no padding."""
        rows, chunk_rows = len(self.positions), self.chunk_rows()
        tile_rows = tiling.tile_rows(rows, max(chunk_rows, default=1))
        return Shape(rows, sum(-(-each // tile_rows) for each in chunk_rows), tile_rows)


def cut_waves(batch: Batch, tiling: Tiling) -> list[Wave]:
    num_rows = len(batch.positions)
    parts = [0, *accumulate(count_segments(batch.positions, tiling))] if tiling.exact else [0]
    if parts[-1] <= tiling.wave_parts:
        return [Wave(slice(0, num_rows), batch.positions, batch.chunks, batch.first_rows)]
    cuts = [0]
    while (first := cuts[-1]) < num_rows:
        stop = bisect_right(parts, parts[first] + tiling.wave_parts) - 1
        if stop < num_rows:
            stop = max(stop - stop % _ROW_MULTIPLE, first + _ROW_MULTIPLE)
        cuts.append(min(stop, num_rows))
    return [_wave(batch, first, stop) for first, stop in pairwise(cuts)]


def count_segments(positions: list[int], tiling: Tiling) -> list[int]:
    """In the context of each row of an exact step."""
    segment = tiling.cut_multiple
    return [position // segment + 1 for position in positions]


def _wave(batch: Batch, first: int, stop: int) -> Wave:
    low, high = bisect_right(batch.first_rows, first) - 1, bisect_left(batch.first_rows, stop)
    first_rows = [0, *(row - first for row in batch.first_rows[low + 1 : high]), stop - first]
    return Wave(slice(first, stop), batch.positions[first:stop], batch.chunks[low:high], first_rows)
