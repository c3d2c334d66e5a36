"""Hands a step's attention to the kernel in attention.c."""

import struct
from array import array
from itertools import chain
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cpu.calls import Caller
from prefixgate_worker.model.backends.cpu.compiler import address, compile_library, function
from prefixgate_worker.model.backends.cpu.reads import SEGMENT, TASK_QUERIES, plan_tasks
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads, Window

KV_DTYPES = (torch.float32, torch.float16)
_PARTS_FLOATS = 1 << 20  # Longer contexts are taken in waves.

# Layer in attention.h. A recording points to these, so they live as long as their KV memory.
_layers: WeakKeyDictionary[KVMemory, dict[AttentionLayer, "array[int]"]] = WeakKeyDictionary()


class CpuAttention:
    def __init__(self, memory: KVMemory, batch: Batch, caller: Caller) -> None:
        self.memory, self.num_rows = memory, len(batch.slots)
        self._batch, self._caller = batch, caller
        self._layers = _layers.setdefault(memory, {})
        self._steps: dict[tuple[Heads, Window | None], Step] = {}

    def __call__(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> Tensor:
        out = self._caller.empty((self.num_rows, layer.heads.num_q * layer.heads.size))
        self._call(self.step(layer).attend, layer, qkv, rotations, out.data_ptr())
        return out

    def store(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> None:
        self._call(self.step(layer).store, layer, qkv, rotations, 0)

    def step(self, layer: AttentionLayer) -> "Step":
        if (kind := (layer.heads, layer.window)) not in self._steps:
            self._steps[kind] = Step(layer, self.memory, self._batch)
        return self._steps[kind]

    def kinds(self) -> list[AttentionLayer]:
        """A layer for each `step` so far."""
        return [step.layer for step in self._steps.values()]

    def _call(
        self, kernel: int, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None, out: int
    ) -> None:
        if layer not in self._layers:
            self._layers[layer] = _describe(layer, self.memory)
        rows, heads, fixed = self.num_rows, layer.heads, self._layers[layer].buffer_info()[0]
        x = address(qkv, (rows, heads.num_qkv, heads.size))
        turns = 0 if rotations is None else address(rotations, (rows, heads.size))
        self._caller.call(kernel, rows, fixed, x, out, self.step(layer).address, turns)


class Step:
    """Step in attention.h, for the layers that have one's shape and window."""

    def __init__(self, layer: AttentionLayer, memory: KVMemory, batch: Batch) -> None:
        self.layer, heads, window = layer, layer.heads, layer.window
        self.attend, self.store = _kernels(heads, memory.dtype)
        rows, part_floats = len(batch.slots), heads.num_q * (2 + heads.size)
        most_segments = max(1, _PARTS_FLOATS // (rows * part_floats))
        plan = plan_tasks(batch, memory.block_size, heads.group_size, most_segments, window)
        if not 0 <= min(plan.blocks) <= max(plan.blocks) < memory.num_blocks:
            raise IndexError(f"a block lies outside the KV memory of {memory.num_blocks} blocks")

        self._parts = torch.empty(rows, 1 + plan.wave_segments, part_floats)
        starts = map(window.start, batch.positions) if window else [0] * rows
        by_row = starts, batch.positions, batch.slots
        lists = chain(*plan.tasks), plan.first_tasks, plan.blocks, *by_row
        self._integers = [array("q", each) for each in lists]
        # It points into the two above, which must live as long.
        self._step = array("q", [memory.num_blocks * memory.block_size, memory.block_size])
        self._step.extend([len(plan.first_tasks) - 1, plan.wave_segments, self._parts.data_ptr()])
        self._step.extend(each.buffer_info()[0] for each in self._integers)
        self.address = self._step.buffer_info()[0]


def _kernels(heads: Heads, dtype: torch.dtype) -> tuple[int, int]:
    if dtype not in KV_DTYPES:
        raise ValueError(f"the kernels cannot keep KV in {dtype}")
    library = compile_library(
        "attention.c",
        HEADS=heads.num_q,
        KV_HEADS=heads.num_kv,
        HEAD_SIZE=heads.size,
        KV_BYTES=dtype.itemsize,
        SEGMENT=SEGMENT,
        TASK_QUERIES=TASK_QUERIES,
    )
    return function(library, "attend"), function(library, "store_kv")


def _describe(layer: AttentionLayer, memory: KVMemory) -> "array[int]":
    heads, kv = layer.heads, memory.layers[layer.kv_index]
    if (kv.shape[1], kv.shape[3]) != (heads.num_kv, heads.size):
        raise ValueError(f"the KV memory holds {kv.shape}, which is not for {heads}")
    sinks = 0 if layer.sinks is None else address(layer.sinks, (heads.num_q,))
    return array("q", struct.pack("2q2d", kv.data_ptr(), sinks, layer.scale, layer.softcap or 0))
