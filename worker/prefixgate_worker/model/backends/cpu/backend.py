"""The operations on the C kernels."""

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cpu import dense
from prefixgate_worker.model.backends.cpu.attention import CpuAttention
from prefixgate_worker.model.backends.cpu.buffers import Buffers
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.operations import Attention, Linear, Lookup, Norm


class CpuBackend(TorchBackend):
    name = "cpu"

    def __init__(self) -> None:
        super().__init__(torch.float32, torch.device("cpu"))
        self._buffers = Buffers()

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        if weight.dtype == torch.bfloat16:
            return dense.PackedLinear(weight, bias, self._buffers)
        return super().linear(weight, bias)

    def tied(self, weight: Tensor, bias: Tensor | None) -> tuple[Lookup, Linear]:
        if weight.dtype == torch.bfloat16:
            linear = dense.PackedLinear(weight, bias, self._buffers)
            return linear.look_up, linear
        return super().tied(weight, bias)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return dense.RmsNorm(weight, eps, self._buffers)

    def gate(self, gate_up: Tensor) -> Tensor:
        return dense.silu_gate(gate_up, self._buffers)

    def attention(self, memory: KVMemory, batch: Batch) -> Attention:
        return CpuAttention(memory, batch, self._buffers)
