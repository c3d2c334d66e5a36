"""Works out from vLLM's events at which cached blocks it can resume.

vLLM keeps each kind of layer in cache groups of its own. A full-attention group has every block of
a prefix, and the mirror follows that group. To resume at a block, vLLM also needs the last window
of each sliding-window group, and the state of each Mamba group. It keeps those only here and there.

vLLM names a block of any size by the hash of the prefix that ends with it. So the blocks of two
groups that end at the same token have the same hash.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from prefixgate_worker.policy.blocks import Block
from prefixgate_worker.vllm.mirror import Mirror
from prefixgate_worker.vllm.stock.events import Event, TheirHash


@dataclass(slots=True)
class _Part:
    """A group's block, which is one of the parts of a block of the mirror."""

    end: TheirHash  # the hash of the last part
    bit: int  # 1 for the last part, 2 for the part before it, and so on
    copies: int = 1


@dataclass
class Group:
    """One of vLLM's cache groups, other than the one that the mirror follows."""

    block_size: int
    needed_tokens: float  # how far back from a block's end the group must have all of its blocks
    parts: dict[TheirHash, _Part] = field(default_factory=dict)
    present: dict[TheirHash, int] = field(default_factory=dict)  # the parts' bits, by their `end`

    @classmethod
    def of(cls, event: Event) -> "Group":
        if event.kv_cache_spec_kind == "mamba":
            return cls(event.block_size, 1)
        window = event.kv_cache_spec_sliding_window
        return cls(event.block_size, window - 1 if window else math.inf)

    def num_trailing_tokens(self, end: TheirHash) -> int:
        """Returns how many tokens before `end` the group has without a gap, within one block."""
        bits = self.present.get(end, 0)
        return ((bits ^ (bits + 1)).bit_length() - 1) * self.block_size


@dataclass(slots=True, eq=False)
class _Boundary:
    """The end of a block of the mirror."""

    block: Block
    hash: TheirHash
    # How many more tokens every group must have after it before vLLM can resume. 0 is resumable.
    lacking_tokens: float = math.inf


class Resumption:
    """Marks the mirror's blocks as resumable or not. Call `mark_changed` after each step."""

    def __init__(self, mirror: Mirror, block_size: int, groups: dict[int | None, Group]) -> None:
        self.groups = groups  # by vLLM's index
        self._mirror = mirror
        self._block_size = block_size
        self._by_hash: dict[TheirHash, _Boundary] = {}
        self._by_block: dict[Block, _Boundary] = {}
        self._changed: dict[TheirHash, None] = {}

    def block_added(self, block: Block, end: TheirHash) -> None:
        if self.groups:
            self.block_removed(end)
            self._by_hash[end] = self._by_block[block] = _Boundary(block, end)
            self._changed[end] = None

    def block_removed(self, end: TheirHash) -> None:
        if boundary := self._by_hash.pop(end, None):
            self._by_block.pop(boundary.block, None)

    def stored(self, event: Event) -> None:
        """Notes a group's new blocks. The mirror must already have the same step's blocks."""
        group, hashes = self.groups[event.group_idx], event.block_hashes
        if is_report := event.may_be_a_report and event.is_whole:
            # A report lists the whole prefix, of which vLLM may have only what it needed.
            num_needed = min(group.needed_tokens / group.block_size, len(hashes))
            hashes = hashes[len(hashes) - math.ceil(num_needed) :]
        # An event leaves out the blocks that vLLM does not keep, so it gives no positions. But each
        # stretch that vLLM keeps ends where a block of the mirror does.
        parts, last_bit = [], 1 << (self._block_size // group.block_size - 1)
        end, bit = None, 0
        for their_hash in reversed(hashes):
            if their_hash in self._by_hash:
                end, bit = their_hash, 1
            elif end is not None and bit < last_bit:
                bit <<= 1
            else:
                continue
            parts.append((their_hash, _Part(end, bit)))
        for their_hash, part in reversed(parts):
            if known := group.parts.get(their_hash):
                known.copies += not is_report
            else:
                group.parts[their_hash] = part
                group.present[part.end] = group.present.get(part.end, 0) | part.bit
                self._changed[part.end] = None

    def removed(self, event: Event) -> None:
        group = self.groups[event.group_idx]
        for their_hash in event.block_hashes:
            if not (part := group.parts.get(their_hash)):
                continue
            part.copies -= 1
            if not part.copies:
                del group.parts[their_hash]
                if bits := group.present.pop(part.end, 0) & ~part.bit:
                    group.present[part.end] = bits
                self._changed[part.end] = None

    def mark_changed(self) -> None:
        """Marks the blocks that the events since the last call have affected."""
        pending = _known(map(self._by_hash.get, reversed(self._changed)))
        self._changed.clear()
        while pending:
            boundary = pending.pop()
            if boundary.block.hash and (now := self._lacking(boundary)) != boundary.lacking_tokens:
                boundary.lacking_tokens = now
                self._mirror.mark(boundary.block, not now)
                pending += _known(map(self._by_block.get, boundary.block.children))

    def clear(self) -> None:
        self._by_hash, self._by_block, self._changed = {}, {}, {}
        for group in self.groups.values():
            group.parts, group.present = {}, {}

    def _lacking(self, boundary: _Boundary) -> float:
        lacking = 0.0
        if parent := boundary.block.parent:
            above = self._by_block.get(parent)
            lacking = max(0, above.lacking_tokens - self._block_size) if above else math.inf
        for group in self.groups.values():
            if (num_tokens := group.num_trailing_tokens(boundary.hash)) < self._block_size:
                lacking = max(lacking, group.needed_tokens - num_tokens)
        return lacking


def _known(boundaries: Iterable[_Boundary | None]) -> list[_Boundary]:
    return [each for each in boundaries if each]
