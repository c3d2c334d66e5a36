"""Hands a step's attention to the kernel in attention.c."""

import ctypes
from array import array
from functools import cache
from itertools import chain

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cpu.buffers import Buffers
from prefixgate_worker.model.backends.cpu.compiler import address, compile_library, constant
from prefixgate_worker.model.backends.cpu.reads import plan_tasks
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads, Window


@cache
def _library(heads: Heads) -> ctypes.CDLL:
    library = compile_library(
        "attention.c", HEADS=heads.num_q, KV_HEADS=heads.num_kv, HEAD_SIZE=heads.size
    )
    pointer, number = ctypes.c_void_p, ctypes.c_float
    library.store_kv.argtypes = [pointer] * 4
    library.attend.argtypes = [*[pointer] * 5, number, number, pointer]
    return library


class CpuAttention:
    def __init__(self, memory: KVMemory, batch: Batch, buffers: Buffers) -> None:
        self._memory, self._batch, self._empty = memory, batch, buffers.empty
        self._steps: dict[tuple[Heads, Window | None], _Step] = {}

    def __call__(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> Tensor:
        step = self._step(layer)
        arguments = step.arguments(qkv, rotations, self._memory.layers[layer.kv_index])
        out = self._empty(step.out_shape)
        sinks = 0 if layer.sinks is None else address(layer.sinks, (layer.heads.num_q,))
        step.library.attend(*arguments, out.data_ptr(), layer.scale, layer.softcap or 0, sinks)
        return out

    def store(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> None:
        step = self._step(layer)
        step.library.store_kv(*step.arguments(qkv, rotations, self._memory.layers[layer.kv_index]))

    def _step(self, layer: AttentionLayer) -> "_Step":
        if (kind := (layer.heads, layer.window)) not in self._steps:
            self._steps[kind] = _Step(*kind, self._memory, self._batch)
        return self._steps[kind]


class _Step:
    """Step in attention.c, for the layers that have one shape and one window."""

    def __init__(self, heads: Heads, window: Window | None, memory: KVMemory, batch: Batch) -> None:
        self.library = _library(heads)
        rows, threads, size = len(batch.slots), torch.get_num_threads(), memory.block_size
        queries = constant(self.library, "task_queries")
        plan = plan_tasks(batch, size, heads.group_size, queries, threads / heads.num_kv, window)
        if not 0 <= min(plan.blocks) <= max(plan.blocks) < memory.num_blocks:
            raise IndexError(f"a block lies outside the KV memory of {memory.num_blocks} blocks")

        slots = memory.num_blocks * size
        self._kv_shape = 2, heads.num_kv, slots, heads.size
        self._qkv_shape = rows, heads.num_qkv, heads.size
        self._rotations_shape = rows, heads.size
        self.out_shape = rows, heads.num_q * heads.size
        self._parts = torch.empty(plan.first_parts[-1], heads.num_q, 2 + heads.size)
        starts = map(window.start, batch.positions) if window else [0] * rows
        by_row = starts, batch.positions, batch.slots, plan.first_parts
        lists = chain(*plan.tasks), plan.blocks, *by_row
        self._integers = [array("q", each) for each in lists]
        # It points into the two above, which must live as long.
        self._step = array("q", [rows, len(plan.tasks), slots, size, threads])
        self._step.extend(each.buffer_info()[0] for each in self._integers)
        self._step.append(address(self._parts, self._parts.shape))

    def arguments(self, qkv: Tensor, rotations: Tensor | None, kv: Tensor) -> tuple[int, ...]:
        return (
            self._step.buffer_info()[0],
            address(qkv, self._qkv_shape),
            0 if rotations is None else address(rotations, self._rotations_shape),
            address(kv, self._kv_shape),
        )
