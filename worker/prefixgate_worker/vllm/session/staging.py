"""The file in /dev/shm through which blocks pass between the worker and vLLM's ranks."""

import contextlib
import mmap
import os
import secrets
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.store.buffers import Buffers
from prefixgate_worker.vllm.session.connection import Connection
from prefixgate_worker.vllm_plugin import protocol as p

_MIN_SLOTS, _MAX_SLOTS = 2, 16
_BUDGET_DIVISOR = 4


class Staging:
    """Slots of one run each. A slot is zeroed when it is given back."""

    def __init__(self, memory: memoryview, slot_bytes: int, threads: ThreadPoolExecutor) -> None:
        self._buffers = Buffers(0, slot_bytes, threads)
        self._offsets: dict[int, int] = {}  # by the slot's identity
        self._slots = [memory[n : n + slot_bytes] for n in range(0, len(memory), slot_bytes)]
        for n, slot in enumerate(self._slots):
            self._offsets[id(slot)] = n * slot_bytes
            self._buffers.add(slot)

    @contextlib.asynccontextmanager
    async def slot(self, owner: str) -> AsyncIterator[tuple[memoryview, int]]:
        """Lends a slot, with its offset in the file. Owners take turns."""
        slot = await self._buffers.take(owner)
        yield slot, self._offsets[id(slot)]  # After an error, the session and its file are gone.
        await self._buffers.give_back(slot)

    async def copy(self, target: memoryview, source: memoryview) -> None:
        """Copies off the event loop. Copies end in the order in which they began."""
        arrays = (np.frombuffer(each, np.uint8) for each in (target, source))
        await self._buffers.work(np.copyto, *arrays)


@contextlib.asynccontextmanager
async def attach(connection: Connection, run_bytes: int, budget: int) -> AsyncIterator[Staging]:
    """Makes the file, with about a quarter of `budget`, and has every rank map it.

    The file then loses its name, so that no KV outlives the processes that have mapped it.
    """
    count = min(max(budget // _BUDGET_DIVISOR // run_bytes, _MIN_SLOTS), _MAX_SLOTS)
    path = Path(p.SHARED_FOLDER, f"prefixgate-{secrets.token_hex(16)}")
    try:
        memory = _create(path, count * run_bytes)
        command = p.Attach(next(connection.numbers), path.name, len(memory))
        if problem := (await connection.call(command, p.Done)).problem:
            raise ConfigError(
                f"--kv-store needs this worker and all of vLLM's ranks to have one {path.parent} "
                f"and one user id: {problem}"
            )
    finally:
        path.unlink(missing_ok=True)
    threads = ThreadPoolExecutor(1, "staging")
    try:
        yield Staging(memory, run_bytes, threads)
    finally:
        threads.shutdown(wait=False)


def _create(path: Path, num_bytes: int) -> memoryview:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, num_bytes)  # A full folder fails now, and not later.
            return memoryview(mmap.mmap(descriptor, num_bytes))
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ConfigError(
            f"--kv-store beside vLLM needs {-(-num_bytes // 2**20)} MiB in {path.parent}: "
            f"{error.strerror}. Enlarge that folder, or lower --kv-store-buffer-bytes"
        ) from None
