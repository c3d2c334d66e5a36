"""The Llama family's forward pass: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.backends.torch.linear import Linear, make_linear
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.rope import Rope, pair_up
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
        self.layers = [Layer(config, load, index) for index in range(config.num_layers)]
        self._norm = load.norm("model.norm")

    def embed(self, token_ids: Tensor) -> Tensor:
        return F.embedding(token_ids, self._embedding).to(self.dtype)

    def forward(self, token_ids: Tensor, attention: Attention, gate: Gate = silu_gate) -> Tensor:
        """Returns the last layer's output, [rows, hidden_size]."""
        x = self.embed(token_ids)
        for layer in self.layers:
            layer.forward(x, attention, gate)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(_normalize(x, self._norm, self.config))


class Layer:
    def __init__(self, config: ModelConfig, load: "_Loader", index: int) -> None:
        self._config, self.index = config, index
        hidden, head, mlp = config.hidden_size, config.head_size, config.mlp_size
        q_size, kv_size = config.num_heads * head, config.num_kv_heads * head
        self._qkv_shape = -1, config.num_heads + 2 * config.num_kv_heads, head
        name = f"model.layers.{index}"
        a, m = f"{name}.self_attn", f"{name}.mlp"
        self.attention_norm = load.norm(f"{name}.input_layernorm")
        self.qkv = load.linear(
            {f"{a}.q_proj": q_size, f"{a}.k_proj": kv_size, f"{a}.v_proj": kv_size},
            hidden,
            config.qkv_bias,
        )
        self._qk_norm = None
        if config.qk_norm:
            q_norm = load.vector(f"{a}.q_norm", "weight", head).expand(config.num_heads, -1)
            k_norm = load.vector(f"{a}.k_norm", "weight", head).expand(config.num_kv_heads, -1)
            self._qk_norm = torch.cat([q_norm, k_norm])
        self.output = load.linear({f"{a}.o_proj": hidden}, q_size, config.output_bias)
        self.mlp_norm = load.norm(f"{name}.post_attention_layernorm")
        self.gate_up = load.linear(
            {f"{m}.gate_proj": mlp, f"{m}.up_proj": mlp}, hidden, config.mlp_bias
        )
        self.down = load.linear({f"{m}.down_proj": hidden}, mlp, config.mlp_bias)

    def forward(self, x: Tensor, attention: Attention, gate: Gate) -> None:
        """Adds the layer's output to x, [rows, hidden_size]."""
        qkv = self.qkv(_normalize(x, self.attention_norm, self._config)).view(self._qkv_shape)
        self.normalize_qk(qkv)
        x.add_(self.output(attention(self.index, qkv)))
        x.add_(self.down(gate(self.gate_up(_normalize(x, self.mlp_norm, self._config)))))

    def normalize_qk(self, qkv: Tensor) -> None:
        if self._qk_norm is not None:
            qk = qkv[:, : len(self._qk_norm)]
            torch.mul(_normalize(qk, None, self._config), self._qk_norm, out=qk)


def _normalize(x: Tensor, weight: Tensor | None, config: ModelConfig) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], weight, config.norm_eps)


class _Loader:
    def __init__(
        self, config: ModelConfig, weights: Weights, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._config, self._weights, self._dtype, self._device = config, weights, dtype, device

    def vector(self, module: str, kind: str, size: int) -> Tensor:
        return self._read(module, kind, size).to(self._dtype, copy=True)

    def norm(self, module: str) -> Tensor:
        return self.vector(module, "weight", self._config.hidden_size)

    def linear(self, outputs: dict[str, int], inputs: int, biased: bool) -> Linear:
        """Joins the projections of one input, given with their sizes, into one product."""
        weight = torch.cat([self._read(m, "weight", size, inputs) for m, size in outputs.items()])
        biases = [self.vector(m, "bias", size) for m, size in outputs.items() if biased]
        return make_linear(weight, torch.cat(biases) if biased else None, self._dtype)

    def _read(self, module: str, kind: str, *shape: int) -> Tensor:
        tensor = self._weights.read(f"{module}.{kind}", *shape).to(self._device)
        rotated = module.endswith(("q_proj", "k_proj", "q_norm", "k_norm"))
        return pair_up(tensor, self._config.head_size) if rotated else tensor
