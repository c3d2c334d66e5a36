"""What a decoder and a backend know of each other.

A decoder is written once, over four operations: linear, norm, gate and attention. A backend
supplies them for one kind of device. Activations have a row for each of a step's tokens.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import Heads, KVMemory

Norm = Callable[[Tensor], Tensor]  # [rows, size] -> [rows, size]
# A step's forward pass. It returns the last layer's output for the batch's sampled rows, which
# the next call may overwrite.
Forward = Callable[[Batch], Tensor]


class Linear(Protocol):
    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[rows, inputs] -> [rows, outputs]: a new tensor, or `add_to` with the product added."""


class Attention(Protocol):
    """One step's attention, which knows the rows' positions and blocks.

    `qkv` is [rows, heads + 2 * kv_heads, head_size], and may be overwritten. `rotations` is float32
    [rows, head_size]: a cosine and a sine for each adjacent pair of a query's or key's dimensions.
    """

    def __call__(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        """Stores the KV, and attends each row to all up to its position.

        The result is [rows, heads * head_size], and the next call may overwrite it.
        """

    def store(self, layer: int, qkv: Tensor, rotations: Tensor) -> None:
        """Only rotates the queries and keys, and writes the keys and values to their slots."""


class Decoder(Protocol):
    @property
    def heads(self) -> Heads: ...

    @property
    def context_tokens(self) -> int: ...

    @property
    def vocab_size(self) -> int: ...

    def forward(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, wanted: list[int] | None
    ) -> Tensor:
        """Stores every row's KV. Returns the last layer's output for the wanted rows, or all."""

    def logits(self, x: Tensor) -> Tensor: ...


class Backend(Protocol):
    name: str
    dtype: torch.dtype  # of activations and KV
    device: torch.device

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The product with `weight`, [outputs, inputs], in whichever type it was stored."""

    def norm(self, weight: Tensor, eps: float) -> Norm:
        """RMSNorm."""

    def gate(self, gate_up: Tensor) -> Tensor:
        """SwiGLU: the SiLU of each row's first half, times its second half."""

    def attention(self, heads: Heads, memory: KVMemory, batch: Batch) -> Attention: ...

    def prepare(self, decoder: Decoder, memory: KVMemory) -> Forward:
        """Returns what hands each batch to `decoder.forward`."""
