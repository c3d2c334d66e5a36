"""Convolutions and scans in Triton, as recurrent_layers.py defines them.

A program takes some columns of one chunk through all its tokens. No row's arithmetic depends on
the other chunks, or on where its own chunk was cut.

`plan` is a `StatePlan` as one array: the chunks, the stops from `first_stop`, and the pages from
`first_page`. `planes` is `KVMemory.state_planes`, and the three arguments after it are its shape.
"""

# Triton gives annotations a meaning of its own, so only its constants have them.
# mypy: disable-error-code="no-untyped-def,untyped-decorator"

import triton
import triton.language as tl

# One compiled kernel serves every layer, step and size of pool.
_VARYING = ["first_stop", "first_page", "num_planes", "num_pages", "piece_floats", "offset"]


@triton.jit
def _locate(planes, num_planes, num_pages, piece_floats, table, index, mask):
    """Returns the addresses of a state's floats. `table` points to the state's pages."""
    piece = index // piece_floats
    page = tl.load(table + piece // num_planes, mask=mask, other=0)
    plane = (piece % num_planes).to(tl.int64)
    return planes + (plane * num_pages + page) * piece_floats + index % piece_floats


@triton.jit
def _exp_minus_1(x):
    """Keeps all its digits near 0. There, the error of exp(x) would build up over the tokens."""
    tail = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x / 5040))
    return tl.where(tl.abs(x) < 0.35, x + x * x * (1 / 2 + x * (1 / 6 + x * tail)), tl.exp(x) - 1)


@triton.jit
def _conv_inputs(
    x, stride, planes, num_planes, num_pages, piece_floats, table, has_source, offset, first_row,
    row, column, mask, CHANNELS: tl.constexpr, HISTORY: tl.constexpr,
):  # fmt: skip
    """Returns the inputs of these rows. Those before the chunk's first come from its source."""
    is_own = row >= first_row
    own = tl.load(x + row.to(tl.int64) * stride + column, mask=mask & is_own, other=0.0)
    is_kept = mask & (row < first_row) & has_source
    index = offset + tl.minimum(row - first_row + HISTORY, HISTORY) * CHANNELS + column
    kept = _locate(planes, num_planes, num_pages, piece_floats, table, index, is_kept)
    return tl.where(is_own, own.to(tl.float32), tl.load(kept, mask=is_kept, other=0.0))


