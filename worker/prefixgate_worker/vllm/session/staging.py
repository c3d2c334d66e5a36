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

    def __init__(self, file: mmap.mmap, slot_bytes: int) -> None:
        self._thread = ThreadPoolExecutor(1, "staging")
        self._buffers = Buffers(0, slot_bytes, self._thread)
        self._offsets: dict[int, int] = {}  # by the slot's identity
        self._file = file
        self._slots = [memoryview(file)[n:][:slot_bytes] for n in range(0, len(file), slot_bytes)]
        for n, slot in enumerate(self._slots):
            self._offsets[id(slot)] = n * slot_bytes
            self._buffers.add(slot)

    @contextlib.asynccontextmanager
    async def slot(self, owner: str) -> AsyncIterator[tuple[memoryview, int]]:
        """Lends a slot, with its offset in the file. Owners take turns."""
        slot = await self._buffers.take(owner)
        try:
            yield slot, self._offsets[id(slot)]
        finally:
            await self._buffers.give_back(slot)

    async def copy(self, target: memoryview, source: memoryview) -> None:
        """Copies off the event loop. Copies end in the order in which they began."""
        arrays = (np.frombuffer(each, np.uint8) for each in (target, source))
        await self._buffers.work(np.copyto, *arrays)

    def close(self) -> None:
        """Unmaps the file, so that the next session finds room. No slot may be in use."""
        self._thread.submit(self._unmap)
        self._thread.shutdown(wait=False)

    def _unmap(self) -> None:
        for slot in self._slots:
            slot.release()
        self._file.close()


async def attach(connection: Connection, run_bytes: int, budget: int) -> Staging:
    """Makes the file, with about a quarter of `budget`, and has every rank map it.

    The file then loses its name, so that no KV outlives the processes that have mapped it.
    """
    count = min(max(budget // _BUDGET_DIVISOR // run_bytes, _MIN_SLOTS), _MAX_SLOTS)
    path = Path(p.SHARED_FOLDER, f"prefixgate-{secrets.token_hex(16)}")
    try:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(_create(path, count * run_bytes))
            command = p.Attach(next(connection.numbers), path.name, len(file))
            if problem := (await connection.call(command, p.Done)).problem:
                raise ConfigError(
                    "--kv-store needs this worker and all of vLLM's ranks to have one "
                    f"{path.parent} and one user id: {problem}"
                )
            on_failure.pop_all()
    finally:
        path.unlink(missing_ok=True)
    return Staging(file, run_bytes)


def _create(path: Path, num_bytes: int) -> mmap.mmap:
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, num_bytes)  # A full folder fails now, and not later.
            return mmap.mmap(descriptor, num_bytes)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise ConfigError(
            f"--kv-store beside vLLM needs {-(-num_bytes // 2**20)} MiB in {path.parent}: "
            f"{error.strerror}. Enlarge that folder, or lower --kv-store-buffer-bytes"
        ) from None
