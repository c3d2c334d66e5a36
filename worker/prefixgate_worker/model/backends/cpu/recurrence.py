"""Hands a step's convolutions and scans to the kernels in recurrence.c."""

import struct
from array import array
from itertools import chain

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cpu.calls import Caller
from prefixgate_worker.model.backends.cpu.compiler import address, compile_library, function
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.recurrent_layers import (
    NORM_EPS,
    TILE_COLUMNS,
    ConvLayer,
    RecurrentLayer,
    ScanInputs,
    ScanLayer,
    with_whole_rows,
)
from prefixgate_worker.model.state_plan import check_inside, plan_states

_CONV, _SCAN = struct.Struct("9q"), struct.Struct("10q2d10q")  # as in recurrence.c
_BY_HEAD, _BY_KEY, _BY_RATES = range(3)
# A task keeps its part of the state on its thread's stack.
_MAX_HISTORY, _MAX_KEY_SIZE = 128, 1024


class CpuRecurrence:
    def __init__(self, memory: KVMemory, batch: Batch, caller: Caller) -> None:
        library = compile_library("recurrence.c", TILE_COLUMNS=TILE_COLUMNS)
        self._convolve, self._scan = function(library, "convolve"), function(library, "scan")
        self._memory, self._caller, self._num_rows = memory, caller, len(batch.slots)
        plan, planes = plan_states(batch, memory), memory.state_planes
        lists = chain(*plan.chunks), chain(*plan.stops), plan.pages
        self._integers = [array("q", each) for each in lists]
        # Step in states.h. It points into the memory and the integers, which must live as long.
        self._step = array("q", [planes.data_ptr(), *planes.shape, len(plan.chunks)])
        self._step.extend(each.buffer_info()[0] for each in self._integers)

    def conv(self, layer: ConvLayer, x: Tensor) -> Tensor:
        if layer.history > _MAX_HISTORY:
            raise ValueError(f"the kernel cannot keep {layer.history} inputs of a convolution")
        taps, channels = layer.weight.shape
        x = with_whole_rows(x, (self._num_rows, channels))
        described = _CONV.pack(
            *(layer.offset, channels, taps, layer.dilation, layer.has_silu),
            *(address(layer.weight, (taps, channels)), _optional(layer.bias, (channels,))),
            *_rows(x),
        )
        return self._call(self._convolve, layer, described, channels)

    def scan(self, layer: ScanLayer, inputs: ScanInputs) -> Tensor:
        heads, _, key_size, value_size = layer.shape
        if key_size > _MAX_KEY_SIZE:
            raise ValueError(f"the kernel cannot scan keys of size {key_size}")
        tensors = [*map(with_whole_rows, inputs, layer.input_shapes(self._num_rows))]
        decay = _BY_KEY if layer.decays_by_key else _BY_HEAD if layer.rates is None else _BY_RATES
        described = _SCAN.pack(
            *(layer.offset, *layer.shape, decay, layer.is_delta, layer.normalizes),
            _optional(layer.rates, (heads, key_size, value_size)),
            *(_optional(layer.skip, (heads, value_size)), layer.scale, NORM_EPS),
            *chain(*map(_rows, tensors)),
        )
        out = self._call(self._scan, layer, described, heads * value_size)
        return out.view(-1, heads, value_size)

    def _call(self, kernel: int, layer: RecurrentLayer, described: bytes, width: int) -> Tensor:
        check_inside(layer, self._memory)
        out, fixed = self._caller.empty((self._num_rows, width)), array("q", described)
        step = self._step.buffer_info()[0]
        self._caller.call(kernel, self._num_rows, fixed.buffer_info()[0], 0, out.data_ptr(), step)
        return out


def _rows(x: Tensor) -> tuple[int, int]:
    """Rows in recurrence.c."""
    if x.dtype != torch.float32:
        raise ValueError(f"needs float32, not {x.dtype}")
    return x.data_ptr(), x.stride(0)


def _optional(tensor: Tensor | None, shape: tuple[int, ...]) -> int:
    return 0 if tensor is None else address(tensor, shape)
