"""Convolutions and scans in plain torch, one chunk and one token at a time.

They run anywhere, and are what the faster implementations are checked against.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from prefixgate_worker.model.recurrent_layers import (
    ConvLayer,
    RecurrentLayer,
    ScanInputs,
    ScanLayer,
)
from prefixgate_worker.model.recurrent_math import convolve, scan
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
