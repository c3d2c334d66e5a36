"""The memory for reads and writes in flight. There is a fixed amount, made once and used again."""

import asyncio
import math
import mmap
import os
from collections.abc import Callable
from concurrent.futures import Executor
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.policy.sealing import OVERHEAD_BYTES

Result = TypeVar("Result")

# Each read or send keeps a core busy for a moment. More at once would stall a step on a CPU.
_CORES = os.cpu_count() or 1
MAX_READS = min(max(_CORES, 2), 8)
_MAX_SENDS = min(max(_CORES, 2), 4)
_MAX_COPIES = 256


class Budget(NamedTuple):
    """How many objects may be in flight. Reads and writes have half of the memory each."""

    reads: int  # Each has its blocks, its object, and the parts in which that arrives.
    sends: int  # Each has its object, and the library's copy.
    copies: int  # of blocks that wait to be sent

    @classmethod
    def of(cls, buffer_bytes: int, run_bytes: int) -> "Budget":
        size = run_bytes + OVERHEAD_BYTES
        if (half := buffer_bytes // size // 2) < 3:
            raise ConfigError(
                f"--kv-store-buffer-bytes must be at least {math.ceil(6 * size / 2**20)}MiB, "
                "which is six of this model's objects"
            )
        sends = max(1, min(half // 3, _MAX_SENDS))
        return cls(min(half // 3, MAX_READS), sends, min(half - 2 * sends, _MAX_COPIES))


def new_buffer(num_bytes: int) -> memoryview:
    """It takes no memory until it is used."""
    return memoryview(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE))


class Buffers:
    """For blocks in clear. A buffer is zeroed when it comes back, as a freed block is."""

    def __init__(self, count: int, num_bytes: int, threads: Executor) -> None:
        self._threads = threads
        self._free: asyncio.LifoQueue[memoryview] = asyncio.LifoQueue()
        self._line = asyncio.Lock()  # Or a load that has just had one would take the next too.
        self._tenants_lines: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.all = [new_buffer(num_bytes) for _ in range(count)]
        for buffer in self.all:
            self.add(buffer)

    def add(self, buffer: memoryview) -> None:
        self._free.put_nowait(buffer)

    @property
    def num_free(self) -> int:
        return self._free.qsize()

    def take_free(self) -> memoryview:
        return self._free.get_nowait()

    async def take(self, tenant: str = "") -> memoryview:
        """Tenants take turns."""
        async with self._tenants_lines.setdefault(tenant, asyncio.Lock()), self._line:
            return await self._free.get()

    async def give_back(self, buffer: memoryview) -> None:
        await self.work(np.copyto, np.frombuffer(buffer, np.uint8), 0)
        self._free.put_nowait(buffer)

    async def work(self, function: Callable[..., Result], *arguments: object) -> Result:
        """Goes over a buffer, off the event loop."""
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
