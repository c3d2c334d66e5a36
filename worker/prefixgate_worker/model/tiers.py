"""Copies blocks between the KV memory, host memory behind it, and the store's buffers.

Physical ids number the device's blocks first, and the host's after them. On a CPU the two are
simply two buffers, and all of this runs but the copy stream and the page locking.
"""

import contextlib
import itertools
import math
import sys
from collections.abc import Iterator, Sequence

import structlog
import torch
from torch import Tensor

from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model.copy_stream import CopyStream
from prefixgate_worker.model.kv_memory import KVMemory, zeros
from prefixgate_worker.runner import Swaps

log = structlog.get_logger()


class Tiers:
    def __init__(self, memory: KVMemory, num_host_blocks: int) -> None:
        self._memory = memory
        # For each of the memory's tensors: [blocks, layers, K and V, kv_heads, slots, head_size].
        self._device = [kv.movedim(3, 0) for kv in memory.by_block]
        self._host: list[Tensor] = []
        self._stream = CopyStream(memory.device)
        if num_host_blocks:
            cpu, count = torch.device("cpu"), num_host_blocks
            self._host = [zeros((count, *kv.shape[1:]), kv.dtype, cpu) for kv in self._device]
        for kv in self._host:
            if error := self._stream.lock_pages(kv):
                raise ConfigError(
                    f"--kv-host-bytes: CUDA cannot lock that much memory (error {error})"
                )

    @property
    def layout(self) -> str:
        shapes = [(kv.dtype, *kv.shape[1:]) for kv in self._device]
        return f"{shapes} {sys.byteorder}"

    def block(self, physical_id: int) -> list[Tensor]:
        """Writable views, one for each shape that the layers have."""
        if physical_id < self._memory.num_blocks:
            return [kv[physical_id] for kv in self._device]
        return [kv[physical_id - self._memory.num_blocks] for kv in self._host]

    def zero(self, physical_ids: Sequence[int]) -> None:
        self._zero_on_host([each for each in physical_ids if each >= self._memory.num_blocks])
        if on_device := [each for each in physical_ids if each < self._memory.num_blocks]:
            self._memory.zero(on_device)

    def register_buffers(self, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            if error := self._stream.lock_pages(torch.frombuffer(buffer, dtype=torch.uint8)):
                log.warning(
                    "CUDA cannot lock the store's buffers, so steps will wait for their copies; "
                    "lower --kv-store-buffer-bytes",
                    error=error,
                )
                return

    def read(self, physical_ids: Sequence[int], buffer: memoryview) -> None:
        rows = self._rows(physical_ids, buffer)
        if not self._are_on_gpu(physical_ids):
            for part, stored in self._pairs(physical_ids, rows):
                stored.copy_(part)
            return
        # Gathered on the device, which is quick, so that this step can reuse the blocks.
        index, staged = self._index(physical_ids), self._device[0].new_empty(rows.shape)
        for kv, part in zip(self._device, self._parts(staged), strict=True):
            torch.index_select(kv, 0, index, out=part)
        with self._stream.queueing(staged):
            rows.copy_(staged, non_blocking=True)
            staged.zero_()

    def write(self, physical_ids: Sequence[int], buffer: memoryview) -> None:
        rows = self._rows(physical_ids, buffer)
        if not self._are_on_gpu(physical_ids):
            for part, stored in self._pairs(physical_ids, rows):
                part.copy_(stored)
            return
        index = self._index(physical_ids)
        with self._stream.queueing(index):
            staged = rows.to(self._memory.device, non_blocking=True)
            for kv, part in zip(self._device, self._parts(staged), strict=True):
                kv.index_copy_(0, index, part)
            staged.zero_()

    def finish_copies(self) -> None:
        self._stream.finish()

    @contextlib.contextmanager
    def swapping(self, swaps: Swaps) -> Iterator[None]:
        if not any(swaps):
            yield
            return
        # Set aside on the device, which is quick, so that this step can reuse their space.
        leaving = [[part.clone() for part in self.block(source)] for source, _ in swaps.to_host]
        if leaving:
            self._memory.zero([source for source, _ in swaps.to_host])
        # Swaps in come first, as swaps out may reuse their sources.
        with self._stream.queueing(*itertools.chain(*leaving)):
            for source, target in swaps.to_device:
                self._copy(self.block(source), target)
            for parts, (_, target) in zip(leaving, swaps.to_host, strict=True):
                self._copy(parts, target)
        yield
        self._stream.finish()
        for part in itertools.chain(*leaving):
            part.zero_()
        left = {source for source, _ in swaps.to_device}
        self._zero_on_host([*left.difference(target for _, target in swaps.to_host)])

    def _copy(self, parts: list[Tensor], target: int) -> None:
        for part, into in zip(parts, self.block(target), strict=True):
            into.copy_(part, non_blocking=True)

    def _zero_on_host(self, physical_ids: list[int]) -> None:
        for physical_id in physical_ids:
            for part in self.block(physical_id):
                part.zero_()

    def _are_on_gpu(self, physical_ids: Sequence[int]) -> bool:
        return self._memory.device.type == "cuda" and max(physical_ids) < self._memory.num_blocks

    def _index(self, physical_ids: Sequence[int]) -> Tensor:
        return torch.tensor(physical_ids, dtype=torch.int64, device=self._memory.device)

    def _rows(self, physical_ids: Sequence[int], buffer: memoryview) -> Tensor:
        """Returns a view of `buffer` with a row for each block."""
        return torch.frombuffer(buffer, dtype=self._memory.dtype).view(len(physical_ids), -1)

    def _parts(self, rows: Tensor) -> list[Tensor]:
        """Returns views of the blocks in `rows`, one for each shape that the layers have."""
        shapes = [kv.shape[1:] for kv in self._device]
        columns = rows.split([math.prod(shape) for shape in shapes], dim=1)
        return [flat.unflatten(1, shape) for flat, shape in zip(columns, shapes, strict=True)]

    def _pairs(self, physical_ids: Sequence[int], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each part of each block, and the slice of `rows` that holds it."""
        for physical_id, *stored in zip(physical_ids, *self._parts(rows), strict=True):
            yield from zip(self.block(physical_id), stored, strict=True)
