"""What tests ask of a worker that has a store and a vLLM with the plug-in."""

import contextlib
import os
from pathlib import Path

import pytest

from tests.support.stores import PROMPT, written
from tests.support.system import GREEDY, eventually

_STAGING = "/dev/shm/prefixgate-"


def with_store(vllm, store, **others):
    """A worker's settings. A tiny model computes so fast that loading has to be asked for."""
    own = {"model": vllm.model, "kv_store": store.location, "kv_store_wait_seconds": 10}
    return vllm.settings | own | others


async def reuse(client, token_ids=PROMPT, **options):
    """Returns a request's cached tokens, and those of them that were loaded.

    The answer must be the one that the model gives without any cache.
    """
    options |= {"token_ids": token_ids, "max_tokens": 6, "logprobs": True, "timeout": 60, **GREEDY}
    answer = await client.generate(**options)
    cold = await client.generate(**options | {"bypass_cache": True})
    assert answer.token_ids == cold.token_ids
    assert answer.logprobs == pytest.approx(cold.logprobs, abs=1e-4)
    return answer.usage.cached_tokens, answer.usage.loaded_tokens


async def only_in_store(system, vllm):
    """Waits for the worker's writes, and then empties vLLM's cache."""
    await written(system)
    engine = system.workers[0].inner.engine

    async def is_empty():
        await vllm.clear_cache()
        await engine.refresh([])
        return engine.occupancy().free_blocks == engine.occupancy().total_blocks

    await eventually(is_empty)
    await system.settled()


async def store_prompt(system, vllm, tenant="a", token_ids=PROMPT, **options):
    """Leaves a new prompt in the store, and nowhere else."""
    assert await reuse(system.client(tenant), token_ids, **options) == (0, 0)
    await only_in_store(system, vllm)


def staging_mappings():
    """Returns the kernel's line about each staging file that this process has mapped."""
    return [line for line in Path("/proc/self/maps").read_text().splitlines() if _STAGING in line]


def has_staged_kv():
    """Whether any of those files has a byte that is not zero."""
    with Path("/proc/self/mem").open("rb", buffering=0) as memory:
        for line in staging_mappings():
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            with contextlib.suppress(OSError):  # It has just been unmapped.
                if any(os.pread(memory.fileno(), end - start, start)):
                    return True
    return False
