"""Hands norms and the MLP's gate to the kernels in rowwise.c."""

import struct
from array import array
from math import prod

from torch import Tensor

from prefixgate_worker.model.backends.cpu.calls import Caller
from prefixgate_worker.model.backends.cpu.compiler import address, compile_library, function


class RmsNorm:
    """`weights` is [size], or [heads, size] for the first heads of each row."""

    def __init__(self, weights: Tensor, eps: float, caller: Caller) -> None:
        self._weights, self._size = weights.float().contiguous(), weights.shape[-1]
        self._eps, self._caller = eps, caller
        self._kernel = function(compile_library("rowwise.c"), "rms_norm")
        self._norms: dict[int, array[int]] = {}  # Norm in rowwise.c, by the width of a row

    def __call__(self, x: Tensor) -> Tensor:
        x, (*rows, _), size = x.contiguous(), x.shape, self._size
        out = self._caller.empty((*rows, size))
        source = address(x, (*rows, size))
        self._caller.call(self._kernel, prod(rows), self._norm(size), source, out.data_ptr())
        return out

    def in_place(self, heads: Tensor) -> None:
        rows, count = len(heads), max(heads.shape[1], len(self._weights))
        x = address(heads, (rows, count, self._size))
        self._caller.call(self._kernel, rows, self._norm(count * self._size), x, x)

    def _norm(self, width: int) -> int:
        if width not in self._norms:
            count, weights = self._weights.numel() // self._size, self._weights.data_ptr()
            fields = struct.pack("4qd", width, count, self._size, weights, self._eps)
            self._norms[width] = array("q", fields)
        return self._norms[width].buffer_info()[0]


class SiluGate:
    def __init__(self, caller: Caller) -> None:
        self._caller, self._kernel = caller, function(compile_library("rowwise.c"), "silu_gate")

    def __call__(self, gate_up: Tensor) -> Tensor:
        gate_up, (*rows, both) = gate_up.contiguous(), gate_up.shape
        size = both // 2
        out = self._caller.empty((*rows, size))
        source = address(gate_up, (*rows, 2 * size))
        self._caller.call(self._kernel, prod(rows), size, source, out.data_ptr())
        return out
