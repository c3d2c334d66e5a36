"""Hands a step's attention to the kernel in attention.c."""

import ctypes
from array import array
from functools import cache
from itertools import chain

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cpu.compiler import address, compile_library, constant
from prefixgate_worker.model.backends.cpu.reads import plan_tasks
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import Heads, KVMemory


@cache
def _library(heads: Heads) -> ctypes.CDLL:
    library = compile_library(
        "attention.c", HEADS=heads.num_q, KV_HEADS=heads.num_kv, HEAD_SIZE=heads.size
    )
    library.attend.argtypes = library.store_kv.argtypes = [ctypes.c_void_p] * 4
    return library


class CpuAttention:
    def __init__(self, heads: Heads, memory: KVMemory, batch: Batch) -> None:
        self._library = library = _library(heads)
        rows, threads, size = len(batch.slots), torch.get_num_threads(), memory.block_size
        task_queries = constant(library, "task_queries")
        plan = plan_tasks(batch, size, heads.group_size, task_queries, threads / heads.num_kv)
        if not 0 <= min(plan.blocks) <= max(plan.blocks) < memory.num_blocks:
            raise IndexError(f"a block lies outside the KV memory of {memory.num_blocks} blocks")

        self._kv = kv = memory.kv  # It must live as long as the addresses of its layers.
        first = address(kv, (len(kv), 2, heads.num_kv, memory.num_blocks * size, heads.size))
        self._layers = range(first, first + kv.nbytes, kv.nbytes // len(kv))
        self._qkv_shape = rows, heads.num_qkv, heads.size
        self._rotations_shape = rows, heads.size
        self._out = kv.new_empty(rows, heads.num_q * heads.size)
        self._parts = kv.new_empty(plan.first_parts[-1], heads.num_q, 2 + heads.size)
        lists = chain(*plan.tasks), plan.blocks, batch.positions, batch.slots, plan.first_parts
        self._integers = [array("q", each) for each in lists]
        # Step in attention.c. It points into the three above, which must live as long.
        self._step = array("q", [rows, len(plan.tasks), kv.shape[3], size, threads])
        self._step.extend(each.buffer_info()[0] for each in self._integers)
        self._step.extend([self._parts.data_ptr(), self._out.data_ptr()])

    def __call__(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        self._library.attend(*self._arguments(layer, qkv, rotations))
        return self._out

    def store(self, layer: int, qkv: Tensor, rotations: Tensor) -> None:
        self._library.store_kv(*self._arguments(layer, qkv, rotations))

    def _arguments(self, layer: int, qkv: Tensor, rotations: Tensor) -> tuple[int, int, int, int]:
        return (
            self._step.buffer_info()[0],
            address(qkv, self._qkv_shape),
            address(rotations, self._rotations_shape),
            self._layers[layer],
        )
