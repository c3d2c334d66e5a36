"""The Llama family's forward pass: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.config import ModelConfig
from prefixgate_worker.model.linear import Linear, make_linear
from prefixgate_worker.model.norm import make_norm
from prefixgate_worker.model.rope import Rope, pair_up
from prefixgate_worker.model.weights import Weights

Gate = Callable[[Tensor], Tensor]  # [rows, 2 * mlp_size] -> [rows, mlp_size]


class Attention(Protocol):
    """One step's attention, which knows the rows' positions and blocks."""

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        """Rotates queries and keys, stores the KV, and attends each row to all up to its position.

        qkv is [rows, heads + 2 * kv_heads, head_size], and may be overwritten. The result is
        [rows, heads * head_size].
        """


def silu_gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


class Decoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.config, self.dtype, self.device = config, dtype, device
        self.rope = Rope(config, device)
        load = _Loader(config, weights, dtype, device)
        shape = config.vocab_size, config.hidden_size
        self._embedding = weights.read("model.embed_tokens.weight", *shape).to(device, copy=True)
        if config.tied_embeddings and "lm_head.weight" not in weights:
            self._head = make_linear(self._embedding, None, dtype)
        else:
            self._head = load.linear({"lm_head": config.vocab_size}, config.hidden_size, False)
        self._layers = [_Layer(config, load, index) for index in range(config.num_layers)]
        self._norm = load.norm("model.norm")

    def forward(self, token_ids: Tensor, attention: Attention, gate: Gate = silu_gate) -> Tensor:
        """Returns the last layer's output, [rows, hidden_size]."""
        x = F.embedding(token_ids, self._embedding).to(self.dtype)
        for layer in self._layers:
            layer.forward(x, attention, gate)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(self._norm(x))


class _Layer:
    def __init__(self, config: ModelConfig, load: "_Loader", index: int) -> None:
        self._config, self._index = config, index
        hidden, head, mlp = config.hidden_size, config.head_size, config.mlp_size
        q_size, kv_size = config.num_heads * head, config.num_kv_heads * head
        self._qkv_shape = -1, config.num_heads + 2 * config.num_kv_heads, head
        name = f"model.layers.{index}"
        a, m = f"{name}.self_attn", f"{name}.mlp"
        self._attention_norm = load.norm(f"{name}.input_layernorm")
        self._qkv = load.linear(
            {f"{a}.q_proj": q_size, f"{a}.k_proj": kv_size, f"{a}.v_proj": kv_size},
            hidden,
            config.qkv_bias,
        )
        self._qk_norm = None
        if config.qk_norm:
            q_norm = load.vector(f"{a}.q_norm", "weight", head).expand(config.num_heads, -1)
            k_norm = load.vector(f"{a}.k_norm", "weight", head).expand(config.num_kv_heads, -1)
            self._qk_norm = torch.cat([q_norm, k_norm])
        self._output = load.linear({f"{a}.o_proj": hidden}, q_size, config.output_bias)
        self._mlp_norm = load.norm(f"{name}.post_attention_layernorm")
        self._gate_up = load.linear(
            {f"{m}.gate_proj": mlp, f"{m}.up_proj": mlp}, hidden, config.mlp_bias
        )
        self._down = load.linear({f"{m}.down_proj": hidden}, mlp, config.mlp_bias)

    def forward(self, x: Tensor, attention: Attention, gate: Gate) -> None:
        """Adds the layer's output to x, [rows, hidden_size]."""
        qkv = self._qkv(self._attention_norm(x)).view(self._qkv_shape)
        if self._qk_norm is not None:
            qk = qkv[:, : len(self._qk_norm)]
            normed = F.rms_norm(qk, qk.shape[-1:], eps=self._config.norm_eps)
            torch.mul(normed, self._qk_norm, out=qk)
        x.add_(self._output(attention(self._index, qkv)))
        x.add_(self._down(gate(self._gate_up(self._mlp_norm(x)))))


class _Loader:
    def __init__(
        self, config: ModelConfig, weights: Weights, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._config, self._weights, self._dtype, self._device = config, weights, dtype, device

    def vector(self, module: str, kind: str, size: int) -> Tensor:
        return self._read(module, kind, size).to(self._dtype, copy=True)

    def norm(self, module: str) -> Callable[[Tensor], Tensor]:
        weight = self.vector(module, "weight", self._config.hidden_size)
        return make_norm(weight, self._config.norm_eps)

    def linear(self, outputs: dict[str, int], inputs: int, biased: bool) -> Linear:
        """Joins the projections of one input, given with their sizes, into one product."""
        weight = torch.cat([self._read(m, "weight", size, inputs) for m, size in outputs.items()])
        biases = [self.vector(m, "bias", size) for m, size in outputs.items() if biased]
        return make_linear(weight, torch.cat(biases) if biased else None, self._dtype)

    def _read(self, module: str, kind: str, *shape: int) -> Tensor:
        tensor = self._weights.read(f"{module}.{kind}", *shape).to(self._device)
        rotated = module.endswith(("q_proj", "k_proj", "q_norm", "k_norm"))
        return pair_up(tensor, self._config.head_size) if rotated else tensor
