"""Runs a decoder's forward pass: small steps from CUDA graphs of it, the others eagerly."""

from typing import NamedTuple

import structlog
import torch
from torch import Tensor

from prefixgate_worker.model.backends.cuda import attention
from prefixgate_worker.model.backends.cuda.plan import Shape
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import Heads
from prefixgate_worker.model.operations import Decoder

log = structlog.get_logger()

# Launching a layer's kernels takes longer than running them, up to a few hundred rows.
_DECODE_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MIXED_GRAPH_ROWS = (16, 32, 64, 128, 192, 256, 384)
_GRAPH_INPUT_INTEGERS = 1 << 20


class _Graph(NamedTuple):
    shape: Shape
    graph: torch.cuda.CUDAGraph
    output: Tensor


class GraphedForward:
    def __init__(
        self, decoder: Decoder, heads: Heads, memory: KVMemory, shapes: list[Shape]
    ) -> None:
        """Captures a graph for each of `shapes`, which has those of fewest rows first."""
        self._decoder, self._heads = decoder, heads
        self._memory, self._device = memory, memory.device
        self._input = torch.zeros(_GRAPH_INPUT_INTEGERS, dtype=torch.int32, device=self._device)
        self._graphs = self._capture(shapes) if shapes else []

    def __call__(self, batch: Batch) -> Tensor:
        x, rows = self._all_rows(batch), batch.sampled_rows
        if not rows:
            return x[:0]
        if rows[-1] - rows[0] + 1 == len(rows):
            return x[rows[0] : rows[-1] + 1]  # Uploading an index would wait for the device.
        return x[rows]

    def _all_rows(self, batch: Batch) -> Tensor:
        shape = attention.exact_shape(self._heads, batch)
        graph = self._graph_for(batch, shape.tile_rows)
        shape = graph.shape if graph else shape
        packed = shape.pack(batch, self._memory.block_size)
        if graph is None or len(packed) > len(self._input):
            return self._launch(shape, packed.to(self._device))
        self._input[: len(packed)].copy_(packed)
        graph.graph.replay()
        return graph.output

    def _graph_for(self, batch: Batch, tile_rows: int) -> _Graph | None:
        suitable = (graph for graph in self._graphs if graph.shape.tile_rows == tile_rows)
        return next((graph for graph in suitable if graph.shape.holds(batch)), None)

    def _launch(self, shape: Shape, packed: Tensor) -> Tensor:
        """Computes every row, since a graph cannot depend on which of them are sampled."""
        inputs = shape.unpack(packed)
        attend = attention.TritonAttention(self._memory, lambda _: (shape, inputs))
        return self._decoder.forward(inputs.token_ids, inputs.positions, attend, None)

    def _capture(self, shapes: list[Shape]) -> list[_Graph]:
        # Largest first, so that the others fit in its memory. Only one runs at a time.
        scratch = torch.cuda.graph_pool_handle()
        graphs: list[_Graph] = []
        for shape in reversed(shapes):
            padding = shape.pack(Batch.of([], 1), 1)
            self._input[: len(padding)].copy_(padding)
            self._launch(shape, self._input)  # compiles, which a capture must not
            try:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, pool=scratch, capture_error_mode="thread_local"):
                    output = self._launch(shape, self._input)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                log.error("CUDA GRAPHS ARE OFF: small steps will be slower", reason=str(error))
                return []
            graphs.insert(0, _Graph(shape, graph, output))
        return graphs


def graph_shapes(heads: Heads) -> list[Shape]:
    tile_rows = attention.rows_per_tile(heads, attention.SHORT_QUERIES)
    decode = [Shape(rows, rows, 1) for rows in _DECODE_GRAPH_ROWS]
    # Enough tiles for one long chunk, and for some requests decoding beside it.
    mixed = [Shape(rows, rows // tile_rows + rows // 4, tile_rows) for rows in _MIXED_GRAPH_ROWS]
    return sorted(decode + mixed, key=lambda shape: shape.rows)
