"""Drives vLLM's scheduler with and without the plug-in, and prints each round's seconds as JSON.

This runs in vLLM's environment; `step_cost.py` starts it. There is no model: every sampled token is
the same, and the ranks do nothing.
"""

import argparse
import gc
import json
import random
import time
from collections import deque
from concurrent.futures import Future
from typing import Any

import torch
import zmq

from prefixgate_worker.vllm_plugin import protocol as p
from prefixgate_worker.vllm_plugin.adapter.requests import TAG
from prefixgate_worker.vllm_plugin.adapter.scheduler import TenantScheduler
from vllm.engine.arg_utils import EngineArgs
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager

RUNNING, TENANTS, BLOCKS = 256, 1000, 30_000
_BLOCK_SIZE = 16
_WARM_UP_STEPS = 2000  # The pool is then full, so every new block needs an eviction.
_ROUND_STEPS = 80
# With steps of 25 ms, the API server's tick and the worker's status come this often.
_TICK_STEPS, _STATUS_STEPS = 10, 40


class _IdleRanks:
    def call(self, method: str, *arguments: object) -> Future[list[Any]]:
        done: Future[list[Any]] = Future()
        done.set_result([0])
        return done


class Load:
    """Callers that each send a new request as soon as their last one has ended."""

    def __init__(self, kind: type, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._scheduler = _scheduler(kind, arguments.model)
        self._plugin = getattr(self._scheduler, "plugin", None)
        self._hasher = get_request_block_hasher(_BLOCK_SIZE, sha256)
        self._rng = random.Random(0)
        self._under_way: deque[Any] = deque()
        self._num_wanted, self._num_sent, self._num_steps = arguments.callers, 0, 0
        self._num_scheduled = 0
        self._sink = zmq.Context.instance().socket(zmq.PULL)
        if self._plugin:
            self._sink.bind("inproc://reports")
            self._plugin.reports.connect("inproc://reports")
            self._plugin.work.ranks = _IdleRanks()
            self._plugin.obey(p.Begin(b"session"))
            quotas = {f"{n:x}": p.CacheQuota(1, 0, None, None) for n in range(TENANTS)}
            self._plugin.obey(p.SetQuotas(dict(quotas)))

    def seconds_per_step(self, num_steps: int) -> float:
        """The time is scaled to a full batch, so that running fewer requests gains nothing."""
        self._num_scheduled = 0
        seconds = sum(self._step() for _ in range(num_steps))
        return seconds / self._num_scheduled * RUNNING

    def _step(self) -> float:
        """Returns the engine's own time. vLLM hashes new prompts on another thread."""
        scheduler, arrivals = self._scheduler, [self._request() for _ in range(self._num_wanted)]
        self._num_steps += 1
        started = time.thread_time()
        for request in arrivals:
            scheduler.add_request(request)
        if self._plugin and not self._num_steps % _TICK_STEPS:
            self._plugin.obey(p.Tick())
        if self._plugin and not self._num_steps % _STATUS_STEPS:
            self._plugin.obey(p.Ask(0, []))
        scheduled = scheduler.schedule()
        seconds = time.thread_time() - started

        names = [*scheduled.num_scheduled_tokens]
        tokens = [[] if scheduler.requests[name].is_prefill_chunk else [7] for name in names]
        self._under_way.append((scheduled, ModelRunnerOutput(names, tokens)))
        self._num_wanted, self._num_scheduled = 0, self._num_scheduled + len(names)
        if len(self._under_way) == 2:  # Async scheduling stays a step ahead.
            started = time.thread_time()
            outputs = scheduler.update_from_output(*self._under_way.popleft())
            seconds += time.thread_time() - started
            self._num_wanted = sum(o.finished for each in outputs.values() for o in each.outputs)
        while self._sink.poll(0):
            self._sink.recv()
        return seconds

    def _request(self) -> Request:
        arguments, tenant = self._arguments, self._rng.randrange(TENANTS)
        self._num_sent += 1
        prompt = [tenant] * arguments.shared + [TENANTS + self._num_sent] * arguments.new
        sampling = SamplingParams(
            max_tokens=self._rng.randint(arguments.answer // 2, arguments.answer * 3 // 2),
            ignore_eos=True,
            extra_args={TAG: p.encode(p.Tag(self._num_sent, f"{tenant:x}"))},
        )
        name, salt = str(self._num_sent), str(tenant)
        return Request(name, prompt, sampling, None, cache_salt=salt, block_hasher=self._hasher)


def _scheduler(kind: type, model: str) -> Any:
    config = EngineArgs(
        model,
        block_size=_BLOCK_SIZE,
        max_model_len=4096,
        max_num_seqs=RUNNING,
        max_num_batched_tokens=8192,
        enable_prefix_caching=True,
        async_scheduling=True,
    ).create_engine_config()
    config.cache_config.num_gpu_blocks = BLOCKS + 1
    spec = AttentionSpec(block_size=_BLOCK_SIZE, num_kv_heads=1, head_size=8, dtype=torch.half)
    group = KVCacheGroup({"layer": spec}, FullAttentionManager.config(), _BLOCK_SIZE)
    return kind(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(BLOCKS + 1, [], [group]),
        structured_output_manager=StructuredOutputManager(config),
        block_size=_BLOCK_SIZE,
        collect_stats=True,  # as in `vllm serve`
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("rounds", "callers", "shared", "new", "answer"):
        parser.add_argument(name, type=int)
    arguments = parser.parse_args()
    init_none_hash(sha256)
    stock, plugin = Load(AsyncScheduler, arguments), Load(TenantScheduler, arguments)
    gc.freeze()  # as vLLM does once its engine has started
    for load in (stock, plugin):
        load.seconds_per_step(_WARM_UP_STEPS)
    pairs = []
    for number in range(arguments.rounds):
        order = (stock, plugin) if number % 2 else (plugin, stock)
        seconds = {load: load.seconds_per_step(_ROUND_STEPS) for load in order}
        pairs.append((seconds[stock], seconds[plugin]))
    print(json.dumps(pairs))


if __name__ == "__main__":
    main()