@triton.jit(do_not_specialize=_VARYING)
def convolve(
    plan,
    first_stop,
    first_page,
    planes,
    num_planes,
    num_pages,
    piece_floats,
    offset,
    out,  # [rows, CHANNELS]
    weight,  # [TAPS, CHANNELS]
    bias,  # [CHANNELS], or None
    x,  # [rows, CHANNELS]
    stride,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    DILATION: tl.constexpr,
    HAS_SILU: tl.constexpr,
    HISTORY_PAD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    HISTORY: tl.constexpr = (TAPS - 1) * DILATION
    chunk = plan + 4 * tl.program_id(0)
    first_row, source = tl.load(chunk), tl.load(chunk + 1)
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    table, is_column, start = plan + first_page + source, column < CHANNELS, first_row
    for stop in range(tl.load(chunk + 2), tl.load(chunk + 3)):
        end = tl.load(plan + first_stop + 2 * stop)
        for top in range(start, end, ROWS):
            row = top + tl.arange(0, ROWS)[:, None]
            inside = (row < end) & is_column
            sums = tl.zeros((ROWS, COLUMNS), tl.float32)
            if bias is not None:
                sums += tl.load(bias + column, mask=is_column, other=0.0)
            for tap in tl.static_range(TAPS):
                inputs = _conv_inputs(
                    x, stride, planes, num_planes, num_pages, piece_floats, table, source >= 0,
                    offset, first_row, row - HISTORY + tap * DILATION, column, inside, CHANNELS,
                    HISTORY,
                )  # fmt: skip
                sums += inputs * tl.load(weight + tap * CHANNELS + column, is_column, other=0.0)
            if HAS_SILU:
                sums *= tl.sigmoid(sums)
            tl.store(out + row.to(tl.int64) * CHANNELS + column, sums, mask=inside)

        age = tl.arange(0, HISTORY_PAD)[:, None]
        is_kept = (age < HISTORY) & is_column
        last = _conv_inputs(
            x, stride, planes, num_planes, num_pages, piece_floats, table, source >= 0, offset,
            first_row, end - HISTORY + age, column, is_kept, CHANNELS, HISTORY,
        )  # fmt: skip
        tl.debug_barrier()  # The target may be the source, which other threads are still reading.
        target = plan + first_page + tl.load(plan + first_stop + 2 * stop + 1)
        index = offset + age * CHANNELS + column
        into = _locate(planes, num_planes, num_pages, piece_floats, target, index, is_kept)
        tl.store(into, last, mask=is_kept)
        start = end


@triton.jit(do_not_specialize=_VARYING)
def scan(
    plan,
    first_stop,
    first_page,
    planes,
    num_planes,
    num_pages,
    piece_floats,
    offset,
    out,  # [rows, HEADS, VALUE_SIZE]
    rates,  # or None, like the next
    skip,
    scale,
    eps,
    q,
    q_stride,
    k,
    k_stride,
    v,
    v_stride,
    log_decay,  # None if there are rates
    decay_stride,
    beta,
    beta_stride,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    IS_DELTA: tl.constexpr,
    DECAYS_BY_KEY: tl.constexpr,
    NORMALIZES: tl.constexpr,
    KEY_PAD: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One program keeps a tile of one head's matrix in its registers."""
    chunk, head = plan + 4 * tl.program_id(0), tl.program_id(1)
    start, source, left = tl.load(chunk), tl.load(chunk + 1), tl.program_id(2) * COLUMNS
    key, column = tl.arange(0, KEY_PAD), left + tl.arange(0, COLUMNS)
    is_key, is_column = key < KEY_SIZE, column < VALUE_SIZE
    inside = is_key[:, None] & is_column[None, :]
    keys, values = head // (HEADS // KEY_HEADS) * KEY_SIZE + key, head * VALUE_SIZE + column
    index = offset + (head * VALUE_SIZE + left) * KEY_SIZE
    index += key[:, None] * tl.minimum(VALUE_SIZE - left, COLUMNS) + (column - left)[None, :]

    table, is_kept = plan + first_page + source, inside & (source >= 0)
    kept = _locate(planes, num_planes, num_pages, piece_floats, table, index, is_kept)
    matrix = tl.load(kept, mask=is_kept, other=0.0)
    if rates is not None:
        elements = (head * KEY_SIZE + key[:, None]) * VALUE_SIZE + column[None, :]
        own_rates = tl.load(rates + elements, mask=inside, other=0.0)
    for stop in range(tl.load(chunk + 2), tl.load(chunk + 3)):
        end = tl.load(plan + first_stop + 2 * stop)
        for each in range(start, end):
            row = tl.cast(each, tl.int64)
            query = tl.load(q + row * q_stride + keys, mask=is_key, other=0.0).to(tl.float32)
            own_key = tl.load(k + row * k_stride + keys, mask=is_key, other=0.0).to(tl.float32)
            value = tl.load(v + row * v_stride + values, mask=is_column, other=0.0).to(tl.float32)
            if NORMALIZES:
                query *= tl.rsqrt(tl.sum(query * query, 0) + eps)
                own_key *= tl.rsqrt(tl.sum(own_key * own_key, 0) + eps)
            if rates is not None:
                step = tl.load(beta + row * beta_stride + values, is_column, 0.0).to(tl.float32)
                log = own_rates * step[None, :]
            else:
                step = tl.load(beta + row * beta_stride + head).to(tl.float32)
                logs = log_decay + row * decay_stride
                if DECAYS_BY_KEY:
                    log = tl.load(logs + head * KEY_SIZE + key, is_key, 0.0).to(tl.float32)[:, None]
                else:
                    log = tl.load(logs + head).to(tl.float32)
            change, added = matrix * _exp_minus_1(log), value
            if IS_DELTA:
                added = value - tl.sum((matrix + change) * own_key[:, None], 0)
            matrix += change + own_key[:, None] * (added * step)[None, :]
            result = tl.sum(matrix * (query * scale)[:, None], 0)
            if skip is not None:
                result += value * tl.load(skip + values, mask=is_column, other=0.0)
            tl.store(out + row * HEADS * VALUE_SIZE + values, result, mask=is_column)

        target = plan + first_page + tl.load(plan + first_stop + 2 * stop + 1)
        into = _locate(planes, num_planes, num_pages, piece_floats, target, index, inside)
        tl.store(into, matrix, mask=inside)
        start = end
