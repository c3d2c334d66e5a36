"""Lays weights out for the kernels in products.c, and hands products to them."""

import contextlib
import mmap
from array import array
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.backends.cpu.calls import Caller
from prefixgate_worker.model.backends.cpu.compiler import (
    address,
    compile_library,
    constant,
    function,
)

_TYPES = [torch.bfloat16, torch.float16, torch.float32]  # as products.c numbers them
_ROWS_AT_ONCE = 256  # of a matrix that is copied; a multiple of any strip
_REGION_BYTES = 1 << 28


class WeightMemory:
    """Matrices end to end in huge pages: a decode step reads them all, and small pages slow it."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (size := prod(shape) * dtype.itemsize) > len(self._rest):
            pages = mmap.mmap(-1, max(size, _REGION_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Not every system has them.
                pages.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(pages, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken.view(dtype).view(shape)


class PackedLinear:
    """float32 arithmetic on weights in their smallest exact type, as a decode step reads them."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, memory: WeightMemory, caller: Caller
    ) -> None:
        library, dtype = compile_library("products.c"), _smallest_type(weight)
        lanes, strip = constant(library, "lanes"), constant(library, "strip_outputs")
        self._outputs, self._inputs = outputs, inputs = weight.shape
        padded = outputs + -outputs % strip
        strips = memory.take((padded // strip, inputs, strip), dtype)
        if dtype == torch.bfloat16:
            by_output = strips.unflatten(2, (-1, lanes, 2)).permute(0, 2, 4, 3, 1)
        else:
            by_output = strips.unflatten(2, (-1, 2, lanes)).permute(0, 2, 3, 4, 1)
        targets = by_output.split(_ROWS_AT_ONCE // strip)
        for target, rows in zip(targets, weight.split(_ROWS_AT_ONCE), strict=True):
            target.copy_(F.pad(rows, (0, 0, 0, -len(rows) % strip)).view(target.shape))
        # In NumPy, whose indexing costs less. It has no bfloat16.
        self._by_output = by_output.view(torch.int16 if dtype.itemsize == 2 else dtype).numpy()
        self._dtype, self._bias = dtype, torch.zeros(padded)
        if bias is not None:
            self._bias[:outputs] = bias
        # Matrix in products.c.
        pointers = strips.data_ptr(), self._bias.data_ptr()
        self._matrix = array("q", [inputs, outputs, _TYPES.index(dtype), *pointers])
        self._multiply = function(library, "multiply")
        self._multiply_and_add = function(library, "multiply_and_add")
        self._caller = caller

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        x, (*rows, _) = x.contiguous(), x.shape
        source = address(x, (*rows, self._inputs))
        if add_to is None:
            out = self._caller.empty((*rows, self._outputs))
            kernel, target = self._multiply, out.data_ptr()
        else:
            out = add_to
            kernel, target = self._multiply_and_add, address(add_to, (*rows, self._outputs))
        self._caller.call(kernel, prod(rows), self._matrix.buffer_info()[0], source, target)
        return out

    def look_up(self, outputs: Tensor) -> Tensor:
        """The weights of those outputs, as embeddings."""
        rows = self._by_output[np.unravel_index(outputs.numpy(), self._by_output.shape[:-1])]
        return torch.from_numpy(rows).view(self._dtype).float()


def _smallest_type(weight: Tensor) -> torch.dtype:
    """Many float32 checkpoints were widened from one of the half types."""
    *halves, full = _TYPES
    if weight.dtype in halves:
        return weight.dtype
    parts = weight.split(_ROWS_AT_ONCE)
    fitting = (each for each in halves if all(part.to(each).eq(part).all() for part in parts))
    return next(fitting, full)
