"""What a decoder's convolutions and scans compute, and where each lies in the recurrent state."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

TILE_COLUMNS = 32  # of a scan's matrix, which lie together in the state
NORM_EPS = 1e-6


@dataclass(frozen=True, eq=False)
class ConvLayer:
    """A causal convolution of each channel. Its state is its last inputs: [history, channels]."""

    offset: int  # in the state
    weight: Tensor  # float32 [taps, channels]; the last tap is for the row's own input
    bias: Tensor | None = None  # float32 [channels]
    dilation: int = 1
    has_silu: bool = False

    @property
    def channels(self) -> int:
        return self.weight.shape[1]

    @property
    def history(self) -> int:
        return (len(self.weight) - 1) * self.dilation

    @property
    def state_floats(self) -> int:
        return self.history * self.channels

    @property
    def kind(self) -> object:
        """Equal for layers that take the same path through a kernel."""
        return self.weight.shape, self.bias is None, self.dilation, self.has_silu


class ScanShape(NamedTuple):
    num_heads: int
    num_key_heads: int  # Consecutive heads share their queries and keys.
    key_size: int
    value_size: int


@dataclass(frozen=True, eq=False)
class ScanLayer:
    """A linear recurrence. Each head has a matrix S of [key_size, value_size], and for each token:

        S *= exp(log_decay)
        S += outer(k, beta * (v - k @ S if is_delta else v))
        out = q @ S + skip * v

    The state has each head's S in turn, cut into tiles of [key_size, TILE_COLUMNS or the rest].
    """

    offset: int  # in the state
    shape: ScanShape
    is_delta: bool = False  # as in gated delta networks and Kimi; Mamba only adds
    decays_by_key: bool = False  # Each row of S has its own decay, as in Kimi.
    # float32 [heads, key_size, value_size]. With these, as in Mamba 1, each value has its own beta,
    # and log_decay is rates * beta.
    rates: Tensor | None = None
    skip: Tensor | None = None  # float32 [heads, value_size]
    normalizes: bool = False  # Queries and keys are first divided by sqrt(x @ x + NORM_EPS).
    scale: float = 1.0  # of the queries

    @property
    def state_floats(self) -> int:
        return self.shape.num_heads * self.shape.key_size * self.shape.value_size

    @property
    def kind(self) -> object:
        """Equal for layers that take the same path through a kernel."""
        tensors = self.rates is None, self.skip is None
        return self.shape, self.is_delta, self.decays_by_key, self.normalizes, tensors

    def input_shapes(self, rows: int) -> list[tuple[int, ...]]:
        """Returns the shape of each of `ScanInputs`."""
        heads, key_heads, key_size, value_size = self.shape
        keys, values = (rows, key_heads, key_size), (rows, heads, value_size)
        if self.rates is not None:
            return [keys, keys, values, (rows, heads, 0), values]
        decays = rows, heads, key_size if self.decays_by_key else 1
        return [keys, keys, values, decays, (rows, heads, 1)]


class ScanInputs(NamedTuple):
    """Each is [rows, heads or key heads, size], with any strides."""

    q: Tensor
    k: Tensor
    v: Tensor
    log_decay: Tensor  # of size 1 or key_size; of size 0 if the layer has rates
    beta: Tensor  # of size 1; of value_size if the layer has rates


RecurrentLayer = ConvLayer | ScanLayer


def total_floats(layers: Iterable[RecurrentLayer]) -> int:
    return max((layer.offset + layer.state_floats for layer in layers), default=0)


def with_whole_rows(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Copies an input unless each row is contiguous. A kernel takes any stride between rows."""
    if x.shape != shape:
        raise ValueError(f"needs an input of {shape}, not {tuple(x.shape)}")
    return x if x.stride()[1:] == (*shape[2:], 1) else x.contiguous()
