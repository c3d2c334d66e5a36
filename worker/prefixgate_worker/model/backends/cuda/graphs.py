"""Runs a decoder's forward pass: small steps from CUDA graphs of it, the others eagerly."""

from typing import NamedTuple

import structlog
import torch
from torch import Tensor

from prefixgate_worker.model.backends.cuda.attention import (
    Launcher,
    Scratch,
    TritonAttention,
    upload_waves,
)
from prefixgate_worker.model.backends.cuda.inputs import pack, unpack
from prefixgate_worker.model.backends.cuda.plan import Plan, plan_wave
from prefixgate_worker.model.backends.cuda.tiling import Shape, Tiling
from prefixgate_worker.model.backends.cuda.waves import cut_waves
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.operations import Decoder

log = structlog.get_logger()

# Launching a layer's kernels takes longer than running them, up to a few hundred rows.
_DECODE_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_DRAFT_GRAPH_ROWS = (8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
_MIXED_GRAPH_ROWS = (16, 32, 64, 128, 192, 256, 384)
_GRAPH_INPUT_INTEGERS = 1 << 20


class _Graph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    output: Tensor
    scratch: Scratch  # A graph holds only the address of its memory.


class GraphedForward:
    def __init__(
        self, decoder: Decoder, tiling: Tiling, memory: KVMemory, shapes: list[Shape]
    ) -> None:
        """Captures graphs for `shapes`, which has those of fewest rows first."""
        self._decoder, self._tiling = decoder, tiling
        self._memory, self._device = memory, memory.device
        self._input = torch.zeros(_GRAPH_INPUT_INTEGERS, dtype=torch.int32, device=self._device)
        self._graphs = self._capture(shapes) if shapes else {}
        self._shapes = shapes if self._graphs else []

    def __call__(self, batch: Batch) -> Tensor:
        x, rows = self._replay(batch), batch.sampled_rows
        if x is None:
            x = self._launch(upload_waves(batch, self._tiling, self._device))
        if not rows:
            return x[:0]
        if rows[-1] - rows[0] + 1 == len(rows):
            return x[rows[0] : rows[-1] + 1]  # Uploading an index would wait for the device.
        return x[rows]

    def _replay(self, batch: Batch) -> Tensor | None:
        """Returns None if no graph holds the batch."""
        wave, *later = cut_waves(batch, self._tiling)
        needed = wave.shape(self._tiling)
        shape = next((shape for shape in self._shapes if _holds(shape, needed)), None)
        if later or shape is None:
            return None
        plan = plan_wave(wave, shape, self._tiling)
        packed, graph = pack(batch, wave.rows, plan, self._tiling), self._graphs[plan.shape]
        if len(packed) > len(self._input) or plan.first_parts[-1] > len(graph.scratch.parts):
            return None
        self._input[: len(packed)].copy_(packed)
        graph.graph.replay()
        return graph.output

    def _launch(self, waves: list[Launcher]) -> Tensor:
        """Computes every row, since a graph cannot depend on which of them are sampled."""
        token_ids = _joined([wave.inputs.token_ids for wave in waves])
        positions = _joined([wave.inputs.positions for wave in waves])
        attention = TritonAttention(self._memory, lambda _: waves)
        return self._decoder.forward(token_ids, positions, attention, None)

    def _capture(self, shapes: list[Shape]) -> dict[Shape, _Graph]:
        tiling, pool, graphs = self._tiling, torch.cuda.graph_pool_handle(), {}
        scratch = Scratch.of(max(map(tiling.max_parts, shapes)), tiling.heads, self._device)
        # Each shape has a second graph that shares, so that other steps are spared its launches.
        variants = [shape._replace(shares=shares) for shape in shapes for shares in (False, True)]
        # Largest first, so that the others fit in its memory. Only one runs at a time.
        for shape in reversed(variants):
            padding = pack(Batch.of([], 1), slice(0), Plan(shape, [], [], [], [0]), tiling)
            self._input[: len(padding)].copy_(padding)
            waves = [Launcher(shape, unpack(self._input, shape, tiling), tiling, scratch)]
            self._launch(waves)  # compiles, which a capture must not
            try:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                    output = self._launch(waves)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                log.error("CUDA GRAPHS ARE OFF: small steps will be slower", reason=str(error))
                return {}
            graphs[shape] = _Graph(graph, output, scratch)
        return graphs


def graph_shapes(tiling: Tiling) -> list[Shape]:
    decode = [Shape(rows, rows, 1) for rows in _DECODE_GRAPH_ROWS]
    # A tile for each row, because any number of the requests may have no draft.
    draft = [Shape(rows, rows, tiling.draft_rows) for rows in _DRAFT_GRAPH_ROWS]
    # Enough tiles for one long chunk, and for some requests decoding beside it.
    tile_rows = tiling.short_rows
    mixed = [Shape(rows, rows // tile_rows + rows // 4, tile_rows) for rows in _MIXED_GRAPH_ROWS]
    return sorted({*decode, *draft, *mixed})


def _holds(shape: Shape, needed: Shape) -> bool:
    has_room = needed.rows <= shape.rows and needed.tiles <= shape.tiles
    return has_room and needed.tile_rows == shape.tile_rows


def _joined(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
