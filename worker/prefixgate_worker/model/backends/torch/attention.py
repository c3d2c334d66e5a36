"""Attention through PyTorch's public operators, one chunk at a time, over gathered KV.

It runs anywhere, and is what the faster implementations are checked against.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from prefixgate_worker.model.batch import Batch, end_of, used_blocks
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Window

# Not cuDNN, which builds a plan for every new context length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_SCORES_AT_ONCE = 1 << 24


class _Read(NamedTuple):
    rows: slice
    slots: Tensor
    mask: Tensor | None  # [rows * group, slots]


class SdpaAttention:
    def __init__(self, memory: KVMemory, batch: Batch) -> None:
        self._memory, self._batch = memory, batch
        self._new_slots = torch.tensor(batch.slots, device=memory.device)
        self._reads: dict[tuple[int, Window | None], list[_Read]] = {}

    def store(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> None:
        if rotations is not None:
            _rotate(qkv[:, : -layer.heads.num_kv], rotations)
        kv = qkv[:, layer.heads.num_q :].transpose(0, 1).to(self._memory.dtype)
        self._memory.layers[layer.kv_index].flatten(0, 1).index_copy_(1, self._new_slots, kv)

    def __call__(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> Tensor:
        self.store(layer, qkv, rotations)
        stored, heads = self._memory.layers[layer.kv_index], layer.heads
        if (kind := (heads.group_size, layer.window)) not in self._reads:
            self._reads[kind] = self._plan(*kind, qkv)
        # A KV head's queries go in as one matrix. Expanding the KV over them instead makes torch
        # 2.11's CUDA kernel mask wrongly in a chunk of 65 rows.
        q = qkv[:, : heads.num_q].unflatten(1, (heads.num_kv, -1)).transpose(0, 1)
        out: Tensor = q.new_empty(q.shape)  # [kv_heads, rows, group, head_size]
        with sdpa_kernel(_BACKENDS):
            for rows, slots, mask in self._reads[kind]:
                kv = stored.index_select(2, slots).to(q.dtype)
                spoilt = None if mask is None else _clear_overflows(kv, rows.stop - rows.start)
                k, v = kv.split(1)
                attended = _attend(layer, q[None, :, rows].flatten(2, 3), k, v, mask)
                out[:, rows] = attended[0].unflatten(1, (-1, heads.group_size))
                if spoilt is not None:
                    out[:, rows].masked_fill_(spoilt[:, None, None], torch.nan)
        return out.transpose(0, 1).flatten(1)

    def _plan(self, group_size: int, window: Window | None, like: Tensor) -> list[_Read]:
        memory, reads = self._memory, []
        for chunk, first_row in zip(self._batch.chunks, self._batch.first_rows, strict=False):
            rows, end = len(chunk.token_ids), end_of(chunk)
            start = window.start(chunk.start) if window else 0
            slots = memory.slots(used_blocks(chunk, memory.block_size))[start:end]
            mask = None
            if rows > 1:
                mask = like.new_full((rows, end - start), -torch.inf).triu_(chunk.start - start + 1)
                if window:
                    starts = slots.new_tensor([window.start(p) for p in range(chunk.start, end)])
                    keys = torch.arange(start, end, device=memory.device)
                    mask.masked_fill_(keys < starts[:, None], -torch.inf)
                mask = mask.repeat_interleave(group_size, dim=0)
            reads.append(_Read(slice(first_row, first_row + rows), slots, mask))
        return reads


def _clear_overflows(kv: Tensor, num_rows: int) -> Tensor:
    """Zeroes what is not finite in the last rows' KV. Returns which of them are at or after it.

    A mask gives a later row the weight 0, and 0 times infinity is NaN. Without this, an overflow
    would spoil the rows before it, and so the cached blocks of a prefix that other requests share.
    """
    own = kv[:, :, -num_rows:]  # [K and V, kv_heads, rows, head_size]
    overflows = ~own.isfinite().all(3).all(1).all(0)
    own.nan_to_num_(0, 0, 0)
    return overflows.cumsum(0) > 0


def _attend(layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """q is [1, kv_heads, rows * group, head_size]. SDPA knows neither soft caps nor sinks."""
    if layer.softcap is None and layer.sinks is None:
        return F.scaled_dot_product_attention(q, k, v, mask, scale=layer.scale)
    heads, keys, parts = layer.heads, k.float().mT, []
    step = max(1, _SCORES_AT_ONCE // (heads.num_q * k.shape[2])) * heads.group_size
    for first in range(0, q.shape[2], step):
        scores = q[:, :, first : first + step].float() @ keys * layer.scale
        if layer.softcap is not None:
            scores = layer.softcap * (scores / layer.softcap).tanh()
        if mask is not None:
            scores += mask[first : first + step]
        if layer.sinks is not None:
            sinks = layer.sinks.view(1, heads.num_kv, -1, 1)
            sinks = sinks.repeat(1, 1, scores.shape[2] // heads.group_size, 1)
            scores = torch.cat([scores, sinks], dim=3)
        parts.append(scores.softmax(3)[..., : k.shape[2]].to(v.dtype) @ v)
    return torch.cat(parts, dim=2)


def _rotate(x: Tensor, rotations: Tensor) -> None:
    """Rotates [rows, heads, head_size] in place, each adjacent pair as one complex number."""
    turns = rotations.view(torch.complex64)[:, None]
    if x.dtype == torch.float32:
        x.view(torch.complex64).mul_(turns)
    else:
        x.copy_(x.float().view(torch.complex64).mul_(turns).view(torch.float32))
