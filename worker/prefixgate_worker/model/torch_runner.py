"""The scheduler's `Runner`, on torch."""

import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate

import torch
from torch import Tensor

from prefixgate_worker.model.batch import Batch, num_sampled
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.operations import Backend, Decoder
from prefixgate_worker.model.sampling import sample
from prefixgate_worker.model.tiers import Tiers
from prefixgate_worker.runner import Chunk, DeviceLost, Sampled
from prefixgate_worker.verification import Draw, verify


class TorchRunner:
    def __init__(
        self,
        decoder: Decoder,
        memory: KVMemory,
        backend: Backend,
        fingerprint: str,
        num_host_blocks: int = 0,
        rounding: str | None = None,
    ) -> None:
        """`rounding` is given if answers are identical, and names the arithmetic."""
        self.decoder, self.memory = decoder, memory
        self.tiers = tiers = Tiers(memory, num_host_blocks)
        self.read, self.write, self.swapping = tiers.read, tiers.write, tiers.swapping
        self.register_buffers, self.finish_copies = tiers.register_buffers, tiers.finish_copies
        self._forward = backend.prepare(decoder, memory)
        self.backend = backend
        self.num_blocks = memory.num_blocks
        self.num_host_blocks = num_host_blocks
        self.block_bytes = memory.num_bytes // memory.num_blocks
        self.state_shape = memory.layout.state_shape
        self.is_exact = rounding is not None
        self.layout = f"{backend.name} {backend.device.type} {rounding} {tiers.layout}"
        if any(self.state_shape):
            self.layout += f" {tuple(self.state_shape)}"
        self.context_tokens = decoder.context_tokens
        self.vocab_size = decoder.vocab_size
        self.refused_ids = decoder.refused_ids
        self.step_tokens = default_step_tokens(backend.device)
        self.fingerprint = fingerprint

    def step(self, chunks: Sequence[Chunk]) -> list[list[Sampled]]:
        groups = [chunks] if self.decoder.joins_chunks else [[chunk] for chunk in chunks]
        return [tokens for group in groups if group for tokens in self._run(group)]

    def zero(self, physical_ids: Sequence[int]) -> None:
        with self._using_device():
            self.tiers.zero(physical_ids)

    def block(self, physical_id: int) -> Tensor:
        """A writable view of one block, in the layers that have the first one's shape."""
        return self.tiers.block(physical_id)[0]

    def _run(self, chunks: Sequence[Chunk]) -> list[list[Sampled]]:
        batch = Batch.of(chunks, self.memory.block_size)
        self._check_ranges(batch)
        with self._using_device(), torch.inference_mode():
            x = self._forward(batch)
            answers = self._sample(batch, x) if batch.sampled_rows else [[] for _ in chunks]
        return [tokens for _, tokens in sorted(zip(batch.order, answers, strict=True))]

    def _check_ranges(self, batch: Batch) -> None:
        """On CUDA an index out of range would cost every request the device."""
        if not 0 <= min(batch.token_ids) <= max(batch.token_ids) < self.vocab_size:
            raise IndexError(f"a token id lies outside the vocabulary of {self.vocab_size}")
        num_slots = self.num_blocks * self.memory.block_size
        if not 0 <= min(batch.slots) <= max(batch.slots) < num_slots:
            raise IndexError(f"a block lies outside the KV memory of {self.num_blocks} blocks")
        if self.state_shape.window_pages:
            tables = (chunk.state.window for chunk in batch.chunks if chunk.state)
            pages = [page for table in tables for block in table for page in block]
            if not 0 <= min(pages, default=0) <= max(pages, default=0) < self.num_blocks:
                raise IndexError(f"a page lies outside the KV memory of {self.num_blocks} blocks")

    @contextmanager
    def _using_device(self) -> Iterator[None]:
        """Raises DeviceLost in place of an error after which the device does not work.

        An error's type does not tell: some CUDA errors fail every later call, and others pass.
        """
        try:
            yield
        except Exception as error:
            # The caller may retry while it holds the error, whose frames hold the activations.
            traceback.clear_frames(error.__traceback__)
            try:
                self.memory.synchronize()
            except RuntimeError as lasting:
                raise DeviceLost(f"{self.backend.device}: {lasting}") from error
            raise

    def _sample(self, batch: Batch, x: Tensor) -> list[list[Sampled]]:
        logits = self.decoder.logits(x)
        if self.is_exact:  # On CUDA, the order of a row's sums depends on the other rows.
            logits = logits.cpu()
        first_rows = [0, *accumulate(map(num_sampled, batch.chunks))]

        def draw(draws: list[Draw]) -> list[Sampled]:
            rows = [first_rows[each.chunk] + each.depth for each in draws]
            is_run = rows[-1] - rows[0] + 1 == len(rows)
            _, _, positions, samplings, steerings = zip(*draws, strict=True)
            wanted = logits[rows[0] : rows[-1] + 1] if is_run else logits[rows]
            tokens = sample(wanted, samplings, positions, steerings, self.refused_ids)
            if not all(math.isfinite(token.logprob) for token in tokens):
                raise ArithmeticError(
                    "the model's logits are not finite, as when float16 overflows"
                )
            return tokens

        return verify(batch.chunks, draw)


def default_step_tokens(device: torch.device) -> int:
    """About the fewest at which prefill runs at full speed, since decodes wait for each step."""
    if device.type == "cuda":
        return 2048
    return min(max(64 * torch.get_num_threads(), 128), 512)
