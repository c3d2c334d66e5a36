"""The operations on the C kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cpu.attention import CpuAttention
from prefixgate_worker.model.backends.cpu.calls import Caller
from prefixgate_worker.model.backends.cpu.compiler import compile_library, constant
from prefixgate_worker.model.backends.cpu.products import PackedLinear, WeightMemory
from prefixgate_worker.model.backends.cpu.recurrence import CpuRecurrence
from prefixgate_worker.model.backends.cpu.replay import ReplayedStack
from prefixgate_worker.model.backends.cpu.rowwise import RmsNorm, SiluGate
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.operations import (
    Attention,
    Decoder,
    Forward,
    HeadNorm,
    Linear,
    Lookup,
    Norm,
    Recurrence,
    Stack,
)


class CpuBackend(TorchBackend):
    """It takes as many threads as torch has when it is made."""

    name = "cpu"
    is_exact = True

    def __init__(self) -> None:
        super().__init__(torch.float32, torch.device("cpu"))
        self._caller, self._weights = Caller(torch.get_num_threads()), WeightMemory()
        self._gate = SiluGate(self._caller)

    @property
    def rounding(self) -> str:
        return "fused" if constant(compile_library("products.c"), "fuses") else "unfused"

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return PackedLinear(weight, bias, self._weights, self._caller)

    def tied(self, weight: Tensor, bias: Tensor | None) -> tuple[Lookup, Linear]:
        linear = PackedLinear(weight, bias, self._weights, self._caller)
        return linear.look_up, linear

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return RmsNorm(weight, eps, self._caller)

    def head_norm(self, scales: Tensor, eps: float) -> HeadNorm:
        return RmsNorm(scales, eps, self._caller).in_place

    def gate(self, gate_up: Tensor) -> Tensor:
        return self._gate(gate_up)

    def attention(self, memory: KVMemory, batch: Batch) -> Attention:
        return CpuAttention(memory, batch, self._caller)

    def recurrence(self, memory: KVMemory, batch: Batch) -> Recurrence:
        return CpuRecurrence(memory, batch, self._caller)

    def stack(self, layers: Stack) -> Stack:
        return ReplayedStack(layers, self._caller)

    def prepare(self, decoder: Decoder, memory: KVMemory) -> Forward:
        return _torch_on_one_thread()(super().prepare(decoder, memory))


@contextmanager
def _torch_on_one_thread() -> Iterator[None]:
    """Its idle threads would spin beside ours, and its rounding depends on where they cut a row."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
