"""Attention in Triton. Upper-case arguments are fixed at compile time; `_PAD` is a power of two."""

# Triton gives annotations a meaning of its own, so only its constants have them.
# mypy: disable-error-code="no-untyped-def,untyped-decorator"

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # Scores are in base 2, for exp2.
# Finite, so that a query which sees no key of a part gives 0, not NaN.
NO_PEAK = tl.constexpr(-1e30)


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

    # A row that must not see a position still multiplies its value, by 0. So a value that is not
    # finite, as after an overflow, moves its fault to the key, which a mask does hide.
    is_key = head < HEADS + KV_HEADS
    to_value = tl.where(is_key, KV_HEADS * HEAD_SIZE, 0)
    value = tl.load(source + to_value, mask=inside & (head >= HEADS), other=0.0)
    is_finite = tl.abs(value.to(tl.float32).to(kv.dtype.element_ty).to(tl.float32)) < float("inf")
    stored = tl.where(is_finite, x.to(tl.float32), tl.where(is_key, float("nan"), 0.0))

    slot = tl.load(slots + row).to(tl.int64)
    target = kv + (head - HEADS).to(tl.int64) * kv_head_stride + slot * HEAD_SIZE + dim
    if slot >= 0:
        tl.store(target, stored, mask=inside & (head >= HEADS))


@triton.jit
def _window_start(position, window, SLIDES: tl.constexpr):
    return tl.maximum(position + 1 - window, 0) if SLIDES else position // window * window


