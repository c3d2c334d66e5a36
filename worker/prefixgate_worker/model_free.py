"""A runner with no model, for replays, soaks and fault tests.

A block holds its own token ids, and the next token is a checksum of all that the request's table
holds. So, as with a model, a wrong or erased block changes the answer. Under a mask, the checksum
picks among the tokens allowed. Penalties and biases have no effect.
"""

import contextlib
import time
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from prefixgate.internal.cache.hashing import TOKEN_BYTES, pack_tokens
from prefixgate_worker.runner import Chunk, Sampled, StateShape, Swaps
from prefixgate_worker.verification import Draw, verify


class ModelFreeRunner:
    context_tokens = 1 << 20
    step_tokens = 8192
    refused_ids = ()
    state_shape = StateShape()
    is_exact = False  # So it drafts only if told to. Checksums seldom repeat.
    fingerprint = layout = "model-free"

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        vocab_size: int,
        step_seconds: float = 0,
        host_bytes: int = 0,
    ) -> None:
        self.block_bytes = block_size * TOKEN_BYTES
        self.num_blocks = num_blocks
        self.num_host_blocks = host_bytes // self.block_bytes
        self.vocab_size = vocab_size
        self.blocks = [b""] * (num_blocks + self.num_host_blocks)  # by physical id
        self._step_seconds = step_seconds

    def step(self, chunks: Sequence[Chunk]) -> list[list[Sampled]]:
        if self._step_seconds:
            time.sleep(self._step_seconds)
        for chunk in chunks:
            self._store(chunk)
        return verify(chunks, lambda draws: [self._sample(chunks[d.chunk], d) for d in draws])

    def zero(self, physical_ids: Sequence[int]) -> None:
        for physical_id in physical_ids:
            self.blocks[physical_id] = b""

    def read(self, physical_ids: Sequence[int], buffer: memoryview) -> None:
        buffer[:] = b"".join(self.blocks[physical_id] for physical_id in physical_ids)

    def write(self, physical_ids: Sequence[int], buffer: memoryview) -> None:
        for physical_id, start in zip(
            physical_ids, range(0, len(buffer), self.block_bytes), strict=True
        ):
            self.blocks[physical_id] = bytes(buffer[start : start + self.block_bytes])

    def register_buffers(self, buffers: Sequence[memoryview]) -> None:
        """Any buffer is as quick as another."""

    def finish_copies(self) -> None:
        """Each copy has ended when its call returns."""

    @contextlib.contextmanager
    def swapping(self, swaps: Swaps) -> Iterator[None]:
        """Blocks arrive as late as they may, so that an early reader gets a wrong answer."""
        pairs = [*swaps.to_host, *swaps.to_device]
        under_way = [(target, self.blocks[source]) for source, target in pairs]
        self.zero([source for source, _ in pairs])
        yield
        for target, block in under_way:
            self.blocks[target] = block

    def _store(self, chunk: Chunk) -> None:
        depth, offset = divmod(chunk.start * TOKEN_BYTES, self.block_bytes)
        data = self.blocks[chunk.blocks[depth]][:offset] + pack_tokens(chunk.token_ids)
        for start in range(0, len(data), self.block_bytes):
            self.blocks[chunk.blocks[depth]] = data[start : start + self.block_bytes]
            depth += 1

    def _sample(self, chunk: Chunk, draw: Draw) -> Sampled:
        seed = draw.sampling.seed & 0xFFFFFFFF if draw.sampling.temperature else 0
        size = draw.position * TOKEN_BYTES
        table = chunk.blocks[: -(-size // self.block_bytes)]
        context = b"".join([self.blocks[block] for block in table])[:size]
        if draw.steering and (allowed := draw.steering.allowed(self.vocab_size)) is not None:
            token_id = int(np.flatnonzero(allowed)[next_token(context, int(allowed.sum()), seed)])
        else:
            token_id = next_token(context, self.vocab_size, seed)
        ranks = range(min(draw.sampling.top_logprobs, self.vocab_size))
        top = tuple(((token_id + rank) % self.vocab_size, -20.0 * rank) for rank in ranks)
        return Sampled(token_id, 0.0, top)


def next_token(context: bytes, vocab_size: int, seed: int = 0) -> int:
    """The token that follows the packed token ids in `context`."""
    return zlib.crc32(context, seed) % vocab_size
