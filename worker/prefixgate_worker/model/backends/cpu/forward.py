"""The forward pass on the C kernels: `Layer.forward`, in buffers that last for the step."""

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cpu import dense
from prefixgate_worker.model.backends.cpu.attention import CpuAttention
from prefixgate_worker.model.backends.torch.linear import Linear
from prefixgate_worker.model.batch import Batch, sampled_rows
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.decoder import Decoder, Layer


def cpu_forward(decoder: Decoder, memory: KVMemory, batch: Batch) -> Tensor:
    config = decoder.config
    token_ids, positions = torch.tensor([batch.token_ids, batch.positions])
    attention = CpuAttention(config, memory, batch, decoder.rope.rotations(positions))
    x = decoder.embed(token_ids)
    rows = Rows(config, x)
    *earlier, last = decoder.layers
    for layer in earlier:
        rows.finish(layer, attention(layer.index, rows.qkv(layer)))

    # Of the last layer, a row that is not sampled has to leave only its KV.
    if wanted := sampled_rows(batch):
        attended = attention(last.index, rows.qkv(last))
        x[wanted] = Rows(config, x[wanted]).finish(last, attended[wanted])
    else:
        attention.store(last.index, rows.qkv(last))
    return x


class Rows:
    """Adds layers' outputs to `x`, [rows, hidden_size]."""

    def __init__(self, config: ModelConfig, x: Tensor) -> None:
        self._x, self._eps = x, config.norm_eps
        self._normed = torch.empty_like(x)
        self._heads = x.new_empty(
            len(x), config.num_heads + 2 * config.num_kv_heads, config.head_size
        )
        self._qkv = self._heads.flatten(1)
        self._gate_up = x.new_empty(len(x), 2 * config.mlp_size)
        self._gated = x.new_empty(len(x), config.mlp_size)

    def qkv(self, layer: Layer) -> Tensor:
        dense.rms_norm(self._normed, self._x, layer.attention_norm, self._eps)
        _project(self._qkv, layer.qkv, self._normed, add=False)
        layer.normalize_qk(self._heads)
        return self._heads

    def finish(self, layer: Layer, attended: Tensor) -> Tensor:
        _project(self._x, layer.output, attended, add=True)
        dense.rms_norm(self._normed, self._x, layer.mlp_norm, self._eps)
        _project(self._gate_up, layer.gate_up, self._normed, add=False)
        dense.silu_gate(self._gated, self._gate_up)
        _project(self._x, layer.down, self._gated, add=True)
        return self._x


def _project(out: Tensor, linear: Linear, x: Tensor, *, add: bool) -> None:
    if isinstance(linear, dense.PackedLinear):
        linear.into(out, x, add=add)
    elif add:
        out.add_(linear(x))
    else:
        out.copy_(linear(x))
