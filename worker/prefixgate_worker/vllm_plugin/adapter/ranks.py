"""Reaches each rank's KV tensors through vLLM's executor."""

from concurrent.futures import Future
from itertools import chain
from typing import Any

import torch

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
        runner, model = worker.model_runner, worker.get_model()
        block_ids = range(FIRST_ID, runner.kv_cache_config.num_blocks)
        # The scales of a quantised cache are buffers with one element.
        scales = (each for each in model.named_buffers() if each[1].numel() == 1)
        weights = chain(model.named_parameters(), scales)
        _memories[worker.rank] = Memory(worker.rank, runner.kv_caches, block_ids, weights)
    return getattr(_memories[worker.rank], method)(*arguments)
