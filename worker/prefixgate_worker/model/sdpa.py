"""Attention through PyTorch's public SDPA, one chunk at a time, over gathered KV.

It runs anywhere, and is what the faster implementations are checked against.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from prefixgate_worker.model.batch import Batch, end_of, used_blocks
from prefixgate_worker.model.pool import KVPool
from prefixgate_worker.model.rope import rotate

# Not cuDNN, which builds a plan for every new context length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SdpaAttention:
    def __init__(self, pool: KVPool, batch: Batch, rotations: Tensor) -> None:
        device = pool.kv.device
        self._kv, self._rotations = pool.kv, rotations
        self._new_slots = torch.tensor(batch.slots, device=device)
        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []
        for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=False):
            rows, end = len(chunk.token_ids), end_of(chunk)
            slots = pool.slots(used_blocks(chunk, pool.block_size))[:end]
            mask = None
            if rows > 1:
                mask = pool.kv.new_full((rows, end), -torch.inf).triu_(chunk.start + 1)
            self._chunks.append((slice(first_row, first_row + rows), slots, mask))

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        stored = self._kv[layer]  # [2, kv_heads, slots, head_size]
        kv_heads = stored.shape[1]
        rotate(qkv[:, :-kv_heads], self._rotations)
        q, kv = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads :]
        stored.flatten(0, 1).index_copy_(1, self._new_slots, kv.transpose(0, 1))
        q = q.unflatten(1, (kv_heads, -1))  # [rows, kv_heads, group, head_size]
        out: Tensor = q.new_empty(q.shape)
        with sdpa_kernel(_BACKENDS):
            for rows, slots, mask in self._chunks:
                k, v = stored.index_select(2, slots)[:, :, None].expand(-1, -1, q.shape[2], -1, -1)
                attended = F.scaled_dot_product_attention(q[rows].permute(1, 2, 0, 3), k, v, mask)
                out[rows] = attended.permute(2, 0, 1, 3)
        return out.flatten(1)
