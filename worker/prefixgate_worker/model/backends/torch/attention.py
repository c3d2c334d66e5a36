"""Attention through PyTorch's public SDPA, one chunk at a time, over gathered KV.

It runs anywhere, and is what the faster implementations are checked against.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from prefixgate_worker.model.batch import Batch, end_of, used_blocks
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.rope import rotate

# Not cuDNN, which builds a plan for every new context length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SdpaAttention:
    def __init__(
        self, config: ModelConfig, memory: KVMemory, batch: Batch, rotations: Tensor
    ) -> None:
        device = memory.kv.device
        self._kv, self._rotations = memory.kv, rotations
        self._new_slots = torch.tensor(batch.slots, device=device)
        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []
        for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=False):
            rows, end = len(chunk.token_ids), end_of(chunk)
            slots = memory.slots(used_blocks(chunk, memory.block_size))[:end]
            mask = None
            if rows > 1:
                mask = memory.kv.new_full((rows, end), -torch.inf).triu_(chunk.start + 1)
                mask = mask.repeat_interleave(config.group_size, dim=0)
            self._chunks.append((slice(first_row, first_row + rows), slots, mask))

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        stored = self._kv[layer]  # [2, kv_heads, slots, head_size]
        kv_heads = stored.shape[1]
        rotate(qkv[:, :-kv_heads], self._rotations)
        q, kv = qkv[:, : -2 * kv_heads], qkv[:, -2 * kv_heads :]
        stored.flatten(0, 1).index_copy_(1, self._new_slots, kv.transpose(0, 1))
        # A KV head's queries go in as one matrix. Expanding the KV over them instead makes torch
        # 2.11's CUDA kernel mask wrongly in a chunk of 65 rows.
        q = q.unflatten(1, (kv_heads, -1)).transpose(0, 1)  # [kv_heads, rows, group, head_size]
        out: Tensor = q.new_empty(q.shape)
        with sdpa_kernel(_BACKENDS):
            for rows, slots, mask in self._chunks:
                k, v = stored.index_select(2, slots).split(1)
                attended = F.scaled_dot_product_attention(
                    q[None, :, rows].flatten(2, 3), k, v, mask
                )
                out[:, rows] = attended[0].unflatten(1, (-1, q.shape[2]))
        return out.transpose(0, 1).flatten(1)
