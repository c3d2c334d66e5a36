"""What a decoder's attention layers compute, as far as a backend and the KV memory must know."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Heads(NamedTuple):
    """The shape of a layer's attention."""

    num_q: int
    num_kv: int
    size: int

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_q // self.num_kv

    @property
    def num_qkv(self) -> int:
        return self.num_q + 2 * self.num_kv


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    kv_index: int  # Layers that share their keys and values have the same.
    heads: Heads
    scale: float  # of the scores
    window: int | None = None  # the most positions that a row sees, its own included
    softcap: float | None = None  # A score becomes softcap * tanh(score / softcap).
    sinks: Tensor | None = None  # float32 [heads]: a score that joins each softmax, with no value

    @classmethod
    def plain(cls, kv_index: int, heads: Heads, window: int | None = None) -> "AttentionLayer":
        return cls(kv_index, heads, heads.size**-0.5, window)


def first_seen(position: int, window: int | None) -> int:
    """The earliest position that the row at `position` attends to."""
    return 0 if window is None else max(0, position + 1 - window)


def stored_heads(layers: Iterable[AttentionLayer]) -> dict[int, Heads]:
    """By `kv_index`, so with shared KV once."""
    return {layer.kv_index: layer.heads for layer in layers}
