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
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.native.config import ModelConfig


@cache
def _library(heads: int, kv_heads: int, head_size: int) -> ctypes.CDLL:
    library = compile_library("attention.c", HEADS=heads, KV_HEADS=kv_heads, HEAD_SIZE=head_size)
    library.attend.argtypes = library.store_kv.argtypes = [ctypes.c_void_p] * 3
    return library


class CpuAttention:
    def __init__(
        self, config: ModelConfig, memory: KVMemory, batch: Batch, rotations: Tensor
    ) -> None:
        heads, kv_heads, head_size = config.num_heads, config.num_kv_heads, config.head_size
        self._library = library = _library(heads, kv_heads, head_size)
        rows, threads, size = len(batch.slots), torch.get_num_threads(), memory.block_size
        task_queries = constant(library, "task_queries")
        plan = plan_tasks(batch, size, config.group_size, task_queries, threads / kv_heads)
        if not 0 <= min(plan.blocks) <= max(plan.blocks) < memory.num_blocks:
            raise IndexError(
                f"a block lies outside the KV memory of {memory.num_blocks} blocks"
            )

        self._kv, self._qkv_shape = memory.kv, (rows, heads + 2 * kv_heads, head_size)
        self._layers = range(0, memory.kv.nbytes, memory.kv[0].nbytes)
        self._out = torch.empty(rows, heads * head_size)
        parts = torch.empty(plan.first_parts[-1], heads, 2 + head_size)
        lists = chain(*plan.tasks), plan.blocks, batch.positions, batch.slots, plan.first_parts
        self._integers = [array("q", each) for each in lists]
        self._floats = [rotations.contiguous(), parts, self._out]
        # Step in attention.c. It points into the two lists above, which must live as long.
        self._step = array("q", [rows, len(plan.tasks), memory.kv.shape[3], size, threads])
        self._step.extend(each.buffer_info()[0] for each in self._integers)
        self._step.extend(each.data_ptr() for each in self._floats)

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """The next call overwrites the result."""
        self._library.attend(*self._arguments(layer, qkv))
        return self._out

    def store(self, layer: int, qkv: Tensor) -> None:
        """Rotates the keys and stores the KV, and attends to nothing."""
        self._library.store_kv(*self._arguments(layer, qkv))

    def _arguments(self, layer: int, qkv: Tensor) -> tuple[int, int, int]:
        kv = self._kv.data_ptr() + self._layers[layer]
        return self._step.buffer_info()[0], address(qkv, *self._qkv_shape), kv
