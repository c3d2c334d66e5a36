"""Hands each layer the tensors that the layer before has done with.

New ones would cost a few percent of a step: torch's allocator runs with cold caches between two
kernels, and malloc may hand large ones back to the system, to be faulted in again.
"""

import math
import sys

import torch
from torch import Tensor


class _Buffer:
    def __init__(self, shape: tuple[int, ...]) -> None:
        self.tensor = torch.empty(shape, dtype=torch.float32)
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
        self._by_shape: dict[tuple[int, ...], list[_Buffer]] = {}

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        """A float32 tensor that is reused only when it and all its views are gone."""
        if (buffers := self._by_shape.get(shape)) is None:
            if (num_rows := math.prod(shape[:-1])) != self._num_rows:
                self._num_rows, self._by_shape = num_rows, {}
            buffers = self._by_shape[shape] = []
        for buffer in buffers:
            if buffer.is_free():
                return buffer.tensor
        buffers.append(buffer := _Buffer(shape))
        return buffer.tensor
