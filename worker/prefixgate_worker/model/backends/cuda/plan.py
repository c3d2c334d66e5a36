"""Divides a wave's attention into tiles. No tensors here.

Softmax over a whole context can be put together from softmaxes over its parts. So the rows that
share a prefix attend to it together, each chunk attends to the rest alone, and a merge follows.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from prefixgate_worker.model.backends.cuda.sharing import choose_prefixes
from prefixgate_worker.model.backends.cuda.tiling import Shape, Tiling
from prefixgate_worker.model.backends.cuda.waves import Wave, count_segments

# Consecutive rows, and positions that they attend to, each row as far as its own:
#   first row, number of rows, first position, end position,
#   where in `tables` the block of position 0 would be,
#   the number of parts that each row has before these, or WHOLE.
# It is a plain tuple because a step makes hundreds, and a named one takes several times as long.
Tile = tuple[int, int, int, int, int, int]
TILE_FIELDS = 6
WHOLE = -1  # The tile is all that its rows see, so it gives their output and no part.


class Plan(NamedTuple):
    shape: Shape
    tiles: list[Tile]  # of one chunk each
    shared_tiles: list[Tile]
    tables: list[int]  # the blocks that the tiles read, those of a shared prefix once
    first_parts: list[int]  # of each row, and then the number of parts


def plan_wave(wave: Wave, shape: Shape, tiling: Tiling) -> Plan:
    """Covers each row's context once. The plan's shape is `shape`, but for whether it shares."""
    tables: list[int] = []
    block_size = tiling.block_size

    def add_table(chunk: int, start: int, stop: int) -> int:
        first_block = start // block_size
        offset = len(tables) - first_block
        tables.extend(wave.chunks[chunk].blocks[first_block : -(-stop // block_size)])
        return offset

    shared_tiles: list[Tile] = []
    shared_rows = tiling.shared_rows(shape)
    own_starts, shared_parts = [0] * len(wave.chunks), [0] * len(wave.chunks)
    for (chunks, rows, start, stop, _), cuts in choose_prefixes(wave, shape, tiling):
        table, before = add_table(chunks.start, start, stop), shared_parts[chunks.start]
        # Tiles of the same piece are adjacent, so that all but one find it in the L2 cache.
        shared_tiles += [
            (row, min(shared_rows, rows.stop - row), low, high, table, part)
            for part, (low, high) in enumerate(pairwise(cuts), before)
            for row in rows[::shared_rows]
        ]
        count = chunks.stop - chunks.start
        own_starts[chunks], shared_parts[chunks] = [stop] * count, [before + len(cuts) - 1] * count

    tiles: list[Tile] = []
    num_parts: list[int] = []
    positions, tile_rows, splits = wave.positions, shape.tile_rows, tiling.splits(shape)
    may_be_whole = splits == 1 and not tiling.exact
    for chunk, (first_row, stop_row) in enumerate(pairwise(wave.first_rows)):
        start, stop, part = own_starts[chunk], positions[stop_row - 1] + 1, shared_parts[chunk]
        table = add_table(chunk, start, stop)
        if may_be_whole and part == 0:
            part = WHOLE
        row = first_row
        while stop_row - row > tile_rows:
            tiles.append((row, tile_rows, start, positions[row] + tile_rows, table, part))
            row += tile_rows
        tiles.append((row, stop_row - row, start, stop, table, part))
        num_parts += [0 if part == WHOLE else part + splits] * (stop_row - first_row)
    # Longest first, so that no long tile starts when the others are finishing.
    tiles.sort(key=lambda tile: tile[2] - tile[3])

    if tiling.exact:
        num_parts = count_segments(positions, tiling)
    shape = shape._replace(shares=bool(shared_tiles))
    return Plan(shape, tiles, shared_tiles, tables, [0, *accumulate(num_parts)])
