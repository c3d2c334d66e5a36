"""Carries out a step's reads, and merges them by the logarithms of their softmax sums."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from prefixgate_worker.model import host
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.config import ModelConfig
from prefixgate_worker.model.cpu.reads import MIN_READ_TOKENS, Read, is_run, plan_reads
from prefixgate_worker.model.pool import KVPool
from prefixgate_worker.model.rope import qkv_factors

_LN_2 = math.log(2)
# Under this many scores per KV head, one fused call beats the faster products of several.
_MIN_PRODUCT_SCORES = 1 << 15
# The flash operator gives a thread this many queries of one KV head at a time.
_FLASH_QUERIES = 32
_MAX_PIECES = 4  # of one read. Each costs a merge.
# Short reads of single rows are padded to one length and done in one call.
_MAX_BATCHED_TOKENS = 2 * MIN_READ_TOKENS

# Outputs [kv_heads, rows, group, head_size], and their log-sums [kv_heads, rows, group, 1].
_Partial = tuple[Tensor, Tensor]
# A layer's keys and values, each [kv_heads, pieces, tokens, head_size].
_Fetch = Callable[[int], Sequence[Tensor]]


class _Part(NamedTuple):
    rows: slice | Tensor
    attend: Callable[[int], list[_Partial]]  # for a layer: one result, or one per piece of the keys


class CpuAttention:
    """A decode's small operators cost as much as their arithmetic, so views are made only once."""

    def __init__(self, config: ModelConfig, pool: KVPool, batch: Batch, rotations: Tensor) -> None:
        c = config
        # Scores are in base 2, since exp2 is several times faster than exp.
        self._factors = qkv_factors(c, rotations, c.head_size**-0.5 / _LN_2)
        self._rotated = torch.empty_like(self._factors)
        q, kv = self._rotated.view(torch.float32).split([c.num_heads, 2 * c.num_kv_heads], dim=1)
        self._new_kv, self._new_slots = kv.transpose(0, 1), torch.tensor(batch.slots)
        self._stored = pool.kv.flatten(1, 2).unbind()  # per layer [2 * kv_heads, slots, head_size]
        self._new_q = q.unflatten(1, (c.num_kv_heads, c.group_size)).transpose(0, 1)
        self._q = q = torch.empty(self._new_q.shape)  # [kv_heads, rows, group, head_size]

        plan = plan_reads(batch, pool.block_size)
        self._own = [_part(pool, q, r, causal=True) for r in plan.own if not _is_short(r)]
        if short := [read for read in plan.own if _is_short(read)]:
            self._own.append(_batched_part(pool, q, short))
        self._result = torch.empty(len(batch.slots), c.num_heads * c.head_size)
        self._out = self._result.view(-1, *q[:, 0].shape).transpose(0, 1)
        self._log_sums = torch.empty(*q.shape[:-1], 1)
        earlier = [_part(pool, q, read, causal=False) for read in plan.earlier]
        self._earlier = [(p, self._out[:, p.rows], self._log_sums[:, p.rows]) for p in earlier]

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """The next call overwrites the result."""
        torch.mul(qkv.view(torch.complex64), self._factors, out=self._rotated)
        self._stored[layer].index_copy_(1, self._new_slots, self._new_kv)
        self._q.copy_(self._new_q)
        for part in self._own:
            [(self._out[:, part.rows], self._log_sums[:, part.rows])] = part.attend(layer)
        for part, out, log_sums in self._earlier:
            for part_out, part_sums in part.attend(layer):
                out.lerp_(part_out, (part_sums - log_sums).sigmoid_())
                torch.logaddexp(log_sums, part_sums, out=log_sums)
        return self._result


