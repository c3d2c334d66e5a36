"""The arithmetic of a convolution and of a scan, in plain torch, on one sequence's state."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.recurrent_layers import (
    NORM_EPS,
    TILE_COLUMNS,
    ConvLayer,
    ScanInputs,
    ScanLayer,
)


def convolve(layer: ConvLayer, state: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output for consecutive rows, and the flat state after them."""
    inputs = torch.cat([state.view(layer.history, layer.channels), x.float()])
    out = inputs.new_zeros(x.shape) if layer.bias is None else layer.bias.repeat(len(x), 1)
    for tap, weight in enumerate(layer.weight):
        out.addcmul_(inputs.narrow(0, tap * layer.dilation, len(x)), weight)
    return (F.silu(out) if layer.has_silu else out).to(x.dtype), inputs[len(x) :].flatten()


def scan(layer: ScanLayer, state: Tensor, inputs: ScanInputs) -> tuple[Tensor, Tensor]:
    """Returns the output for consecutive rows, and the flat state after them."""
    (heads, key_heads, key_size, _), rates = layer.shape, layer.rates
    q, k, v, log_decay, beta = (x.float() for x in inputs)
    if layer.normalizes:
        q, k = (x * (x.square().sum(2, keepdim=True) + NORM_EPS).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(heads // key_heads, dim=1) for x in (q * layer.scale, k))
    tiles = state.view(heads, -1).split(key_size * TILE_COLUMNS, dim=1)
    matrix = torch.cat([tile.unflatten(1, (key_size, -1)) for tile in tiles], dim=2)
    out = v.new_empty(v.shape)
    for row in range(len(v)):
        log = log_decay[row, :, :, None] if rates is None else rates * beta[row, :, None]
        # A decay near 1 has few digits of its own, and its error would build up over the tokens.
        change = matrix * log.expm1()
        value = v[row, :, None]
        if layer.is_delta:
            value = value - k[row, :, None] @ (matrix + change)
        matrix += change.addcmul_(k[row, :, :, None], value * beta[row, :, None])
        out[row] = (q[row, :, None] @ matrix)[:, 0]
    if layer.skip is not None:
        out.addcmul_(v, layer.skip)
    flat = torch.cat([tile.flatten(1) for tile in matrix.split(TILE_COLUMNS, dim=2)], dim=1)
    return out.to(inputs.v.dtype), flat.flatten()
