"""Hands each layer the tensors that the layer before has done with.

New ones would cost a few percent of a step: torch's allocator runs with cold caches between two
kernels, and malloc may hand large ones back to the system, to be faulted in again.
"""

import sys

import torch
from torch import Tensor


class _Buffer:
    def __init__(self, rows: torch.Size, size: int) -> None:
        self.tensor = torch.empty(*rows, size, dtype=torch.float32)
        self._storage = self.tensor.untyped_storage()._cdata
        self._when_free = self._count_users()

    def is_free(self) -> bool:
        return self._count_users() == self._when_free

    def _count_users(self) -> int:
        """A view refers to the storage, and perhaps not to the tensor."""
        return sys.getrefcount(self.tensor) + torch._C._storage_Use_Count(self._storage)


class Buffers:
    """Keeps the tensors of one number of rows, and no more than were in use at once."""

    def __init__(self) -> None:
        self._num_rows = 0
        self._by_shape: dict[tuple[torch.Size, int], list[_Buffer]] = {}

    def empty(self, rows: torch.Size, size: int) -> Tensor:
        """A float32 tensor that is reused only when it and all its views are gone."""
        if (buffers := self._by_shape.get((rows, size))) is None:
            if rows.numel() != self._num_rows:
                self._num_rows, self._by_shape = rows.numel(), {}
            buffers = self._by_shape[rows, size] = []
        for buffer in buffers:
            if buffer.is_free():
                return buffer.tensor
        buffers.append(buffer := _Buffer(rows, size))
        return buffer.tensor
