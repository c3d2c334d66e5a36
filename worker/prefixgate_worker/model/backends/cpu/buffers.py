"""Recycles the memory of large activations, as torch does on CUDA but not on the CPU.

malloc may hand that memory back to the system after each layer, and the next layer then has a page
fault for every 4 KiB of it.
"""

import weakref

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MIN_RECYCLED_FLOATS = 1 << 17  # malloc is quicker for smaller ones, and seldom hands them back.


class Buffers:
    """Holds no more buffers than were ever in use at once."""

    def __init__(self) -> None:
        self._free: list[NDArray[np.float32]] = []

    def empty(self, rows: int, size: int) -> Tensor:
        """A float32 tensor whose memory is reused only when it and all its views are gone."""
        if rows * size < _MIN_RECYCLED_FLOATS:
            return torch.empty(rows, size, dtype=torch.float32)
        buffer = self._take(rows * size)
        lent = buffer[: rows * size].reshape(rows, size)
        weakref.finalize(lent, self._free.append, buffer)
        return torch.from_numpy(lent)

    def _take(self, count: int) -> NDArray[np.float32]:
        """The smallest free buffer that is large enough, or a new one in place of another."""
        fitting = [(len(each), i) for i, each in enumerate(self._free) if len(each) >= count]
        if fitting:
            return self._free.pop(min(fitting)[1])
        del self._free[:1]
        return torch.empty(count, dtype=torch.float32).numpy()
