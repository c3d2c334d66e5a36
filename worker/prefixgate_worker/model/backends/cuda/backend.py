"""The operations on the Triton kernels. Products and norms are torch's, unless it is exact."""

from functools import partial

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cuda import dense
from prefixgate_worker.model.backends.cuda.attention import TritonAttention, upload_waves
from prefixgate_worker.model.backends.cuda.graphs import GraphedForward, graph_shapes
from prefixgate_worker.model.backends.cuda.recurrence import TritonRecurrence
from prefixgate_worker.model.backends.cuda.tiling import Tiling
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import Heads
from prefixgate_worker.model.operations import (
    Attention,
    Decoder,
    Forward,
    HeadNorm,
    Linear,
    Norm,
    Recurrence,
)


class CudaBackend(TorchBackend):
    name = "triton"

    def __init__(
        self, dtype: torch.dtype, device: torch.device, graphs: bool = True, exact: bool = False
    ) -> None:
        super().__init__(dtype, device)
        self._graphs, self.is_exact = graphs, exact

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        """The inherited `tied` makes its product here too."""
        if not self.is_exact:
            return super().linear(weight, bias)
        weight = self._held(weight)
        bias = None if bias is None else self._held(bias)

        def linear(x: Tensor, add_to: Tensor | None = None) -> Tensor:
            product = dense.product(x, weight, bias)
            return product if add_to is None else add_to.add_(product)

        return linear

    def norm(self, weight: Tensor, eps: float) -> Norm:
        if not self.is_exact:
            return super().norm(weight, eps)
        return partial(dense.norm, scales=self._held(weight), eps=eps)

    def head_norm(self, scales: Tensor, eps: float) -> HeadNorm:
        if not self.is_exact:
            return super().head_norm(scales, eps)
        return partial(dense.head_norm, scales=self._held(scales), eps=eps)

    def gate(self, gate_up: Tensor) -> Tensor:
        return dense.gate(gate_up)

    def attention(self, memory: KVMemory, batch: Batch) -> Attention:
        return TritonAttention(
            memory, lambda heads: upload_waves(batch, self._tiling(heads, memory), self.device)
        )

    def recurrence(self, memory: KVMemory, batch: Batch) -> Recurrence:
        return TritonRecurrence(memory, batch)

    def prepare(self, decoder: Decoder, memory: KVMemory) -> Forward:
        if not decoder.is_static:
            return super().prepare(decoder, memory)
        (heads,) = {layer.heads for layer in decoder.layers}
        tiling = self._tiling(heads, memory)
        return GraphedForward(decoder, tiling, memory, graph_shapes(tiling) if self._graphs else [])

    def _tiling(self, heads: Heads, memory: KVMemory) -> Tiling:
        itemsize = max(self.dtype.itemsize, memory.dtype.itemsize)
        return Tiling(heads, memory.block_size, itemsize, self._num_processors(), self.is_exact)

    def _num_processors(self) -> int:
        if self.device.type != "cuda":  # Triton's interpreter
            return 8
        return int(torch.cuda.get_device_properties(self.device).multi_processor_count)

    def _held(self, parameter: Tensor) -> Tensor:
        return parameter.to(self.device, self.dtype).contiguous()
