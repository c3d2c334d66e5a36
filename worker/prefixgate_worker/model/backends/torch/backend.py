"""The operations in plain torch. The other backends replace those that they have kernels for."""

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.backends.torch.attention import SdpaAttention
from prefixgate_worker.model.backends.torch.products import Product, held, make_product
from prefixgate_worker.model.backends.torch.recurrence import TorchRecurrence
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
from prefixgate_worker.model.state_plan import plan_states
from prefixgate_worker.model.windows import WindowedAttention


class TorchBackend:
    name = "sdpa"
    is_exact = False

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device

    @property
    def rounding(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return str(torch.backends.cpu.get_cpu_capability())

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return _adding(make_product(weight, bias, self.dtype))

    def tied(self, weight: Tensor, bias: Tensor | None) -> tuple[Lookup, Linear]:
        table = held(weight, self.dtype)
        return lambda ids: F.embedding(ids, table).to(self.dtype), self.linear(table, bias)

    def norm(self, weight: Tensor, eps: float) -> Norm:
        weight = weight.to(self.dtype)
        return lambda x: F.rms_norm(x, weight.shape, weight, eps)

    def head_norm(self, scales: Tensor, eps: float) -> HeadNorm:
        def normalize(heads: Tensor) -> None:
            first = heads[:, : len(scales)]
            torch.mul(F.rms_norm(first, first.shape[-1:], eps=eps), scales, out=first)

        return normalize

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate).mul_(up)

    def attention(self, memory: KVMemory, batch: Batch) -> Attention:
        return SdpaAttention(memory, batch)

    def recurrence(self, memory: KVMemory, batch: Batch) -> Recurrence:
        return TorchRecurrence(memory.state_planes, plan_states(batch, memory))

    def stack(self, layers: Stack) -> Stack:
        return layers

    def prepare(self, decoder: Decoder, memory: KVMemory) -> Forward:
        def forward(batch: Batch) -> Tensor:
            inputs = torch.tensor([batch.token_ids, batch.positions], device=self.device)
            attention = (
                WindowedAttention(self.attention, memory, batch)
                if memory.window_views
                else self.attention(memory, batch)
            )
            wanted = None if len(batch.sampled_rows) == len(batch.slots) else batch.sampled_rows
            recurrence = self.recurrence(memory, batch) if decoder.state_floats else None
            return decoder.forward(inputs[0], inputs[1], attention, wanted, recurrence)

        return forward


def _adding(product: Product) -> Linear:
    def linear(x: Tensor, add_to: Tensor | None = None) -> Tensor:
        return product(x) if add_to is None else add_to.add_(product(x))

    return linear
