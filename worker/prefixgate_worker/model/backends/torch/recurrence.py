"""Convolutions and scans in plain torch, one chunk and one token at a time.

They run anywhere, and are what the faster implementations are checked against.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.recurrent_layers import (
    NORM_EPS,
    TILE_COLUMNS,
    ConvLayer,
    RecurrentLayer,
    ScanInputs,
    ScanLayer,
)
from prefixgate_worker.model.state_plan import ZEROS, StatePlan

# Takes a layer's flat state and some rows. Returns their output, and the state after them.
_Advance = Callable[[Tensor, slice], tuple[Tensor, Tensor]]


class TorchRecurrence:
    def __init__(self, planes: Tensor, plan: StatePlan) -> None:
        self._planes, self._plan = planes, plan
        self._pages = torch.tensor(plan.pages, device=planes.device)

    def conv(self, layer: ConvLayer, x: Tensor) -> Tensor:
        return self._run(layer, lambda state, rows: convolve(layer, state, x[rows]))

    def scan(self, layer: ScanLayer, inputs: ScanInputs) -> Tensor:
        return self._run(
            layer, lambda state, rows: scan(layer, state, ScanInputs(*(x[rows] for x in inputs)))
        )

    def _run(self, layer: RecurrentLayer, advance: _Advance) -> Tensor:
        outputs = []
        for row, source, first_stop, end_stop in self._plan.chunks:
            if source == ZEROS:
                state = self._planes.new_zeros(layer.state_floats)
            else:
                pieces, own = self._locate(layer, source)
                state = self._planes[pieces].flatten()[own]
            for end_row, target in self._plan.stops[first_stop:end_stop]:
                out, state = advance(state, slice(row, end_row))
                self._write(layer, target, state)
                outputs.append(out)
                row = end_row
        return torch.cat(outputs)

    def _write(self, layer: RecurrentLayer, table: int, state: Tensor) -> None:
        pieces, own = self._locate(layer, table)
        held = self._planes[pieces]
        held.view(-1)[own] = state
        self._planes[pieces] = held

    def _locate(self, layer: RecurrentLayer, table: int) -> tuple[tuple[Tensor, Tensor], slice]:
        """Returns the planes and pages that hold a layer's state, and its part of their floats."""
        num_planes, _, size = self._planes.shape
        first, skipped = divmod(layer.offset, size)
        end = -(-(layer.offset + layer.state_floats) // size)
        pieces = torch.arange(first, end, device=self._pages.device)
        pages = self._pages[table + pieces // num_planes]
        return (pieces % num_planes, pages), slice(skipped, skipped + layer.state_floats)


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
