"""Hands products, norms and the MLP's gate to the kernels in dense.c."""

import ctypes
from array import array
from functools import cache
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.backends.cpu.buffers import Buffers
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

    def __init__(self, weight: Tensor, bias: Tensor | None, buffers: Buffers) -> None:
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
        self._multiply, self._empty = _library().multiply, buffers.empty

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        x, (*rows, _) = x.contiguous(), x.shape
        source = address(x, (*rows, self._inputs))
        if add_to is None:
            out = self._empty((*rows, self._outputs))
            target = out.data_ptr()
        else:
            out, target = add_to, address(add_to, (*rows, self._outputs))
        matrix = self._matrix.buffer_info()[0]
        self._multiply(torch.get_num_threads(), prod(rows), matrix, source, target, out is add_to)
        return out

    def look_up(self, outputs: Tensor) -> Tensor:
        """The weights of those outputs, as embeddings."""
        # In NumPy, whose indexing costs less. It has no bfloat16.
        panels = self._tensors[0].view(torch.int16).numpy()
        *_, pairs, lanes, _ = panels.shape
        panel, pair, half, lane = np.unravel_index(outputs.numpy(), (len(panels), pairs, 2, lanes))
        return torch.from_numpy(panels[panel, :, pair, lane, half]).view(torch.bfloat16).float()


class RmsNorm:
    def __init__(self, weight: Tensor, eps: float, buffers: Buffers) -> None:
        self._weight, self._size, self._eps = weight.float().contiguous(), len(weight), eps
        self._address = address(self._weight, (self._size,))
        self._normalize, self._empty = _library().rms_norm, buffers.empty

    def __call__(self, x: Tensor) -> Tensor:
        x, (*rows, _), size = x.contiguous(), x.shape, self._size
        out = self._empty((*rows, size))
        pointers = address(x, (*rows, size)), self._address, out.data_ptr()
        self._normalize(torch.get_num_threads(), prod(rows), size, *pointers, self._eps)
        return out


def silu_gate(gate_up: Tensor, buffers: Buffers) -> Tensor:
    gate_up, (*rows, both) = gate_up.contiguous(), gate_up.shape
    size = both // 2
    out = buffers.empty((*rows, size))
    pointers = address(gate_up, (*rows, 2 * size)), out.data_ptr()
    _library().silu_gate(torch.get_num_threads(), prod(rows), size, *pointers)
    return out
