"""The pages that one request holds beside its blocks, if its model keeps a state.

A request's recurrent state has two copies. The checkpoint is the state at the end of its last full
block, and no step writes to it. The working slot is the state after its last token. Whenever a
block fills up, the two change places. So a failed step or a late mask loses less than a block, and
the end of an answer can become a snapshot without a copy.

If the gateway may cut the answer at a stop string, the worker runs a little past the cut. Such a
request also keeps its previous checkpoint, as long as there is room.
"""

from collections.abc import Sequence
from hashlib import blake2b
from typing import Literal

from prefixgate.internal.cache.hashing import HASH_BYTES
from prefixgate.internal.cache.snapshots import Plan
from prefixgate_worker.policy.events import Cause
from prefixgate_worker.runner import StateShape

PartKind = Literal[b"state", b"window"]


def page_hashes(block_hash: bytes, kind: PartKind, count: int) -> list[bytes]:
    """Returns the hashes under which a block's recurrent state, or its window's KV, is cached."""
    stem = blake2b(block_hash, digest_size=HASH_BYTES, person=kind).digest()
    number = int.from_bytes(stem, "little")
    return [(number ^ page).to_bytes(HASH_BYTES, "little") for page in range(count)]


class PageTable:
    def __init__(self, shape: StateShape, plan: Plan, max_new_blocks: int, is_public: bool) -> None:
        """One step or load adds at most `max_new_blocks` to the window."""
        self.shape = shape
        self.plan = plan
        self._max_new_blocks = max_new_blocks
        self._is_public = is_public

        self.depth = 0  # how many blocks are full
        self.checkpoint: list[int] = []
        self.previous: list[int] = []  # the checkpoint of one block earlier, if it is kept
        self.slots: list[list[int]] = []  # the working slot, and then one for each inner stop
        self.window: dict[int, list[int]] = {}  # by the block's index in the block table
        self.stops: list[int] = []  # the positions at which the step under way writes the state

        self.num_cached = 0  # the blocks that its latest match found
        self.num_resumable = 0  # the part of those that it can reuse
        self.resumed: int | None = None  # the depth at which the request first started
        self.num_matched = 0  # the blocks that were cached then, with a snapshot or without
        self.lost_to: Cause | None = None  # why a deeper snapshot was gone by then

        self.stored_depth = 0  # of the deepest snapshot that the store can deliver
        self.unstored: list[int] = []  # the depths of new snapshots, until the store has seen them
        self.store_interval = 0  # With a store, the answer gets a snapshot at these multiples.
        self.answer_depth = 0  # of the latest such snapshot

    @property
    def num_held(self) -> int:
        """How many of `num_needed` it has. Other copies of the state come on top of those."""
        num_copies = min(2, bool(self.checkpoint) + len(self.slots))
        return num_copies * self.shape.state_pages + len(self.window) * self.shape.window_pages

    def ids(self) -> list[int]:
        parts = self.checkpoint, self.previous, *self.slots, *self.window.values()
        return [page for part in parts for page in part]

    def clear(self) -> None:
        """Forgets the pages, once they are freed."""
        self.depth, self.checkpoint, self.previous, self.slots, self.window = 0, [], [], [], {}
        self.stops = []

    def num_needed(self, num_blocks: int) -> int:
        """Returns the most pages that a request of `num_blocks` must hold at once from now on."""
        ahead = min(self._max_new_blocks, num_blocks - self.depth)
        in_window = num_blocks if self._is_public else 1 + self.shape.window_blocks + ahead
        return 2 * self.shape.state_pages + min(num_blocks, in_window) * self.shape.window_pages

    def window_at(self, depth: int) -> range:
        """Returns the blocks whose window pages a snapshot at `depth` has.

        A public prefix keeps them all, because a tenant's window may start anywhere in it.
        """
        if not self.shape.window_pages:
            return range(0)
        return range(0 if self._is_public else max(0, depth - self.shape.window_blocks), depth)

    def snapshot_hashes(self, hashes: Sequence[bytes], depth: int) -> list[bytes]:
        """Returns the hashes of a snapshot's pages: the window's, and then the state's."""
        count = self.shape.window_pages
        window = [
            each for i in self.window_at(depth) for each in page_hashes(hashes[i], b"window", count)
        ]
        return window + page_hashes(hashes[depth - 1], b"state", self.shape.state_pages)

    def num_pages_at(self, depth: int) -> int:
        """Returns the size of a snapshot at `depth`."""
        return len(self.window_at(depth)) * self.shape.window_pages + self.shape.state_pages

    def num_common_pages(self, depth: int, later: int) -> int:
        """Returns how many of a later snapshot's first pages a request at `depth` has already."""
        return max(0, depth - self.window_at(later).start) * self.shape.window_pages
