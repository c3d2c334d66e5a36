"""What a decoder and a backend know of each other.

A decoder is written once, over six operations: linear, norm, gate, attention, conv and scan. A
backend supplies them for one kind of device. Activations have a row for each of a step's tokens;
linear, norm and gate take the rows in any number of leading dimensions.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer
from prefixgate_worker.model.recurrent_layers import ConvLayer, ScanInputs, ScanLayer

Norm = Callable[[Tensor], Tensor]  # [rows, size] -> [rows, size]
HeadNorm = Callable[[Tensor], object]  # changes [rows, heads, head_size] in place
Lookup = Callable[[Tensor], Tensor]  # token ids -> [rows, size], in the type of the activations
# A step's forward pass. It returns the decoder's output for the batch's sampled rows, which
# the next call may overwrite.
Forward = Callable[[Batch], Tensor]


class Linear(Protocol):
    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs]: a new tensor, or `add_to` with the product added."""


class Attention(Protocol):
    """One step's attention, which knows the rows' positions and blocks.

    `qkv` is [rows, heads + 2 * kv_heads, head_size], and may be overwritten. `rotations` is float32
    [rows, head_size]: a cosine and a sine for each adjacent pair of a query's or key's dimensions.
    It is None if they are rotated already.
    """

    def __call__(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> Tensor:
        """Stores the KV, and attends each row to all that it sees: [rows, heads * head_size]."""

    def store(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> None:
        """Only rotates the queries and keys, and writes the keys and values to their slots."""


class Recurrence(Protocol):
    """One step's convolutions and scans, which know the rows' chunks and their states' pages.

    Each call takes every chunk on from its source, and writes the layer's part of the state at each
    of the chunk's stops. The arithmetic and the state are float32.
    """

    def conv(self, layer: ConvLayer, x: Tensor) -> Tensor:
        """[rows, channels], with any strides -> [rows, channels]"""

    def scan(self, layer: ScanLayer, inputs: ScanInputs) -> Tensor:
        """Returns [rows, heads, value_size], in the type of the values."""


# Layers that change their input in place: it, the rotations, and the step's attention.
Stack = Callable[[Tensor, Tensor, Attention], None]


class Decoder(Protocol):
    @property
    def layers(self) -> Sequence[AttentionLayer]: ...

    @property
    def state_floats(self) -> int:
        """The size of a request's recurrent state, which is 0 for most models."""

    @property
    def joins_chunks(self) -> bool:
        """Whether one forward pass can take the rows of several chunks."""

    @property
    def is_static(self) -> bool:
        """Whether a CUDA graph can hold it: one shape of heads, and no branch on the tokens.

        A graph has one block table, so such a decoder's windows keep all of their KV.
        """

    @property
    def context_tokens(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def refused_ids(self) -> Sequence[int]:
        """Tokens that `forward` would not treat as transformers does."""

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attention: Attention,
        wanted: list[int] | None,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        """Stores every row's KV. Returns what `logits` takes, for the wanted rows or for all.

        `recurrence` is needed if the decoder has a recurrent state.
        """

    def logits(self, x: Tensor) -> Tensor: ...


class Backend(Protocol):
    name: str
    dtype: torch.dtype  # of activations; the KV memory may have another
    device: torch.device
    # Whether a row's bits depend only on its own inputs and context: not on the other rows, on
    # where its context was cut into steps, or on the number of threads.
    is_exact: bool

    @property
    def rounding(self) -> str:
        """What those bits depend on in this machine."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The product with `weight`, [outputs, inputs], in whichever type it was stored."""

    def tied(self, weight: Tensor, bias: Tensor | None) -> tuple[Lookup, Linear]:
        """Embeddings that are also the last product's weights, held once where that is possible."""

    def norm(self, weight: Tensor, eps: float) -> Norm:
        """RMSNorm."""

    def head_norm(self, scales: Tensor, eps: float) -> HeadNorm:
        """RMSNorm of each row's first heads, with weights for each: [those heads, head_size]."""

    def gate(self, gate_up: Tensor) -> Tensor:
        """SwiGLU: the SiLU of each row's first half, times its second half."""

    def attention(self, memory: KVMemory, batch: Batch) -> Attention: ...

    def recurrence(self, memory: KVMemory, batch: Batch) -> Recurrence: ...

    def stack(self, layers: Stack) -> Stack:
        """Returns what does the same, perhaps faster.

        `layers` may use only this backend's operations and views, and the same ones in each step.
        """

    def prepare(self, decoder: Decoder, memory: KVMemory) -> Forward:
        """Returns what hands each batch to `decoder.forward`."""
