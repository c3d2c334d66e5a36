"""The forward pass on the Triton kernels: small steps from CUDA graphs, the others eagerly."""

from typing import NamedTuple

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cuda import attention
from prefixgate_worker.model.backends.cuda.plan import Shape
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.decoder import Decoder

# Launching a layer's kernels takes longer than running them, up to a few hundred rows.
_DECODE_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MIXED_GRAPH_ROWS = (16, 32, 64, 128, 192, 256, 384)
_GRAPH_INPUT_INTEGERS = 1 << 20


class _Graph(NamedTuple):
    shape: Shape
    graph: torch.cuda.CUDAGraph
    output: Tensor


class TritonForward:
    def __init__(self, decoder: Decoder, memory: KVMemory) -> None:
        self._decoder, self._memory = decoder, memory
        self._graphs: list[_Graph] = []  # fewest rows first
        self._graph_input = torch.zeros(
            _GRAPH_INPUT_INTEGERS, dtype=torch.int32, device=decoder.device
        )

    def __call__(self, batch: Batch) -> Tensor:
        shape = attention.exact_shape(self._decoder.config, batch)
        graph = self._graph_for(batch, shape.tile_rows)
        shape = graph.shape if graph else shape
        packed = shape.pack(batch, self._memory.block_size)
        if graph is None or len(packed) > len(self._graph_input):
            return self._launch(shape, packed.to(self._decoder.device))
        self._graph_input[: len(packed)].copy_(packed)
        graph.graph.replay()
        return graph.output

    def capture_graphs(self) -> None:
        # Largest first, so that the others fit in its memory. Only one runs at a time.
        scratch = torch.cuda.graph_pool_handle()
        for shape in reversed(_graph_shapes(self._decoder.config)):
            padding = shape.pack(Batch.of([], 1), 1)
            self._graph_input[: len(padding)].copy_(padding)
            self._launch(shape, self._graph_input)  # compiles, which a capture must not
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=scratch, capture_error_mode="thread_local"):
                output = self._launch(shape, self._graph_input)
            self._graphs.insert(0, _Graph(shape, graph, output))

    def _graph_for(self, batch: Batch, tile_rows: int) -> _Graph | None:
        suitable = (graph for graph in self._graphs if graph.shape.tile_rows == tile_rows)
        return next((graph for graph in suitable if graph.shape.holds(batch)), None)

    def _launch(self, shape: Shape, packed: Tensor) -> Tensor:
        decoder, inputs = self._decoder, shape.unpack(packed)
        rotations = decoder.rope.rotations(inputs.positions)
        attend = attention.TritonAttention(decoder.config, self._memory, shape, inputs, rotations)
        return decoder.forward(inputs.token_ids, attend, attention.silu_gate)


def _graph_shapes(config: ModelConfig) -> list[Shape]:
    tile_rows = attention.rows_per_tile(config, attention.SHORT_QUERIES)
    decode = [Shape(rows, rows, 1) for rows in _DECODE_GRAPH_ROWS]
    # Enough tiles for one long chunk, and for some requests decoding beside it.
    mixed = [Shape(rows, rows // tile_rows + rows // 4, tile_rows) for rows in _MIXED_GRAPH_ROWS]
    return sorted(decode + mixed, key=lambda shape: shape.rows)
