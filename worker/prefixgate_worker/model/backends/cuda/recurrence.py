"""Launches the kernels for one step's convolutions and scans."""

from itertools import chain

import torch
import triton
from torch import Tensor

from prefixgate_worker.model.backends.cuda import recurrence_kernels as kernels
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.recurrent_layers import (
    NORM_EPS,
    TILE_COLUMNS,
    ConvLayer,
    ScanInputs,
    ScanLayer,
    with_whole_rows,
)
from prefixgate_worker.model.state_plan import check_inside, plan_states

_CONV_ROWS, _CONV_COLUMNS = 16, 64


class TritonRecurrence:
    """Reads and writes the states' pages in place, and never waits for the device."""

    def __init__(self, memory: KVMemory, batch: Batch) -> None:
        plan, planes = plan_states(batch, memory), memory.state_planes
        chunks, stops = [*chain(*plan.chunks)], [*chain(*plan.stops)]
        packed = torch.tensor([*chunks, *stops, *plan.pages], dtype=torch.int32).to(memory.device)
        self._step = packed, len(chunks), len(chunks) + len(stops), planes, *planes.shape
        self._memory, self._num_chunks, self._num_rows = memory, len(plan.chunks), len(batch.slots)

    def conv(self, layer: ConvLayer, x: Tensor) -> Tensor:
        check_inside(layer, self._memory)
        x = with_whole_rows(x, (self._num_rows, layer.channels))
        out = x.new_empty(x.shape)
        kernels.convolve[self._num_chunks, -(-layer.channels // _CONV_COLUMNS)](
            *(*self._step, layer.offset, out, layer.weight, layer.bias, x, x.stride(0)),
            CHANNELS=layer.channels,
            TAPS=len(layer.weight),
            DILATION=layer.dilation,
            HAS_SILU=layer.has_silu,
            HISTORY_PAD=triton.next_power_of_2(max(layer.history, 1)),
            ROWS=_CONV_ROWS,
            COLUMNS=_CONV_COLUMNS,
        )
        return out

    def scan(self, layer: ScanLayer, inputs: ScanInputs) -> Tensor:
        check_inside(layer, self._memory)
        heads, key_heads, key_size, value_size = layer.shape
        tensors = map(with_whole_rows, inputs, layer.input_shapes(self._num_rows))
        out = inputs.v.new_empty(inputs.v.shape)
        kernels.scan[self._num_chunks, heads, -(-value_size // TILE_COLUMNS)](
            *(*self._step, layer.offset, out, layer.rates, layer.skip, layer.scale, NORM_EPS),
            *chain(*((x, x.stride(0)) if x.numel() else (None, 0) for x in tensors)),
            HEADS=heads,
            KEY_HEADS=key_heads,
            KEY_SIZE=key_size,
            VALUE_SIZE=value_size,
            IS_DELTA=layer.is_delta,
            DECAYS_BY_KEY=layer.decays_by_key,
            NORMALIZES=layer.normalizes,
            KEY_PAD=triton.next_power_of_2(key_size),
            COLUMNS=TILE_COLUMNS,
            num_warps=min(max(key_size // 32, 1), 4),
        )
        return out
