"""Launches the kernels for products, norms and the gate.

cuBLAS and torch pick a kernel by the number of rows, and with it the order of each sum. Here
every choice depends on the weights alone.
"""

import triton
from torch import Tensor

from prefixgate_worker.model.backends.cuda import dense_kernels as kernels

_GATES_AT_ONCE = 1024
# With fewer outputs, wide tiles would leave most of a card idle in a decode step.
_MIN_OUTPUTS_FOR_WIDE_TILES = 16_384


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, rows, outputs = _aligned(x), x.shape[:-1], len(weight)
    out, tiles = x.new_empty(*rows, outputs), product_tiles(weight)
    # Rows first, so that the programs which read the same weights run together.
    grid = -(-rows.numel() // tiles["ROWS"]), -(-outputs // tiles["COLUMNS"])
    kernels.multiply[grid](x, weight, bias, out, rows.numel(), **tiles)
    return out


def product_tiles(weight: Tensor) -> dict[str, int]:
    """The compile-time arguments and launch options of `kernels.multiply`."""
    outputs, inputs = weight.shape
    is_wide = outputs >= _MIN_OUTPUTS_FOR_WIDE_TILES
    return {
        "INPUTS": inputs,
        "OUTPUTS": outputs,
        "ROWS": 64,
        "COLUMNS": 128 if is_wide else 64,
        "DEPTH": 128 // weight.itemsize,
        "num_warps": 4,
        "num_stages": 4 if is_wide else 6,  # 96 KiB of shared memory either way
    }


def norm(x: Tensor, scales: Tensor, eps: float) -> Tensor:
    x = _aligned(x)
    out = x.new_empty(x.shape)
    kernels.rms_norm[x.shape[:-1].numel(), 1](x, scales, out, eps, **norm_sizes(1, len(scales)))
    return out


def head_norm(heads: Tensor, scales: Tensor, eps: float) -> None:
    x = _aligned(heads)
    kernels.rms_norm[len(x), len(scales)](x, scales, x, eps, **norm_sizes(*x.shape[1:]))
    if x is not heads:
        heads.copy_(x)


def norm_sizes(heads: int, size: int) -> dict[str, int]:
    padded = triton.next_power_of_2(size)
    warps = min(max(padded // 512, 1), 8)
    return {"HEADS": heads, "SIZE": size, "SIZE_PAD": padded, "num_warps": warps}


def gate(gate_up: Tensor) -> Tensor:
    gate_up = _aligned(gate_up)
    rows, size = gate_up.shape[:-1], gate_up.shape[-1] // 2
    out = gate_up.new_empty(*rows, size)
    grid = rows.numel(), -(-size // _GATES_AT_ONCE)
    kernels.silu_gate[grid](gate_up, out, size, _GATES_AT_ONCE)
    return out


def _aligned(x: Tensor) -> Tensor:
    """For a pointer off 16 bytes Triton compiles another kernel, which sums in another order."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x
