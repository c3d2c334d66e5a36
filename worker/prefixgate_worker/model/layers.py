"""What a decoder's attention layers compute, as far as a backend and the KV memory must know."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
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


class Window(NamedTuple):
    """How far back a row sees."""

    size: int  # the most positions, its own included
    slides: bool = True  # Otherwise, as in Llama 4, windows start at the multiples of the size.

    def start(self, position: int) -> int:
        """The earliest position that the row at `position` sees."""
        return max(0, position + 1 - self.size) if self.slides else position - position % self.size


@dataclass(frozen=True, eq=False)
class AttentionLayer:
    kv_index: int  # Layers that share their keys and values have the same.
    heads: Heads
    scale: float  # of the scores
    window: Window | None = None
    softcap: float | None = None  # A score becomes softcap * tanh(score / softcap).
    sinks: Tensor | None = None  # float32 [heads]: a score that joins each softmax, with no value

    @classmethod
    def plain(cls, kv_index: int, heads: Heads, window: int | None = None) -> "AttentionLayer":
        return cls(kv_index, heads, heads.size**-0.5, Window(window) if window else None)

    def narrowed(self, size: int) -> "AttentionLayer":
        """With any window of that size, for a trial that is shorter than the real one."""
        return replace(self, window=self.window and self.window._replace(size=size))


def stored_heads(layers: Iterable[AttentionLayer]) -> dict[int, Heads]:
    """By `kv_index`, so with shared KV once."""
    return {layer.kv_index: layer.heads for layer in layers}
