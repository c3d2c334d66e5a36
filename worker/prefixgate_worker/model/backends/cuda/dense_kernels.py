"""Products, norms and the gate in Triton. None lets one row's arithmetic depend on another row."""

# Triton gives annotations a meaning of its own, so only its constants have them.
# mypy: disable-error-code="no-untyped-def,untyped-decorator"

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["num_rows"])  # One compiled kernel serves every number of rows.
def multiply(
    x,  # [num_rows, INPUTS]
    weight,  # [OUTPUTS, INPUTS]
    bias,  # [OUTPUTS], or None
    out,  # [num_rows, OUTPUTS]
    num_rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):
    """One program sums a tile of the output over all the inputs, from first to last."""
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)).to(tl.int64)[None, :]
    depth = tl.arange(0, DEPTH)
    xs, weights = x + row * INPUTS + depth[None, :], weight + column * INPUTS + depth[:, None]
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, INPUTS, DEPTH):
        inside = first + depth < INPUTS
        a = tl.load(xs + first, mask=(row < num_rows) & inside[None, :], other=0.0)
        b = tl.load(weights + first, mask=(column < OUTPUTS) & inside[:, None], other=0.0)
        sums = tl.dot(a, b, sums, input_precision="ieee")
    if bias is not None:
        sums += tl.load(bias + column, mask=column < OUTPUTS, other=0.0).to(tl.float32)
    tl.store(out + row * OUTPUTS + column, sums, mask=(row < num_rows) & (column < OUTPUTS))


@triton.jit
def rms_norm(
    x,  # [rows, HEADS, SIZE]
    scales,  # [the grid's heads, SIZE]
    out,  # like x, and may be x
    eps,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_PAD: tl.constexpr,
):
    """One program normalizes one head of one row. A plain norm has one head."""
    head, dim = tl.program_id(1), tl.arange(0, SIZE_PAD)
    offsets = (tl.program_id(0).to(tl.int64) * HEADS + head) * SIZE + dim
    values = tl.load(x + offsets, mask=dim < SIZE, other=0.0).to(tl.float32)
    scale = tl.load(scales + head * SIZE + dim, mask=dim < SIZE, other=0.0).to(tl.float32)
    normed = values * tl.rsqrt(tl.sum(values * values, 0) / SIZE + eps)
    tl.store(out + offsets, normed * scale, mask=dim < SIZE)


@triton.jit
def silu_gate(gate_up, out, SIZE: tl.constexpr, AT_ONCE: tl.constexpr):
    """gate_up is [rows, 2 * SIZE] and out is [rows, SIZE]."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * AT_ONCE + tl.arange(0, AT_ONCE)
    gate = tl.load(gate_up + 2 * row * SIZE + column, mask=column < SIZE).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * SIZE + column, mask=column < SIZE).to(tl.float32)
    tl.store(out + row * SIZE + column, gate * tl.sigmoid(gate) * up, mask=column < SIZE)
