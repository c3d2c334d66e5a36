"""Hands products, norms and the MLP's gate to the kernels in dense.c."""

import ctypes
from array import array
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.backends.cpu.compiler import address, compile_library, constant


@cache
def _library() -> ctypes.CDLL:
    library, size, pointer = compile_library("dense.c"), ctypes.c_int64, ctypes.c_void_p
    library.multiply.argtypes = [size, size, pointer, pointer, pointer, ctypes.c_bool]
    library.rms_norm.argtypes = [size, size, size, pointer, pointer, pointer, ctypes.c_float]
    library.silu_gate.argtypes = [size, size, size, pointer, pointer]
    return library


class PackedLinear:
    """float32 arithmetic on weights held as bfloat16, which halves what a decode step reads."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        lanes, width = constant(_library(), "lanes"), constant(_library(), "panel_outputs")
        self._outputs, self._inputs = outputs, inputs = weight.shape
        pairs = width // (2 * lanes)
        panels = torch.empty(-(-outputs // width), inputs, pairs, lanes, 2, dtype=torch.bfloat16)
        for panel, rows in zip(panels, weight.split(width), strict=True):
            rows = F.pad(rows, (0, 0, 0, width - len(rows)))
            panel.copy_(rows.view(pairs, 2, lanes, inputs).permute(3, 0, 2, 1))
        bias = F.pad(torch.zeros(outputs) if bias is None else bias.float(), (0, -outputs % width))
        self._tensors = panels, bias
        # Matrix in dense.c.
        self._matrix = array("q", [inputs, outputs, *(each.data_ptr() for each in self._tensors)])

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty((len(x), self._outputs))
        self.into(out, x.contiguous(), add=False)
        return out

    def into(self, out: Tensor, x: Tensor, *, add: bool) -> None:
        rows, matrix = x.shape[0], self._matrix.buffer_info()[0]
        pointers = matrix, address(x, rows, self._inputs), address(out, rows, self._outputs)
        _library().multiply(torch.get_num_threads(), rows, *pointers, add)


def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    rows, size = x.shape
    pointers = address(x, rows, size), address(weight, size), address(out, rows, size)
    _library().rms_norm(torch.get_num_threads(), rows, size, *pointers, eps)


def silu_gate(out: Tensor, gate_up: Tensor) -> None:
    rows, size = out.shape
    pointers = address(gate_up, rows, 2 * size), address(out, rows, size)
    _library().silu_gate(torch.get_num_threads(), rows, size, *pointers)
