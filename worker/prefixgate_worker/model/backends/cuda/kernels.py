"""Triton kernels. Upper-case arguments are fixed at compile time; `_PAD` is a power of two."""

# Triton gives annotations a meaning of its own, so only its constants have them.
# mypy: disable-error-code="no-untyped-def,untyped-decorator"

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are in base 2, for exp2.


@triton.jit
def rotate_and_store(
    qkv,  # [rows, HEADS + 2 * KV_HEADS, HEAD_SIZE]; the queries are rotated in place
    rotations,  # [rows, HEAD_SIZE / 2, cos and sin], or None
    slots,  # [rows]; negative for a row that is only padding
    kv,  # one layer: [2 * KV_HEADS, slots, HEAD_SIZE]
    kv_head_stride,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    dim = tl.arange(0, HEAD_PAD)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (dim < HEAD_SIZE)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE + dim
    x = tl.load(source, mask=inside)

    if rotations is not None:
        rotation = tl.load(rotations + row * HEAD_SIZE + dim, mask=dim < HEAD_SIZE)
        cos, sin = tl.split(tl.reshape(rotation, (1, HEAD_PAD // 2, 2)))
        a, b = tl.split(tl.reshape(x.to(tl.float32), (HEADS_AT_ONCE, HEAD_PAD // 2, 2)))
        pairs = tl.join(a * cos - b * sin, b * cos + a * sin)
        rotated = tl.reshape(pairs, (HEADS_AT_ONCE, HEAD_PAD))
        x = tl.where(head < HEADS + KV_HEADS, rotated.to(x.dtype), x)
        tl.store(source, x, mask=inside & (head < HEADS))

    slot = tl.load(slots + row).to(tl.int64)
    target = kv + (head - HEADS).to(tl.int64) * kv_head_stride + slot * HEAD_SIZE + dim
    if slot >= 0:
        tl.store(target, x, mask=inside & (head >= HEADS))


@triton.jit(do_not_specialize=["num_splits", "window"])
def attend(
    qkv,
    kv,
    kv_head_stride,
    tiles,  # [tiles, 4]: first row, number of rows, first position, offset into `tables`
    tables,  # the chunks' block tables, end to end
    out,  # [rows, HEADS, HEAD_SIZE], written if there is one split; otherwise the next two are
    parts,  # [rows, HEADS, num_splits, HEAD_SIZE]
    log_sums,  # [rows, HEADS, num_splits], in base 2
    num_splits,
    scale,
    window,  # Each of these three may be None, which is fixed at compile time too.
    softcap,
    sinks,  # [HEADS]
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SLIDES: tl.constexpr,
):
    """One program attends a tile's queries of one KV head to one split of their context.

    A tile is consecutive rows of one chunk. All query heads of the KV head go through the same
    products, so each key is read once for the whole group.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tiles + tl.program_id(0) // KV_HEADS * 4
    split = tl.program_id(1)
    num_rows = tl.load(tile + 1)
    if num_rows == 0:
        return
    first_position, table = tl.load(tile + 2), tables + tl.load(tile + 3)

    query, dim = tl.arange(0, QUERIES), tl.arange(0, HEAD_PAD)[None, :]
    row = (tl.load(tile) + query // GROUP).to(tl.int64)
    head = kv_head * GROUP + query % GROUP
    real = query // GROUP < num_rows
    inside = real[:, None] & (dim < HEAD_SIZE)
    q_index = row * (HEADS + 2 * KV_HEADS) + head
    q = tl.load(qkv + q_index[:, None] * HEAD_SIZE + dim, mask=inside, other=0.0)
    positions = first_position + query // GROUP

    earliest = 0
    if window is not None:
        starts = tl.maximum(positions + 1 - window, 0) if SLIDES else positions // window * window
        earliest = tl.min(starts, 0) // KEYS * KEYS
    span = tl.cdiv(first_position + num_rows - earliest, num_splits * KEYS) * KEYS
    start = earliest + split * span
    end = tl.minimum(start + span, first_position + num_rows)
    # Every query sees every key before this one, so those need no mask.
    edge = tl.maximum(start, tl.minimum(end, first_position + 1) // KEYS * KEYS)
    if window is not None:
        edge = start
    keys = kv + kv_head.to(tl.int64) * kv_head_stride
    values = kv + (kv_head + KV_HEADS).to(tl.int64) * kv_head_stride

    # The peak starts finite, so that a query which sees no key of this split gives 0, not NaN.
    peak = tl.full((QUERIES,), -1e30, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # The first split starts with the sink, as with a key of no value.
        sink = tl.load(sinks + head) * LOG2_E
        peak = tl.where(split == 0, sink, peak)
        total = tl.where(split == 0, 1.0, total)
    mixed = tl.zeros((QUERIES, HEAD_PAD), tl.float32)
    for masked in tl.static_range(2):
        for first in range(edge if masked else start, end if masked else edge, KEYS):
            key = first + tl.arange(0, KEYS)
            if masked:
                block = tl.load(table + key // BLOCK_SIZE, mask=key < end, other=0)
                written = (key < end)[:, None] & (dim < HEAD_SIZE)
            else:
                block = tl.load(table + key // BLOCK_SIZE)
                written = dim < HEAD_SIZE
            slot = block.to(tl.int64) * BLOCK_SIZE + key % BLOCK_SIZE
            offsets = slot[:, None] * HEAD_SIZE + dim
            k = tl.load(keys + offsets, mask=written, other=0.0)
            v = tl.load(values + offsets, mask=written, other=0.0)
            scores = tl.dot(q, tl.trans(k), input_precision="ieee")
            if softcap is None:
                scores *= scale * LOG2_E
            else:  # tanh(x) is 2 * sigmoid(2 * x) - 1.
                scores = (2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1) * (softcap * LOG2_E)
            if masked:
                seen = key[None, :] <= positions[:, None]
                if window is not None:
                    seen &= key[None, :] >= starts[:, None]
                scores = tl.where(seen, scores, float("-inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            total = total * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
            peak = new_peak

    total = tl.maximum(total, 1e-30)
    index = (row * HEADS + head) * num_splits + split
    mixed /= total[:, None]
    if num_splits == 1:
        tl.store(out + index[:, None] * HEAD_SIZE + dim, mixed, mask=inside)
    else:
        tl.store(parts + index[:, None] * HEAD_SIZE + dim, mixed, mask=inside)
        tl.store(log_sums + index, peak + tl.log2(total), mask=real)


@triton.jit(do_not_specialize=["num_splits"])
def merge_splits(
    parts,  # [rows * heads, num_splits, HEAD_SIZE]
    log_sums,  # [rows * heads, num_splits]
    out,  # [rows * heads, HEAD_SIZE]
    num_splits,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    SPLITS_PAD: tl.constexpr,
):
    query = tl.program_id(0).to(tl.int64)
    split, dim = tl.arange(0, SPLITS_PAD), tl.arange(0, HEAD_PAD)
    index = query * num_splits + split
    log_sum = tl.load(log_sums + index, mask=split < num_splits, other=float("-inf"))
    weights = tl.exp2(log_sum - tl.max(log_sum, 0))
    inside = (split < num_splits)[:, None] & (dim < HEAD_SIZE)[None, :]
    part = tl.load(parts + index[:, None] * HEAD_SIZE + dim[None, :], mask=inside, other=0.0)
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + query * HEAD_SIZE + dim, merged, mask=dim < HEAD_SIZE)


@triton.jit
def silu_gate(gate_up, out, SIZE: tl.constexpr, AT_ONCE: tl.constexpr):
    """gate_up is [rows, 2 * SIZE] and out is [rows, SIZE]."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    gate = tl.load(gate_up + 2 * row * SIZE + column, mask=column < SIZE).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * SIZE + column, mask=column < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + column, gate * tl.sigmoid(gate) * up, mask=column < SIZE)
