"""The sizes of the attention kernels' tiles, and how many a launch has. No tensors here."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from prefixgate_worker.model.layers import Heads

# Exact attention cuts every context at the multiples of this. Longer segments would need less
# scratch memory, but leave more of a common prefix unshared.
SEGMENT = 512
MAX_KEYS = 64  # in one turn of the kernel's loop
MAX_SPLITS = 32
# For the parts of an exact step. One that needs more runs in several waves.
MAX_SCRATCH_BYTES = 1 << 28
DRAFT_ROWS = 8  # the longest chunk of a step that verifies drafts

# Queries per program. Tensor cores need at least 16; more reuse each key better in a prefill.
_DECODE_QUERIES, _SHORT_QUERIES, _LONG_QUERIES = 16, 64, 128
_SHORT_STEP_ROWS = 512
_MAX_QUERY_BYTES = 1 << 15  # Wider heads and types get fewer queries, to fit shared memory.
_PROGRAMS_PER_PROCESSOR = 2
_SHARED_LEVELS = 4  # the nested prefixes that an average row has room for


class Shape(NamedTuple):
    """All that a wave's kernel launches depend on. A wave that needs less is padded."""

    rows: int
    tiles: int
    tile_rows: int  # the most rows that a tile of one chunk may have
    shares: bool = False  # whether there is a launch for shared prefixes


@dataclass(frozen=True)
class Tiling:
    heads: Heads
    block_size: int
    itemsize: int  # of the activations or the KV, whichever is wider
    num_processors: int
    exact: bool

    @cached_property
    def sizes(self) -> dict[str, int]:
        """The compile-time arguments that describe the heads."""
        size = self.heads.size
        return {"HEADS": self.heads.num_q, "HEAD_SIZE": size, "HEAD_PAD": _power_of_2(size, 16)}

    @cached_property
    def short_rows(self) -> int:
        return self._rows_for(_SHORT_QUERIES)

    @property
    def draft_rows(self) -> int:
        return min(DRAFT_ROWS, self.short_rows)

    @property
    def busy_tiles(self) -> int:
        """The number of tiles that occupies the whole device."""
        return max(1, _PROGRAMS_PER_PROCESSOR * self.num_processors // self.heads.num_kv)

    @property
    def cut_multiple(self) -> int:
        """A context is cut only at the multiples of this."""
        return SEGMENT if self.exact else MAX_KEYS

    def tile_rows(self, rows: int, longest_chunk: int) -> int:
        if longest_chunk <= DRAFT_ROWS:
            return 1 if longest_chunk == 1 else self.draft_rows
        is_short = self.exact or rows <= _SHORT_STEP_ROWS
        return self.short_rows if is_short else self._rows_for(_LONG_QUERIES)

    def shared_rows(self, shape: Shape) -> int:
        """The most rows that a tile of a shared prefix may have."""
        return max(shape.tile_rows, self.short_rows)

    def shared_tiles(self, shape: Shape) -> int:
        """Room to cut one prefix for the whole device, and for every pair of rows to have one."""
        return self.busy_tiles + shape.rows // 2

    def splits(self, shape: Shape) -> int:
        """Splits each chunk's own context as often as it takes to occupy the whole device."""
        return min(max(self.busy_tiles // -(-shape.rows // shape.tile_rows), 1), MAX_SPLITS)

    def max_parts(self, shape: Shape) -> int:
        if self.exact:
            return self.wave_parts
        shared = self.busy_tiles * self.shared_rows(shape) + _SHARED_LEVELS * shape.rows
        return shared + self.splits(shape) * shape.rows

    @property
    def wave_parts(self) -> int:
        return MAX_SCRATCH_BYTES // (self.heads.num_q * (self.heads.size + 1) * 4)

    def attend_options(self, tile_rows: int) -> dict[str, int]:
        """The compile-time arguments and launch options of `attend`."""
        # Tiles of another size would run on other instructions, and sum in another order.
        rows = self.short_rows if self.exact else tile_rows
        # Wider heads than this would overflow the shared memory of most cards.
        narrow = self._head_bytes <= 256
        return self._common_options() | {
            "KV_HEADS": self.heads.num_kv,
            "BLOCK_SIZE": self.block_size,
            "QUERIES": _power_of_2(rows * self.heads.group_size, _DECODE_QUERIES),
            "KEYS": MAX_KEYS if narrow else 16,
            "num_warps": 4 if narrow else 8,
            "num_stages": 3 if self._head_bytes <= 512 else 1,
        }

    def merge_options(self) -> dict[str, int]:
        """The same for `merge_parts`."""
        warps = max(1, self.sizes["HEAD_PAD"] // 128)
        return self._common_options() | {"AT_ONCE": 16, "num_warps": warps}

    @property
    def _head_bytes(self) -> int:
        return self.sizes["HEAD_PAD"] * self.itemsize

    def _common_options(self) -> dict[str, int]:
        # The compiler might fuse a product into a sum for some of a tile's rows and not for others.
        fuses = not self.exact
        return self.sizes | {"SEGMENT": SEGMENT if self.exact else 0, "enable_fp_fusion": fuses}

    def _rows_for(self, queries: int) -> int:
        queries = min(queries, _MAX_QUERY_BYTES // self._head_bytes)
        return max(1, queries // self.heads.group_size)


def _power_of_2(value: int, least: int) -> int:
    return max(least, 1 << (value - 1).bit_length())
