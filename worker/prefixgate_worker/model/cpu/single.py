"""Attention for a step of one row.

With one stream decoding, each operator's fixed cost weighs as much as its arithmetic. Here the
row's context is a sparse matrix of heads by pool rows, built once for all layers. Two operators
then read keys and values wherever they lie, and nothing is gathered or merged.
"""

import warnings

import torch
from torch import Tensor

from prefixgate_worker.model.batch import Batch, end_of, used_blocks
from prefixgate_worker.model.config import ModelConfig
from prefixgate_worker.model.pool import KVPool
from prefixgate_worker.model.rope import qkv_factors

warnings.filterwarnings("ignore", "Sparse (CSR tensor support is in beta|invariant checks are)")


class SingleRowAttention:
    def __init__(self, config: ModelConfig, pool: KVPool, batch: Batch, rotations: Tensor) -> None:
        heads, kv_heads, head_size = config.num_heads, config.num_kv_heads, config.head_size
        self._factors = qkv_factors(config, rotations, head_size**-0.5)
        self._rotated = torch.empty_like(self._factors)
        self._q, self._kv = self._rotated.view(torch.float32)[0].split([heads, 2 * kv_heads])
        self._targets = pool.kv.flatten(1, 2)[:, :, batch.slots[0]].unbind()

        keys, values = pool.kv.flatten(2, 3).unbind(1)  # [layers, kv_heads * slots, head_size]
        self._keys, self._values = keys.mT.unbind(), values.unbind()
        (chunk,) = batch.chunks
        slots = pool.slots(used_blocks(chunk, pool.block_size))[: end_of(chunk)]
        slots.numpy().sort()  # Softmax ignores the order, and a sparse matrix requires it.
        first_rows = torch.arange(heads) // config.group_size * pool.kv.shape[3]
        self._pool_rows = (first_rows[:, None] + slots).flatten()  # [heads * tokens]
        self._head_starts = torch.arange(heads + 1) * len(slots)
        self._scores = torch.zeros(heads, len(slots))
        self._context = torch.sparse_csr_tensor(
            self._head_starts,
            self._pool_rows,
            self._scores.view(-1),
            (heads, keys.shape[1]),
            check_invariants=False,
        )

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        torch.mul(qkv.view(torch.complex64), self._factors, out=self._rotated)
        self._targets[layer].copy_(self._kv)
        context = self._context  # Its values are self._scores.
        torch.sparse.sampled_addmm(context, self._q, self._keys[layer], beta=0, out=context)
        weights = self._scores.softmax(1).view(-1)
        out, *_ = torch.embedding_bag(
            self._values[layer], self._pool_rows, self._head_starts, False, 0, False, weights, True
        )
        return out.view(1, -1)
