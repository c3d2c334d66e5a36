"""The Llama family's forward pass: Llama, SmolLM2, Mistral, Qwen2 and Qwen3."""

import math
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.config import ModelConfig
from prefixgate_worker.model.linear import Linear, make_linear
from prefixgate_worker.model.weights import Weights


class Attention(Protocol):
    def __call__(self, layer: int, q: Tensor, kv: Tensor) -> Tensor:
        """Stores the step's keys and values, and attends each row to all up to its position.

        q is [rows, heads, head_size], kv is [rows, 2 * kv_heads, head_size], and the result is
        [rows, heads * head_size].
        """


class Decoder:
    def __init__(
        self, config: ModelConfig, weights: Weights, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.config, self.dtype, self.device = config, dtype, device
        load = _Loader(weights, dtype, device)
        shape = config.vocab_size, config.hidden_size
        self._embedding = weights.read("model.embed_tokens.weight", *shape).to(device, copy=True)
        if config.tied_embeddings and "lm_head.weight" not in weights:
            self._head = make_linear(self._embedding, None, dtype)
        else:
            self._head = load.linear({"lm_head": config.vocab_size}, config.hidden_size, False)
        self._layers = [_Layer(config, load, index) for index in range(config.num_layers)]
        self._norm = load.vector("model.norm.weight", config.hidden_size)
        self._frequencies = rope_frequencies(config).to(device)

    def forward(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        """Returns the last layer's output, [rows, hidden_size]."""
        x = F.embedding(token_ids, self._embedding).to(self.dtype)
        angles = positions[:, None, None] * self._frequencies  # [rows, 1, head_size / 2]
        cos, sin = angles.cos().to(self.dtype), angles.sin().to(self.dtype)
        cos, sin = torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)
        for layer in self._layers:
            layer.forward(x, cos, sin, attention)
        return x

    def logits(self, x: Tensor) -> Tensor:
        return self._head(F.rms_norm(x, self._norm.shape, self._norm, self.config.norm_eps))


class _Layer:
    def __init__(self, config: ModelConfig, load: "_Loader", index: int) -> None:
        self._config, self._index = config, index
        hidden, head, mlp = config.hidden_size, config.head_size, config.mlp_size
        q_size, kv_size = config.num_heads * head, config.num_kv_heads * head
        name = f"model.layers.{index}"
        a, m = f"{name}.self_attn", f"{name}.mlp"
        self._attention_norm = load.vector(f"{name}.input_layernorm.weight", hidden)
        self._qkv = load.linear(
            {f"{a}.q_proj": q_size, f"{a}.k_proj": kv_size, f"{a}.v_proj": kv_size},
            hidden,
            config.qkv_bias,
        )
        self._qk_norm = None
        if config.qk_norm:
            q_norm = load.vector(f"{a}.q_norm.weight", head).expand(config.num_heads, -1)
            k_norm = load.vector(f"{a}.k_norm.weight", head).expand(config.num_kv_heads, -1)
            self._qk_norm = torch.cat([q_norm, k_norm])
        self._output = load.linear({f"{a}.o_proj": hidden}, q_size, config.output_bias)
        self._mlp_norm = load.vector(f"{name}.post_attention_layernorm.weight", hidden)
        self._gate_up = load.linear(
            {f"{m}.gate_proj": mlp, f"{m}.up_proj": mlp}, hidden, config.mlp_bias
        )
        self._down = load.linear({f"{m}.down_proj": hidden}, mlp, config.mlp_bias)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attention: Attention) -> None:
        c = self._config
        qkv = self._qkv(F.rms_norm(x, (c.hidden_size,), self._attention_norm, c.norm_eps))
        qkv = qkv.view(len(x), -1, c.head_size)
        qk = qkv[:, : c.num_heads + c.num_kv_heads]
        if self._qk_norm is not None:
            torch.mul(F.rms_norm(qk, (c.head_size,), None, c.norm_eps), self._qk_norm, out=qk)
        swapped = qk.roll(c.head_size // 2, -1)
        qk.mul_(cos).addcmul_(swapped, sin)
        x += self._output(attention(self._index, qkv[:, : c.num_heads], qkv[:, c.num_heads :]))
        normed = F.rms_norm(x, (c.hidden_size,), self._mlp_norm, c.norm_eps)
        gate, up = self._gate_up(normed).chunk(2, dim=1)
        x += self._down(F.silu(gate).mul_(up))


def rope_frequencies(config: ModelConfig) -> Tensor:
    """Radians per position for each pair of a head's dimensions, [head_size / 2]."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
    frequencies: Tensor = 1.0 / config.rope_theta**exponents
    if (scaling := config.rope_scaling) is None:
        return frequencies
    # Llama 3 slows the pairs that turn few times in the original context, and blends in between.
    turns = scaling.original_context_tokens * frequencies / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies


class _Loader:
    def __init__(self, weights: Weights, dtype: torch.dtype, device: torch.device) -> None:
        self._weights, self._dtype, self._device = weights, dtype, device

    def vector(self, name: str, size: int) -> Tensor:
        return self._weights.read(name, size).to(self._device, self._dtype, copy=True)

    def linear(self, outputs: dict[str, int], inputs: int, biased: bool) -> Linear:
        """Joins projections of one input into one product."""
        read = self._weights.read
        weight = torch.cat(
            [
                read(f"{name}.weight", size, inputs).to(self._device)
                for name, size in outputs.items()
            ]
        )
        biases = [self.vector(f"{name}.bias", size) for name, size in outputs.items() if biased]
        return make_linear(weight, torch.cat(biases) if biased else None, self._dtype)
