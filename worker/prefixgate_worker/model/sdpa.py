"""Attention through PyTorch's public SDPA, one chunk at a time, over gathered KV.

It runs anywhere, and is what the faster implementations are checked against.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.batch import Batch, end_of
from prefixgate_worker.model.pool import KVPool


class SdpaAttention:
    def __init__(self, pool: KVPool, batch: Batch) -> None:
        device = pool.kv.device
        offsets = torch.arange(pool.block_size, device=device)
        self._kv = pool.kv
        self._new_slots = torch.tensor(batch.slots, device=device)
        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []
        for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=True):
            rows, end = len(chunk.token_ids), end_of(chunk)
            blocks = torch.tensor(chunk.blocks, device=device)
            slots = (blocks[:, None] * pool.block_size + offsets).flatten()[:end]
            mask = None
            if rows > 1:
                mask = torch.ones(rows, end, dtype=torch.bool, device=device).tril(chunk.start)
            self._chunks.append((slice(first_row, first_row + rows), slots, mask))

    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        stored = self._kv[layer]  # [2, kv_heads, slots, head_size]
        stored.flatten(0, 1).index_copy_(1, self._new_slots, kv.transpose(0, 1))
        out = q.new_empty(q.shape)
        for rows, slots, mask in self._chunks:
            k, v = stored.index_select(2, slots).split(1)
            queries = q[rows].transpose(0, 1)[None]  # [1, heads, rows, head_size]
            attended = F.scaled_dot_product_attention(queries, k, v, mask, enable_gqa=True)
            out[rows] = attended[0].transpose(0, 1)
        return out.flatten(1)
