"""Attention through PyTorch's public SDPA, one chunk at a time, over gathered KV.

It runs anywhere, and is what the faster implementations are checked against.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from prefixgate_worker.model.batch import Batch, end_of, used_blocks
from prefixgate_worker.model.kv_memory import Heads, KVMemory

# Not cuDNN, which builds a plan for every new context length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SdpaAttention:
    def __init__(self, heads: Heads, memory: KVMemory, batch: Batch) -> None:
        device = memory.kv.device
        self._heads, self._kv = heads, memory.kv
        self._new_slots = torch.tensor(batch.slots, device=device)
        self._chunks: list[tuple[slice, Tensor, Tensor | None]] = []
        for chunk, first_row in zip(batch.chunks, batch.first_rows, strict=False):
            rows, end = len(chunk.token_ids), end_of(chunk)
            slots = memory.slots(used_blocks(chunk, memory.block_size))[:end]
            mask = None
            if rows > 1:
                mask = memory.kv.new_full((rows, end), -torch.inf).triu_(chunk.start + 1)
                mask = mask.repeat_interleave(heads.group_size, dim=0)
            self._chunks.append((slice(first_row, first_row + rows), slots, mask))

    def store(self, layer: int, qkv: Tensor, rotations: Tensor) -> None:
        _rotate(qkv[:, : -self._heads.num_kv], rotations)
        kv = qkv[:, self._heads.num_q :].transpose(0, 1)
        self._kv[layer].flatten(0, 1).index_copy_(1, self._new_slots, kv)

    def __call__(self, layer: int, qkv: Tensor, rotations: Tensor) -> Tensor:
        self.store(layer, qkv, rotations)
        stored = self._kv[layer]  # [2, kv_heads, slots, head_size]
        q, kv_heads = qkv[:, : self._heads.num_q], self._heads.num_kv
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


def _rotate(x: Tensor, rotations: Tensor) -> None:
    """Rotates [rows, heads, head_size] in place, each adjacent pair as one complex number."""
    turns = rotations.view(torch.complex64)[:, None]
    if x.dtype == torch.float32:
        x.view(torch.complex64).mul_(turns)
    else:
        x.copy_(x.float().view(torch.complex64).mul_(turns).view(torch.float32))
