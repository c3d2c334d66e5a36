"""One rank's part of the pool's blocks, as bytes. The engine calls these methods on every rank."""

import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from hashlib import blake2b
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from prefixgate_worker.vllm_plugin.host import Unsupported
from prefixgate_worker.vllm_plugin.protocol import SHARED_FOLDER

_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)  # Wider ones are moved sooner.
_PIECE_BYTES = 16 << 20  # vLLM has taken nearly all of the device, so temporary tensors are small.
_SAMPLED_BYTES = 4096


class Part(NamedTuple):
    """What a rank holds of each block."""

    num_bytes: int
    layout: str
    weights: str  # a digest


class Memory:
    def __init__(
        self,
        rank: int,
        caches: Iterable[Tensor],
        block_ids: range,
        capacity: int,
        weights: Iterable[tuple[str, Tensor]],
        kernels: str,
    ) -> None:
        """Each of `caches` is a layer's KV, with `capacity` blocks along its first dimension.

        `block_ids` are vLLM's ids of the blocks that the policy numbers from 0. Later blocks may
        have no memory behind them. `kernels` names whatever decides the order of a block's bytes.
        """
        self._rank = rank
        self._weights = weights
        self._kernels = kernels
        own = slice(block_ids.start, block_ids.stop)
        self._views = [view[own] for view in _by_block(caches, capacity)]
        self._file: Tensor | None = None
        self._offsets: Sequence[int] = ()

    def describe(self, with_weights: bool) -> Part:
        shapes = [(view.shape[1:], view.element_size()) for view in self._views]
        num_bytes = sum(view[0].nbytes for view in self._views)
        weights = _digest(self._weights) if with_weights else ""
        return Part(-(-num_bytes // 8) * 8, f"{self._kernels} {shapes}", weights)

    def zero(self, block_ids: list[int]) -> None:
        index = self._index(block_ids)
        for view in self._views:
            view.index_fill_(0, index, 0)

    def confirm(self) -> int:
        """Waits until the device has done all zeroing so far, and returns the rank's number."""
        for device in {view.device for view in self._views if view.device.type != "cpu"}:
            torch.accelerator.current_stream(device).synchronize()
        return self._rank

    def inspect(self, block_ids: list[int]) -> list[int]:
        """Returns those of the blocks that have a byte that is not zero."""
        return [each for each in block_ids if any(view[each].any() for view in self._views)]

    def attach(self, name: str, num_bytes: int, offsets: Sequence[int]) -> str:
        """Maps the worker's file, and returns what went wrong, if anything.

        In the file, rank n has the bytes of each block from `offsets[n]` to `offsets[n + 1]`.
        """
        self.detach()
        try:
            descriptor = os.open(
                Path(SHARED_FOLDER, name), os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK
            )
            try:
                self._file = torch.frombuffer(mmap.mmap(descriptor, num_bytes), dtype=torch.uint8)
            finally:
                os.close(descriptor)
        except (OSError, ValueError) as error:
            return f"rank {self._rank} cannot map the worker's file in {SHARED_FOLDER}: {error}"
        self._offsets = offsets
        return ""

    def detach(self) -> None:
        self._file = None

    def read(self, block_ids: list[int], offset: int) -> None:
        """Copies blocks to the attached file."""
        for view, index, in_file in self._pieces(block_ids, offset):
            in_file.copy_(view.index_select(0, index))

    def write(self, block_ids: list[int], offset: int) -> None:
        """Copies blocks from the attached file."""
        for view, index, in_file in self._pieces(block_ids, offset):
            view.index_copy_(0, index, in_file.to(view.device))

    def _pieces(self, block_ids: list[int], offset: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yields a view, some of the blocks' ids, and their part of that view in the file."""
        assert self._file is not None
        end = offset + len(block_ids) * self._offsets[-1]
        blocks, index = self._file[offset:end].view(len(block_ids), -1), self._index(block_ids)
        start = self._offsets[self._rank]
        for view in self._views:
            size = view[0].nbytes
            in_file = blocks[:, start : start + size].view(view.dtype).unflatten(1, view.shape[1:])
            count = max(1, _PIECE_BYTES // size)
            for ids, piece in zip(index.split(count), in_file.split(count), strict=True):
                yield view, ids, piece
            start += size

    def _index(self, block_ids: list[int]) -> Tensor:
        device = self._views[0].device
        index = torch.tensor(block_ids, pin_memory=device.type == "cuda")
        return index.to(device, non_blocking=True)  # The step before may still be running.


def _by_block(caches: Iterable[Tensor], num_blocks: int) -> list[Tensor]:
    """Returns views of integers that cover every layer, and whose first index is the block.

    Layers that lie evenly spaced in one allocation share a view, so one kernel serves them all.
    """
    layers = {(each.data_ptr(), each.shape, each.stride(), each.dtype): each for each in caches}
    if not layers or any(len(layer) % num_blocks for layer in layers.values()):
        raise Unsupported("its KV tensors are not divided by block")
    # A kernel's blocks may be smaller than the scheduler's.
    views = [_as_words(layer).unflatten(0, (num_blocks, -1)) for layer in layers.values()]
    stacks = []
    for _, group in groupby(views, _placement):
        alike = [*group]
        starts = [view.storage_offset() for view in alike]
        step = starts[1] - starts[0] if len(alike) > 1 else 0
        if step > 0 and starts == [*range(starts[0], starts[-1] + 1, step)]:
            shape, strides = alike[0].shape, alike[0].stride()
            stack = (shape[0], len(alike), *shape[1:]), (strides[0], step, *strides[1:])
            alike = [alike[0].as_strided(*stack)]
        stacks += alike
    # In this order, each view's bytes in the file are aligned for its type.
    return sorted(stacks, key=lambda view: -view.element_size())


def _placement(view: Tensor) -> object:
    return view.untyped_storage().data_ptr(), view.shape, view.stride(), view.dtype


def _as_words(layer: Tensor) -> Tensor:
    layer = layer if layer.dim() > 1 else layer[:, None]
    for word in _WORDS:
        try:
            return layer.view(word)
        except RuntimeError:  # Its sizes or strides are no multiple of that word.
            continue
    raise Unsupported("its KV tensors are not contiguous in their last dimension")


def _digest(weights: Iterable[tuple[str, Tensor]]) -> str:
    """Returns a digest of every tensor's name, shape and sum, and of a sample of its bytes."""
    digest = blake2b(digest_size=16)
    for name, tensor in weights:
        # In the order of its memory, a transposed tensor needs no copy, for which there is no room.
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        dense = tensor.detach().permute(order).contiguous()
        data = dense.as_strided([dense.numel()], [1]).view(torch.uint8)
        words = data.view(torch.int16) if not (len(data) | int(data.storage_offset())) % 2 else data
        total = sum(int(piece.sum()) for piece in words.split(_PIECE_BYTES // 8))
        digest.update(f"{name} {tensor.shape} {order} {tensor.dtype} {total}".encode())
        digest.update(data[:: len(data) // _SAMPLED_BYTES | 1].cpu().numpy().tobytes())
    return digest.hexdigest()