@triton.jit(do_not_specialize=["num_splits", "window"])
def attend(
    qkv,
    kv,
    kv_head_stride,
    tiles,  # [tiles, 6]: the fields of `plan.Tile`
    tables,
    positions,  # [rows]
    first_parts,  # [rows + 1]
    out,  # [rows, HEADS, HEAD_SIZE], for a tile that is its rows' whole context
    parts,  # [parts, HEADS, HEAD_SIZE], for any other
    log_sums,  # [parts, HEADS], in base 2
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
    SEGMENT: tl.constexpr,  # 0 unless exact
):
    """One program attends a tile's queries of one KV head to one split of the tile's positions.

    All query heads of the KV head go through the same products, so each key is read once for the
    whole group. A split is one even share of the positions, and gives one part. With `SEGMENT`, it
    is every `num_splits`th segment, and each gives a part of its own.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, tile = tl.program_id(0) % KV_HEADS, tiles + tl.program_id(0) // KV_HEADS * 6
    split = tl.program_id(1)
    num_rows = tl.load(tile + 1)
    if num_rows == 0:
        return
    tile_start, tile_stop = tl.load(tile + 2), tl.load(tile + 3)
    table, tile_part = tables + tl.load(tile + 4), tl.load(tile + 5)

    query, dim = tl.arange(0, QUERIES), tl.arange(0, HEAD_PAD)[None, :]
    # Spare queries take the last row's position, so that they widen no range of keys.
    row = (tl.load(tile) + tl.minimum(query // GROUP, num_rows - 1)).to(tl.int64)
    head = kv_head * GROUP + query % GROUP
    real = query // GROUP < num_rows
    q_index = row * (HEADS + 2 * KV_HEADS) + head
    inside = real[:, None] & (dim < HEAD_SIZE)
    q = tl.load(qkv + q_index[:, None] * HEAD_SIZE + dim, mask=inside, other=0.0)
    # Products take the wider type. Of two as wide they take the KV's, which then needs no cast.
    if q.dtype != kv.dtype.element_ty and q.dtype != tl.float32:
        q = q.to(tl.float32).to(kv.dtype.element_ty)
    position = tl.load(positions + row)

    if window is not None:
        earliest = _window_start(position, window, SLIDES)
        tile_start = tl.minimum(tl.maximum(tile_start, tl.min(earliest, 0)), tile_stop)
    tile_start = tile_start // KEYS * KEYS
    keys = kv + kv_head.to(tl.int64) * kv_head_stride
    values = kv + (kv_head + KV_HEADS).to(tl.int64) * kv_head_stride

    first_segment = tile_start // SEGMENT + split if SEGMENT else 0
    num_segments = tl.cdiv(tile_stop, SEGMENT) - first_segment if SEGMENT else 0
    for turn in range(tl.cdiv(num_segments, num_splits) if SEGMENT else 1):
        if SEGMENT:
            part = first_segment + turn * num_splits
            start = tl.maximum(part * SEGMENT, tile_start)
            end = tl.minimum((part + 1) * SEGMENT, tile_stop)
            kept = real & (position >= part * SEGMENT)
        else:
            part = tile_part + split
            span = tl.cdiv(tile_stop - tile_start, num_splits * KEYS) * KEYS
            start = tile_start + split * span
            end = tl.minimum(start + span, tile_stop)
            kept = real
        # Every query sees every key before the edge, so those need no mask. An exact kernel has
        # no second loop for them, because the compiler may round differently in each.
        ALL_MASKED: tl.constexpr = SEGMENT > 0 or window is not None
        edge = start
        if not ALL_MASKED:
            edge = tl.maximum(start, tl.minimum(end, tl.min(position, 0) + 1) // KEYS * KEYS)

        peak = tl.full((QUERIES,), NO_PEAK, tl.float32)
        total = tl.zeros((QUERIES,), tl.float32)
        if sinks is not None:  # Where no merge follows, the sink comes first, as a key of no value.
            peak = tl.where(tile_part < 0, tl.load(sinks + head) * LOG2_E, peak)
            total = tl.where(tile_part < 0, 1.0, total)
        mixed = tl.zeros((QUERIES, HEAD_PAD), tl.float32)
        for masked in tl.static_range(1 if ALL_MASKED else 0, 2):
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
                k = tl.load(keys + offsets, mask=written, other=0.0).to(q.dtype)
                v = tl.load(values + offsets, mask=written, other=0.0).to(q.dtype)
                scores = tl.dot(q, tl.trans(k), input_precision="ieee")
                if softcap is None:
                    scores *= scale * LOG2_E
                else:  # tanh(x) is 2 * sigmoid(2 * x) - 1.
                    capped = 2 * tl.sigmoid(scores * (2 * scale / softcap)) - 1
                    scores = capped * (softcap * LOG2_E)
                if masked:
                    seen = key[None, :] <= position[:, None]
                    if window is not None:
                        seen &= key[None, :] >= earliest[:, None]
                    scores = tl.where(seen, scores, float("-inf"))
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                total = total * fade + tl.sum(weights, 1)
                mixed *= fade[:, None]
                mixed = tl.dot(weights.to(v.dtype), v, mixed, input_precision="ieee")
                peak = new_peak

        total = tl.maximum(total, 1e-30)
        mixed /= total[:, None]
        stored = kept[:, None] & (dim < HEAD_SIZE)
        if SEGMENT == 0 and tile_part < 0:
            tl.store(out + (row * HEADS + head)[:, None] * HEAD_SIZE + dim, mixed, mask=stored)
        else:
            index = (tl.load(first_parts + row) + part).to(tl.int64) * HEADS + head
            tl.store(parts + index[:, None] * HEAD_SIZE + dim, mixed, mask=stored)
            tl.store(log_sums + index, peak + tl.log2(total), mask=kept)


@triton.jit(do_not_specialize=["window"])
def merge_parts(
    parts,
    log_sums,
    positions,
    first_parts,
    out,
    window,
    sinks,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    HEAD_PAD: tl.constexpr,
    AT_ONCE: tl.constexpr,
    SLIDES: tl.constexpr,
    SEGMENT: tl.constexpr,
):
    """One program folds the parts of one head of one row, in order and `AT_ONCE` at a time."""
    row, head = tl.program_id(0), tl.program_id(1)
    start, stop = tl.load(first_parts + row), tl.load(first_parts + row + 1)
    if start == stop:  # The row is padding, or `attend` has written its output.
        return
    if SEGMENT > 0 and window is not None:  # Earlier segments may not have been written.
        start += _window_start(tl.load(positions + row), window, SLIDES) // SEGMENT

    dim = tl.arange(0, HEAD_PAD)
    peak, total = tl.full((), NO_PEAK, tl.float32), tl.zeros((), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + head) * LOG2_E, total + 1
    mixed = tl.zeros((HEAD_PAD,), tl.float32)
    for first in range(start, stop, AT_ONCE):
        part = first + tl.arange(0, AT_ONCE)
        index = part.to(tl.int64) * HEADS + head
        log_sum = tl.load(log_sums + index, mask=part < stop, other=float("-inf"))
        inside = (part < stop)[:, None] & (dim < HEAD_SIZE)[None, :]
        value = tl.load(parts + index[:, None] * HEAD_SIZE + dim[None, :], mask=inside, other=0.0)
        new_peak = tl.maximum(peak, tl.max(log_sum, 0))
        weights, fade = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 0)
        mixed = mixed * fade + tl.sum(value * weights[:, None], 0)
        peak = new_peak
    target = out + (row.to(tl.int64) * HEADS + head) * HEAD_SIZE + dim
    tl.store(target, mixed / total, mask=dim < HEAD_SIZE)
