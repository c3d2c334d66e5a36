"""The operations on the Triton kernels. Products and norms are torch's."""

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cuda import kernels
from prefixgate_worker.model.backends.cuda.attention import TritonAttention, exact_shape
from prefixgate_worker.model.backends.cuda.graphs import GraphedForward, graph_shapes
from prefixgate_worker.model.backends.cuda.plan import Inputs, Shape
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import Heads
from prefixgate_worker.model.operations import Attention, Decoder, Forward

_GATES_AT_ONCE = 1024


class CudaBackend(TorchBackend):
    name = "triton"

    def __init__(self, dtype: torch.dtype, device: torch.device, *, graphs: bool = True) -> None:
        super().__init__(dtype, device)
        self._graphs = graphs

    def gate(self, gate_up: Tensor) -> Tensor:
        gate_up = gate_up.contiguous()
        rows, size = gate_up.shape[:-1], gate_up.shape[-1] // 2
        out = gate_up.new_empty(*rows, size)
        grid = rows.numel(), -(-size // _GATES_AT_ONCE)
        kernels.silu_gate[grid](gate_up, out, size, _GATES_AT_ONCE)
        return out

    def attention(self, memory: KVMemory, batch: Batch) -> Attention:
        def step(heads: Heads) -> tuple[Shape, Inputs]:
            shape = exact_shape(heads, batch)
            return shape, shape.unpack(shape.pack(batch, memory.block_size).to(self.device))

        return TritonAttention(memory, step)

    def prepare(self, decoder: Decoder, memory: KVMemory) -> Forward:
        if not decoder.is_static:
            return super().prepare(decoder, memory)
        (heads,) = {layer.heads for layer in decoder.layers}
        return GraphedForward(decoder, heads, memory, graph_shapes(heads) if self._graphs else [])
