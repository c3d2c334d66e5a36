"""Moves weights without holding them twice. One tensor can be a third of a model."""

import ctypes
import mmap

import torch
from torch import Tensor

_PIECE_BYTES = 1 << 25

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def moved(tensor: Tensor) -> Tensor:
    """Returns a contiguous copy of a CPU tensor, whose own numbers are lost."""
    copy = torch.empty_like(tensor, memory_format=torch.contiguous_format)
    rows = max(1, _PIECE_BYTES * len(tensor) // tensor.nbytes)
    for source, target in zip(tensor.split(rows), copy.split(rows), strict=True):
        target.copy_(source)
        discard(source)
    return copy


def discard(tensor: Tensor) -> None:
    """Hands a contiguous CPU tensor's whole pages back to the system."""
    start = tensor.data_ptr() + -tensor.data_ptr() % mmap.PAGESIZE
    size = (tensor.data_ptr() + tensor.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if tensor.is_contiguous() and size > 0:
        _libc.madvise(start, size, mmap.MADV_DONTNEED)


def trim() -> None:
    """Hands back what malloc has kept of the copies that were made on the way."""
    if hasattr(_libc, "malloc_trim"):  # Only glibc has it.
        _libc.malloc_trim(0)
