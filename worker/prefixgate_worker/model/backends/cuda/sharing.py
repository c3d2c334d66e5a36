"""Chooses the prefixes that several chunks read together. No tensors here.

Costs are counted in positions read by one tile.
"""

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from typing import NamedTuple

from prefixgate_worker.model.backends.cuda.tiling import MAX_SPLITS, Shape, Tiling
from prefixgate_worker.model.backends.cuda.waves import Wave
from prefixgate_worker.model.batch import filled_blocks
from prefixgate_worker.runner import Chunk

# Sharing costs each layer a launch or two: a few microseconds, in which a card reads about this.
MIN_STEP_SAVING = 4096
MIN_PREFIX_SAVING = 256
_PART_COST = 16  # of writing one more part of a row, and of merging it
_MIN_PIECE = 128  # positions


class Prefix(NamedTuple):
    """Positions that adjacent chunks have in common, after any that more of them have."""

    chunks: slice
    rows: range
    start: int
    stop: int
    saving: int


def choose_prefixes(wave: Wave, shape: Shape, tiling: Tiling) -> list[tuple[Prefix, list[int]]]:
    """Each comes after those that it extends, with the positions that cut it into pieces."""
    least = MIN_PREFIX_SAVING
    own_parts, tile_rows = tiling.splits(shape) * shape.rows, tiling.shared_rows(shape)
    while True:
        prefixes = _find_prefixes(wave, shape, tiling, least)
        if not prefixes or sum(prefix.saving for prefix in prefixes) < MIN_STEP_SAVING:
            return []
        chosen = [*zip(prefixes, _cut(prefixes, tile_rows, tiling), strict=True)]
        tiles = sum(-(-len(p.rows) // tile_rows) * (len(cuts) - 1) for p, cuts in chosen)
        parts = own_parts + sum(len(p.rows) * (len(cuts) - 1) for p, cuts in chosen)
        # An exact row has the same parts whether it shares or not.
        has_scratch = tiling.exact or parts <= tiling.max_parts(shape)
        if has_scratch and tiles <= tiling.shared_tiles(shape):
            return chosen
        least *= 4  # The launch has no room for them all, so those that save least go.


def _find_prefixes(wave: Wave, shape: Shape, tiling: Tiling, least: int) -> list[Prefix]:
    """Those that save at least `least`. Any other is left to the prefixes that extend it."""
    block_size, multiple = tiling.block_size, tiling.cut_multiple
    chunks = wave.chunks
    own_tiles = [0, *accumulate(-(-rows // shape.tile_rows) for rows in wave.chunk_rows())]
    prefixes, groups = [], [(0, len(chunks), 0)] if len(chunks) > 1 else []
    for low, high, start in groups:  # It grows as it goes, so that parents come first.
        # The tables are sorted, so what the outer two have in common, all have.
        depth = _common_blocks(*(filled_blocks(chunks[i], block_size) for i in (low, high - 1)))
        stop = depth * block_size // multiple * multiple
        rows = range(wave.first_rows[low], wave.first_rows[high])
        spared = own_tiles[high] - own_tiles[low] - -(-len(rows) // tiling.shared_rows(shape))
        saving = spared * (stop - start) - (0 if tiling.exact else _PART_COST * len(rows))
        if saving >= least:
            prefixes.append(Prefix(slice(low, high), rows, start, stop, saving))
            start = stop
        branches = _branches(chunks[low:high], depth, block_size)
        groups += [(low + a, low + b, start) for a, b in branches]
    return prefixes


def _common_blocks(a: list[int], b: list[int]) -> int:
    """By bisection, because comparing slices is much faster than a loop in Python."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda i: a[: i + 1] != b[: i + 1])


def _branches(chunks: list[Chunk], depth: int, block_size: int) -> list[tuple[int, int]]:
    """The runs of two or more chunks that have the same filled block at `depth` too."""
    blocks = [chunk.blocks[depth] if chunk.start // block_size > depth else -1 for chunk in chunks]
    repeated = {a for a, b in pairwise(blocks) if a == b >= 0}
    return [(bisect_left(blocks, block), bisect_right(blocks, block)) for block in sorted(repeated)]


def _cut(prefixes: list[Prefix], tile_rows: int, tiling: Tiling) -> list[list[int]]:
    """Into pieces of about one length, as many as it takes to occupy the whole device."""
    work = sum(-(-len(p.rows) // tile_rows) * (p.stop - p.start) for p in prefixes)
    multiple = tiling.cut_multiple
    piece, cuts = max(-(-work // tiling.busy_tiles), _MIN_PIECE, multiple), []
    for prefix in prefixes:
        length = prefix.stop - prefix.start
        count = min(max(length // piece, 1), MAX_SPLITS)
        shares = (length * i // count for i in range(count + 1))
        cuts.append([prefix.start + share // multiple * multiple for share in shares])
    return cuts
