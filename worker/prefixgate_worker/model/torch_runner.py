"""The scheduler's `Runner`, on torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from prefixgate_worker.model.batch import Batch, end_of
from prefixgate_worker.model.decoder import Decoder
from prefixgate_worker.model.pool import KVPool
from prefixgate_worker.model.sampling import sample
from prefixgate_worker.model.sdpa import SdpaAttention
from prefixgate_worker.runner import Chunk, Sampled


class TorchRunner:
    def __init__(self, decoder: Decoder, pool: KVPool, fingerprint: str) -> None:
        self._decoder, self._pool = decoder, pool
        self.num_blocks = pool.num_blocks
        self.context_tokens = decoder.config.context_tokens
        self.vocab_size = decoder.config.vocab_size
        self.step_tokens = 2048 if pool.kv.is_cuda else 256
        self.fingerprint = fingerprint

    @torch.inference_mode()
    def step(self, chunks: Sequence[Chunk]) -> list[Sampled | None]:
        if not chunks:
            return []
        batch = Batch.of(chunks, self._pool.block_size)
        token_ids, positions = torch.tensor(
            [batch.token_ids, batch.positions], device=self._decoder.device
        )
        x = self._decoder.forward(token_ids, positions, SdpaAttention(self._pool, batch))
        if not batch.sampled_rows:
            return [None] * len(chunks)
        logits = self._decoder.logits(x[batch.sampled_rows])
        samplings = [chunk.sampling for chunk in chunks if chunk.sampling]
        tokens = iter(sample(logits, samplings, [end_of(c) for c in chunks if c.sampling]))
        return [next(tokens) if chunk.sampling else None for chunk in chunks]

    def zero(self, blocks: Sequence[int]) -> None:
        self._pool.zero(blocks)

    def block(self, block_id: int) -> Tensor:
        """A writable view of one block: [layers, K and V, kv_heads, block_size, head_size]."""
        return self._pool.block(block_id)
