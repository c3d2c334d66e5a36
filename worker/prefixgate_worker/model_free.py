"""A runner with no model, for replays, soaks and fault tests.

A block holds its own token ids, and the next token is a checksum of all that the request's table
holds. So, as with a model, a wrong or erased block changes the answer. Under a mask, the checksum
picks among the tokens allowed. Penalties and biases have no effect.

The runner can also keep a state. A page of recurrent state then holds the checksum of the tokens so
far, and a window's page holds its block's tokens. A wrong page changes the answer too.
"""

import contextlib
import time
import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from prefixgate.internal.cache.hashing import TOKEN_BYTES, pack_tokens
from prefixgate_worker.runner import NO_STATE, Chunk, Sampled, StateShape, Swaps
from prefixgate_worker.verification import Draw, verify


class ModelFreeRunner:
    context_tokens = 1 << 20
    step_tokens = 8192
    refused_ids = ()
    is_exact = False  # So it drafts only if told to. Checksums seldom repeat.
    fingerprint = layout = "model-free"

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        vocab_size: int,
        step_seconds: float = 0,
        host_bytes: int = 0,
        state_shape: StateShape = NO_STATE,
    ) -> None:
        self.state_shape = state_shape
        self.block_bytes = block_size * TOKEN_BYTES
        self.num_blocks = num_blocks
        self.num_host_blocks = host_bytes // self.block_bytes
        self.vocab_size = vocab_size
        self.blocks = [b""] * (num_blocks + self.num_host_blocks)  # by physical id
        self._step_seconds = step_seconds

    def step(self, chunks: Sequence[Chunk]) -> list[list[Sampled]]:
        if self._step_seconds:
            time.sleep(self._step_seconds)
        faults = [self._compute(chunk) for chunk in chunks]
        return verify(
            chunks, lambda draws: [self._sample(chunks[d.chunk], d, faults[d.chunk]) for d in draws]
        )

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

    def _compute(self, chunk: Chunk) -> bytes:
        """Writes the chunk's blocks and pages. Returns what it found wrong in its pages, if any."""
        self._store(chunk, chunk.blocks, 0)
        if not (state := chunk.state):
            return b""
        context = self._context(chunk.blocks, chunk.start + len(chunk.token_ids))
        found, expected = [], []
        for table in zip(*state.window, strict=True):
            self._store(chunk, table, state.window_start)
            expected.append(context[state.window_start * self.block_bytes :])
            found.append(self._context(table, len(expected[-1]) // TOKEN_BYTES))
        if state.stops and chunk.start:
            found += [self.blocks[page] for page in state.source]
            expected += self._state_after(context[: chunk.start * TOKEN_BYTES])
        fault = b"" if found == expected else b"fault"
        for position, pages in state.stops:
            after = self._state_after(fault + context[: position * TOKEN_BYTES])
            for page, content in zip(pages, after, strict=True):
                self.blocks[page] = content
        return fault

    def _state_after(self, context: bytes) -> list[bytes]:
        checksum, repeats = zlib.crc32(context), self.block_bytes // TOKEN_BYTES
        return [pack_tokens([checksum ^ n] * repeats) for n in range(self.state_shape.state_pages)]

    def _store(self, chunk: Chunk, table: Sequence[int], first_depth: int) -> None:
        """Writes the chunk's tokens into a table that starts at `first_depth`."""
        depth, offset = divmod(chunk.start * TOKEN_BYTES, self.block_bytes)
        depth -= first_depth
        data = self.blocks[table[depth]][:offset] + pack_tokens(chunk.token_ids)
        for start in range(0, len(data), self.block_bytes):
            self.blocks[table[depth]] = data[start : start + self.block_bytes]
            depth += 1

    def _context(self, table: Sequence[int], num_tokens: int) -> bytes:
        size = num_tokens * TOKEN_BYTES
        return b"".join([self.blocks[each] for each in table[: -(-size // self.block_bytes)]])[
            :size
        ]

    def _sample(self, chunk: Chunk, draw: Draw, fault: bytes) -> Sampled:
        seed = draw.sampling.seed & 0xFFFFFFFF if draw.sampling.temperature else 0
        context = self._context(chunk.blocks, draw.position) + fault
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
