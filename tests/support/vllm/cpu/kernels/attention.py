"""Paged attention. Keys and values each have the shape (blocks, heads, block size, head size)."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.vllm.cpu.kernels import kernel, spans


@kernel
def init_cpu_memory_env(numa_nodes):
    """The tests need no placement of memory."""


@kernel
def cpu_attn_has_isa(name):
    return False


@kernel
def get_scheduler_metadata(*shapes):
    return torch.empty(0)


@kernel
def cpu_attn_reshape_and_cache(keys, values, key_cache, value_cache, slots, *quantisation):
    slots, block_size = slots[: len(keys)], key_cache.shape[2]
    if (slots < 0).any():
        keys, values, slots = keys[slots >= 0], values[slots >= 0], slots[slots >= 0]
    blocks, offsets = slots // block_size, slots % block_size
    key_cache[blocks, :, offsets] = keys
    value_cache[blocks, :, offsets] = values


@kernel
def cpu_attention_with_kv_cache(
    queries, key_cache, value_cache, output, starts, lengths, scale, causal, alibi, window, tables,
    softcap, metadata, sinks, *quantisation,
):  # fmt: skip
    if not causal or softcap or alibi is not None or sinks is not None:
        raise NotImplementedError("only causal attention, with or without a window")
    for table, (length, span) in zip(tables, spans(lengths, starts), strict=False):
        count = span.stop - span.start
        first = max(0, length - count - window + 1) if window > 0 else 0
        keys, values = (_read(cache, table, first, length) for cache in (key_cache, value_cache))
        if count == 1:  # The heads that share keys stand in for a run of queries.
            grouped = queries[span].reshape(1, keys.shape[1], -1, keys.shape[3])
            result = scaled_dot_product_attention(grouped, keys, values, scale=scale)
            output[span] = result.reshape(output[span].shape)
        elif count:
            distance = torch.arange(length - count, length)[:, None] - torch.arange(first, length)
            mask = (distance >= 0) & (distance < (window if window > 0 else length))
            own = queries[None, span].transpose(1, 2)
            result = scaled_dot_product_attention(
                own, keys, values, mask, scale=scale, enable_gqa=True
            )
            output[span] = result[0].transpose(0, 1)


def _read(cache, table, first, end):
    """Returns the positions from `first` up to `end`, as (1, heads, positions, head size)."""
    size = cache.shape[2]
    blocks = cache[table[first // size : -(-end // size)]].transpose(0, 1)
    return blocks.flatten(1, 2).narrow(1, first % size, end - first)[None]
