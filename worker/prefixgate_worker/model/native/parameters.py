"""Turns a checkpoint's tensors into a backend's operations, by the names of their modules."""

import torch
from torch import Tensor

from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.rope import pair_up
from prefixgate_worker.model.operations import Backend, HeadNorm, Linear, Norm
from prefixgate_worker.model.weights import Weights


class Parameters:
    def __init__(self, config: ModelConfig, weights: Weights, backend: Backend) -> None:
        self._config, self._weights, self._backend = config, weights, backend

    def embedding(self, module: str) -> Tensor:
        """In the type that it was stored in, which may be half the size of the activations'."""
        shape = self._config.vocab_size, self._config.hidden_size
        return self._weights.read(f"{module}.weight", *shape).to(self._backend.device, copy=True)

    def norm(self, module: str) -> Norm:
        weight = self._vector(module, "weight", self._config.hidden_size)
        return self._backend.norm(weight, self._config.norm_eps)

    def qk_norm(self, attention: str) -> HeadNorm:
        config = self._config
        q = self._vector(f"{attention}.q_norm", "weight", config.head_size)
        k = self._vector(f"{attention}.k_norm", "weight", config.head_size)
        scales = torch.cat([q.expand(config.num_heads, -1), k.expand(config.num_kv_heads, -1)])
        return self._backend.head_norm(scales, config.norm_eps)

    def linear(self, outputs: dict[str, int], inputs: int, biased: bool) -> Linear:
        """Joins the projections of one input, given with their sizes, into one product."""
        weight = torch.cat([self._read(m, "weight", size, inputs) for m, size in outputs.items()])
        biases = [self._vector(m, "bias", size) for m, size in outputs.items() if biased]
        return self._backend.linear(weight, torch.cat(biases) if biased else None)

    def _vector(self, module: str, kind: str, size: int) -> Tensor:
        return self._read(module, kind, size).to(self._backend.dtype, copy=True)

    def _read(self, module: str, kind: str, *shape: int) -> Tensor:
        tensor = self._weights.read(f"{module}.{kind}", *shape).to(self._backend.device)
        rotated = module.endswith(("q_proj", "k_proj", "q_norm", "k_norm"))
        return pair_up(tensor, self._config.head_size) if rotated else tensor
