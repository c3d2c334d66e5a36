"""Carries out a step's reads, and merges them by the logarithms of their softmax sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
from torch import Tensor

from prefixgate_worker.model import host
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.config import ModelConfig
from prefixgate_worker.model.cpu.reads import MIN_READ_TOKENS, Read, is_run, plan_reads
from prefixgate_worker.model.pool import KVPool
from prefixgate_worker.model.rope import rotate

_LN_2 = math.log(2)
# Under this many scores per KV head, one fused call beats the faster products of several.
_MIN_PRODUCT_SCORES = 1 << 15
# The flash operator gives a thread this many queries of one KV head at a time.
_FLASH_QUERIES = 32
# Short reads of single rows are padded to one length and done in one call.
_MAX_BATCHED_TOKENS = 2 * MIN_READ_TOKENS

# Queries [kv_heads, rows, group, head_size], KV [2, kv_heads, ..., tokens, head_size] and a mask
# give outputs shaped like the queries, and log-sums [kv_heads, rows, group].
_Kernel = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class _Part:
    rows: slice | Tensor
    fetch: Callable[[int], Tensor]  # a layer's KV
    mask: Tensor | None
    kernel: _Kernel

    def attend(self, layer: int, q: Tensor) -> tuple[Tensor, Tensor]:
        return self.kernel(q[:, self.rows], self.fetch(layer), self.mask)


class CpuAttention:
    def __init__(self, config: ModelConfig, pool: KVPool, batch: Batch, rotations: Tensor) -> None:
        self._config, self._rotations = config, rotations
        self._stored = pool.kv.flatten(1, 2).unbind()  # per layer [2 * kv_heads, slots, head_size]
        self._new_slots = torch.tensor(batch.slots)
        plan, group = plan_reads(batch, pool.block_size), config.group_size
        self._earlier = [_part(pool, read, group, causal=False) for read in plan.earlier]
        self._own = [_part(pool, r, group, causal=True) for r in plan.own if not _is_short(r)]
        if short := [read for read in plan.own if _is_short(read)]:
            self._own.append(_batched_part(pool, short))

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        c = self._config
        rotate(qkv[:, : -c.num_kv_heads], self._rotations)
        self._stored[layer].index_copy_(1, self._new_slots, qkv[:, c.num_heads :].transpose(0, 1))
        grouped = qkv[:, : c.num_heads].view(-1, c.num_kv_heads, c.group_size, c.head_size)
        # Scores are in base 2 from here on, since exp2 is several times faster than exp.
        q = grouped.transpose(0, 1).contiguous().mul_(c.head_size**-0.5 / _LN_2)
        out, log_sums = self._attend_own(layer, q)
        for part in self._earlier:
            part_out, part_sums = part.attend(layer, q)
            sums = log_sums[:, part.rows]
            out[:, part.rows].lerp_(part_out, (part_sums - sums).sigmoid_().unsqueeze_(-1))
            torch.logaddexp(sums, part_sums, out=sums)
        return out.transpose(0, 1).flatten(1)

    def _attend_own(self, layer: int, q: Tensor) -> tuple[Tensor, Tensor]:
        if len(self._own) == 1:
            return self._own[0].attend(layer, q)
        out, log_sums = torch.empty_like(q), q.new_empty(q.shape[:-1])
        for part in self._own:
            out[:, part.rows], log_sums[:, part.rows] = part.attend(layer, q)
        return out, log_sums


def gatherer(pool: KVPool, planes: range, slots: Tensor) -> Callable[[int], Tensor]:
    """Returns a function that copies `slots` out of a layer: [planes * slots, head_size].

    The planes of a layer are its heads' keys, and then their values.
    """
    num_slots = pool.kv.shape[3]
    # Selecting rows of a matrix is the one form of gather that torch does at memcpy speed.
    index = (torch.tensor(planes)[:, None] * num_slots + slots.flatten()).flatten()
    layers = pool.kv.flatten(1, 3).unbind()
    return lambda layer: layers[layer].index_select(0, index)


@cache
def flash_is_slow() -> bool:
    """Its products are MKL's, which runs at a third of oneDNN's speed on AMD's AVX-512."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and host.is_amd()


def _is_short(read: Read) -> bool:
    return len(read.rows) == 1 and read.num_tokens <= _MAX_BATCHED_TOKENS


def _part(pool: KVPool, read: Read, group: int, causal: bool) -> _Part:
    rows, num_tokens = len(read.rows), read.num_tokens
    fetch: Callable[[int], Tensor]
    if is_run(read.blocks):
        first_slot = read.blocks[0] * pool.block_size
        fetch = pool.kv.narrow(3, first_slot, num_tokens).unbind().__getitem__
    else:
        fetch = _gathered(pool, pool.slots(read.blocks)[:num_tokens])
    kernel: _Kernel = _by_flash
    mask_width = num_tokens
    if rows > 1 and rows * group * num_tokens >= _MIN_PRODUCT_SCORES and flash_is_slow():
        kernel, mask_width = _by_products, rows
    elif not causal and (pieces := _num_pieces(pool, rows * group, num_tokens)) > 1:
        kernel = partial(_by_split_flash, pieces)
    mask = None
    if causal and rows > 1:
        mask = torch.full((rows, mask_width), -torch.inf).triu_(mask_width - rows + 1)
        mask = mask.repeat_interleave(group, dim=0)
    return _Part(slice(read.rows.start, read.rows.stop), fetch, mask, kernel)


def _num_pieces(pool: KVPool, num_queries: int, num_tokens: int) -> int:
    """How many equal pieces of the keys give every thread the same work."""
    threads = torch.get_num_threads()
    tasks = pool.kv.shape[2] * -(-num_queries // _FLASH_QUERIES)
    if tasks >= 4 * threads or num_tokens < 4 * MIN_READ_TOKENS:
        return 1
    return math.gcd(num_tokens, threads // math.gcd(tasks, threads))


def _batched_part(pool: KVPool, reads: list[Read]) -> _Part:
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
    return _Part(index, fetch, mask, _flash)


def _gathered(pool: KVPool, slots: Tensor) -> Callable[[int], Tensor]:
    _, _, kv_heads, _, head_size = pool.kv.shape
    gather = gatherer(pool, range(2 * kv_heads), slots)
    shape = 2, kv_heads, *slots.shape, head_size
    return lambda layer: gather(layer).view(shape)


def _flash(q: Tensor, kv: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row has its own KV. Unlike public SDPA, this operator returns the log-sums."""
    k, v = kv.unbind()
    return torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=mask, scale=_LN_2)


def _by_flash(q: Tensor, kv: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """All queries of a KV head go in as one matrix, so that its KV is read once."""
    out, log_sums = _flash(q.flatten(1, 2).unsqueeze(1), kv.unsqueeze(2), mask)
    return out.view(q.shape), log_sums.view(q.shape[:-1])


def _by_split_flash(
    pieces: int, q: Tensor, kv: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """For few queries, which would leave threads idle. It takes no mask."""
    queries = q.flatten(1, 2).unsqueeze(1).expand(-1, pieces, -1, -1)
    outs, log_sums = _flash(queries, kv.unflatten(2, (pieces, -1)), None)
    out = outs.mul_(log_sums.softmax(1).unsqueeze_(-1)).sum(1)
    return out.view(q.shape), log_sums.logsumexp(1).view(q.shape[:-1])


def _by_products(q: Tensor, kv: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Plain softmax between two oneDNN products. The mask covers the last keys only."""
    product = torch.ops.mkldnn._linear_pointwise.default
    keys, values = kv.unbind()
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
    return out.view(q.shape), log_sums.view(q.shape[:-1])
