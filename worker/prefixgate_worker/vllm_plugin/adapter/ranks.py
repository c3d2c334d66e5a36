"""Reaches each rank's KV tensors through vLLM's executor."""

from concurrent.futures import Future
from itertools import chain
from typing import Any

import torch
from vllm.platforms import current_platform

from prefixgate_worker.vllm_plugin.adapter.pool import FIRST_ID
from prefixgate_worker.vllm_plugin.memory import Memory


class ExecutorRanks:
    def __init__(self, executor: Any) -> None:
        self._executor = executor

    def call(self, method: str, *arguments: object) -> Future[list[Any]]:
        rpc = self._executor.collective_rpc
        return rpc(_in_rank, args=(method, *arguments), non_block=True)  # type: ignore[no-any-return]


_memories: dict[int, Memory] = {}  # by rank; a process has one


@torch.inference_mode()
def _in_rank(worker: Any, method: str, *arguments: object) -> object:
    if worker.rank not in _memories:
        _memories[worker.rank] = _memory_of(worker)
    return getattr(_memories[worker.rank], method)(*arguments)


def _memory_of(worker: Any) -> Memory:
    runner, model = worker.model_runner, worker.get_model()
    layout = runner.cache_config.get_resolved_kv_cache_layout()
    num_blocks = capacity = runner.kv_cache_config.num_blocks
    # On a GPU, vLLM reserves addresses for more blocks than it then backs with memory. It cuts the
    # tensors down afterwards, except in the layouts that split a block by head.
    if (extensible := getattr(runner, "extensible_kv_cache", None)) and not layout.is_block_compact:
        capacity = extensible.capacity_blocks
    # The scales of a quantised cache are buffers with one element.
    scales = (each for each in model.named_buffers() if each[1].numel() == 1)
    weights = chain(model.named_parameters(), scales)
    # vLLM chooses these by the device, so equal options do not make them equal.
    backends = [group.backend.__name__ for group in chain(*runner.attn_groups)]
    kernels = f"{backends} {layout.name} {current_platform.fp8_dtype()}"
    block_ids = range(FIRST_ID, num_blocks)
    return Memory(worker.rank, runner.kv_caches, block_ids, capacity, weights, kernels)
