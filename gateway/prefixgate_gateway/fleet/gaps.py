"""Thins out the part of a chain that an earlier prompt had too, so that a lookup stays short.

Of `n` repeated hashes, about `2 * sqrt(n)` are sent. `Gaps` in cache.proto says what the index can
tell from them.
"""

from collections.abc import Sequence
from math import isqrt
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class Gaps(NamedTuple):
    """Each of a chain's first `number` items that are sent is `stride` items before the next."""

    number: int = 0
    stride: int = 1

    @classmethod
    def within(cls, num_repeated: int) -> "Gaps":
        """Returns gaps that end a stride early, as the index may not have the last items yet."""
        stride = isqrt(num_repeated)
        return cls(num_repeated // stride - 1, stride) if stride > 1 else cls()

    def thin(self, chain: Sequence[T], start: int = 0) -> list[T]:
        """Returns the items to send, of the chain that begins at `start`."""
        end = start + self.number * self.stride
        return [*chain[start : end : self.stride], *chain[end:]]

    def hide(self, match: int) -> bool:
        """Tells whether a match of this length is only an upper bound."""
        return 0 < match <= self.number * self.stride


NO_GAPS = Gaps()