@cache
def flash_is_slow() -> bool:
    """Its products are MKL's, which runs at a third of oneDNN's speed on AMD's AVX-512."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and host.is_amd()


def _is_short(read: Read) -> bool:
    return len(read.rows) == 1 and read.num_tokens <= _MAX_BATCHED_TOKENS


def _part(pool: KVPool, q: Tensor, read: Read, causal: bool) -> _Part:
    rows = slice(read.rows.start, read.rows.stop)
    q, num_rows, num_tokens = q[:, rows], len(read.rows), read.num_tokens
    num_queries = num_rows * q.shape[2]

    def mask(width: int) -> Tensor | None:
        if not causal or num_rows == 1:
            return None
        future = torch.full((num_rows, width), -torch.inf).triu_(width - num_rows + 1)
        return future.repeat_interleave(q.shape[2], dim=0)

    if num_rows > 1 and num_queries * num_tokens >= _MIN_PRODUCT_SCORES and flash_is_slow():
        return _Part(rows, partial(_by_products, q, _fetcher(pool, read, 1), mask(num_rows)))
    pieces = 1 if causal else _num_pieces(pool, num_queries, num_tokens)
    # All queries of a KV head go in as one matrix, so that its KV is read once.
    queries = q.flatten(1, 2).unsqueeze(1).expand(-1, pieces, -1, -1)
    fetch = _fetcher(pool, read, pieces)
    return _Part(rows, partial(_by_flash, queries, num_rows, fetch, mask(num_tokens)))


def _num_pieces(pool: KVPool, num_queries: int, num_tokens: int) -> int:
    """How many equal pieces of the keys give every thread the same work."""
    threads = torch.get_num_threads()
    tasks = pool.kv.shape[2] * -(-num_queries // _FLASH_QUERIES)
    if tasks >= 4 * threads or num_tokens < _MAX_PIECES * MIN_READ_TOKENS:
        return 1
    return math.gcd(num_tokens, threads // math.gcd(tasks, threads), _MAX_PIECES)


def _batched_part(pool: KVPool, q: Tensor, reads: list[Read]) -> _Part:
    size = pool.block_size
    width = max(len(read.blocks) for read in reads)
    slots = pool.slots([b for r in reads for b in r.blocks + [0] * (width - len(r.blocks))])
    lengths = [read.num_tokens for read in reads]
    slots = slots.view(len(reads), width * size)[:, : max(lengths)]
    padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
    # Padding repeats a written slot, because no mask hides a NaN.
    fetch = _gathered(pool, torch.where(padding, slots[:, :1], slots))
    mask = torch.where(padding, -torch.inf, 0.0)[None, :, None]
    rows = [read.rows.start for read in reads]
    index = slice(rows[0], rows[-1] + 1) if is_run(rows) else torch.tensor(rows)

    def attend(layer: int) -> list[_Partial]:
        out, log_sums = _flash(q[:, index], fetch(layer), mask)
        return [(out, log_sums.unsqueeze(-1))]

    return _Part(index, attend)


def _fetcher(pool: KVPool, read: Read, pieces: int) -> _Fetch:
    if not is_run(read.blocks):
        return _gathered(pool, pool.slots(read.blocks)[: read.num_tokens].view(pieces, -1))
    in_place = pool.kv.narrow(3, read.blocks[0] * pool.block_size, read.num_tokens)
    keys, values = in_place.unflatten(3, (pieces, -1)).unbind(1)
    return list(zip(keys.unbind(), values.unbind(), strict=True)).__getitem__


def _gathered(pool: KVPool, slots: Tensor) -> _Fetch:
    """Copies `slots` out of each of a layer's planes: its heads' keys, and then their values."""
    _, _, kv_heads, num_slots, head_size = pool.kv.shape
    # Selecting rows of a matrix is the one form of gather that torch does at memcpy speed.
    index = (torch.arange(2 * kv_heads)[:, None] * num_slots + slots.flatten()).flatten()
    layers = pool.kv.flatten(1, 3).unbind()
    shape = 2, kv_heads, *slots.shape, head_size
    return lambda layer: layers[layer].index_select(0, index).view(shape).unbind()


def _flash(q: Tensor, kv: Sequence[Tensor], mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Unlike public SDPA, this operator returns the log-sums."""
    k, v = kv
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=_LN_2)


def _by_flash(
    queries: Tensor, num_rows: int, fetch: _Fetch, mask: Tensor | None, layer: int
) -> list[_Partial]:
    outs, log_sums = _flash(queries, fetch(layer), mask)
    kv_heads, pieces, _, head_size = queries.shape
    outs = outs.view(kv_heads, pieces, num_rows, -1, head_size)
    log_sums = log_sums.view(kv_heads, pieces, num_rows, -1, 1)
    return list(zip(outs.unbind(1), log_sums.unbind(1), strict=True))


def _by_products(q: Tensor, fetch: _Fetch, mask: Tensor | None, layer: int) -> list[_Partial]:
    """Plain softmax between two oneDNN products. The mask covers the last keys only."""
    product = torch.ops.mkldnn._linear_pointwise.default
    keys, values = (each.squeeze(1) for each in fetch(layer))
    outs, peaks, totals = [], [], []
    for head_q, k, v in zip(
        q.flatten(1, 2).unbind(), keys.unbind(), values.mT.unbind(), strict=True
    ):
        scores = product(head_q, k, None, "none", [], "")  # [rows * group, tokens]
        if mask is not None:
            scores[:, -mask.shape[1] :].add_(mask)
        peaks.append(scores.amax(1, keepdim=True))
        totals.append(scores.sub_(peaks[-1]).exp2_().sum(1, keepdim=True))
        outs.append(product(scores, v, None, "none", [], ""))
    total = torch.stack(totals)
    out = torch.stack(outs).div_(total)
    log_sums = total.log_().add_(torch.stack(peaks), alpha=_LN_2)
    return [(out.view(q.shape), log_sums.view(*q.shape[:-1], 1))]
