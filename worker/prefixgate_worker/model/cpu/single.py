"""Attention for a step of one row.

With one stream decoding, each operator's fixed cost weighs as much as its arithmetic. So all that
is the same in every layer is prepared once, and nothing needs merging.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from prefixgate_worker.model.batch import Batch, end_of, used_blocks
from prefixgate_worker.model.config import ModelConfig
from prefixgate_worker.model.cpu.attention import gatherer
from prefixgate_worker.model.cpu.reads import is_run, split_runs
from prefixgate_worker.model.pool import KVPool


class SingleRowAttention:
    def __init__(self, config: ModelConfig, pool: KVPool, batch: Batch, rotations: Tensor) -> None:
        heads, kv_heads, head_size = config.num_heads, config.num_kv_heads, config.head_size
        # One product rotates and scales the queries, rotates the keys and copies the values.
        factors = rotations * head_size**-0.5, rotations, torch.ones_like(rotations)
        self._factors = torch.cat(factors, 1).repeat_interleave(
            torch.tensor([heads, kv_heads, kv_heads]), dim=1
        )
        self._rotated = torch.empty_like(self._factors)
        q, self._kv = self._rotated.view(torch.float32)[0].split([heads, 2 * kv_heads])
        self._q = q.view(kv_heads, -1, head_size).mT  # [kv_heads, head_size, group]
        self._targets = pool.kv.flatten(1, 2)[:, :, batch.slots[0]].unbind()

        (chunk,) = batch.chunks
        pieces = split_runs(used_blocks(chunk, pool.block_size), pool.block_size)
        slots = [pool.slots(blocks) for blocks in pieces]
        slots[-1] = slots[-1][: len(slots[-1]) - -end_of(chunk) % pool.block_size]
        self._keys = [_keys(pool, *piece) for piece in zip(pieces, slots, strict=True)]

        # A weighted sum of scattered rows is what an embedding bag computes: one bag per head.
        planes = torch.arange(kv_heads).repeat_interleave(config.group_size)
        self._value_rows = (planes[:, None] * pool.kv.shape[3] + torch.cat(slots)).flatten()
        self._bag_starts = torch.arange(heads + 1) * end_of(chunk)
        self._values = pool.kv[:, 1].flatten(1, 2).unbind()

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        torch.mul(qkv.view(torch.complex64), self._factors, out=self._rotated)
        self._targets[layer].copy_(self._kv)
        scores = torch.cat([torch.bmm(keys(layer), self._q).mT for keys in self._keys], 2)
        weights = scores.softmax(2).view(-1)  # [heads * tokens]
        out, *_ = torch.embedding_bag(
            self._values[layer], self._value_rows, self._bag_starts, False, 0, False, weights, True
        )
        return out.view(1, -1)


def _keys(pool: KVPool, blocks: list[int], slots: Tensor) -> Callable[[int], Tensor]:
    """Returns a function from a layer to its keys in `slots`: [kv_heads, tokens, head_size]."""
    if is_run(blocks):
        return pool.kv[:, 0].narrow(2, blocks[0] * pool.block_size, len(slots)).unbind().__getitem__
    kv_heads = pool.kv.shape[2]
    gather = gatherer(pool, range(kv_heads), slots)
    return lambda layer: gather(layer).view(kv_heads, len(slots), -1)
