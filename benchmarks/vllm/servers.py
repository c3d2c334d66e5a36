"""Starts the tests' vLLM on this machine's CPU, with the benchmarks' model and all cores."""

import asyncio
import contextlib
import os
from collections.abc import Iterator

from prefixgate.internal.settings.fields import DEFAULT_MODEL
from tests.support.vllm.real import Vllm

_POOL_BLOCKS = 2560  # of 32 tokens. That holds 32 prompts of 2,080 tokens, and a quiet tenant's.


@contextlib.contextmanager
def server(*flags: object, plugin: bool) -> Iterator[str]:
    """Yields the server's URL."""
    sizes = ["--block-size", 32, "--num-gpu-blocks-override", _POOL_BLOCKS, "--max-model-len", 4096]
    threads = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    vllm = Vllm(DEFAULT_MODEL, *sizes, *flags, plugin=plugin, variables=threads)
    stack = contextlib.AsyncExitStack()
    with asyncio.Runner() as runner:
        runner.run(stack.enter_async_context(vllm.running()))
        try:
            yield vllm.url
        finally:
            runner.run(stack.aclose())
