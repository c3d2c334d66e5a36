"""A mixture of experts on a backend's products, for any family that uses transformers' layout."""

from typing import Any

import torch
from torch import Tensor

from prefixgate_worker.model.operations import Backend, Linear
from prefixgate_worker.model.transformers import pages


def is_experts(module: Any) -> bool:
    """Whether the class has transformers' `use_experts_implementation`."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def matrix_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


class Experts:
    def __init__(self, module: Any, backend: Backend) -> None:
        self._up, self._down = (_products(module, name, backend) for name in matrix_names(module))
        self._activate = module._apply_gate if module.has_gate else module.act_fn
        self._norm = module._apply_post_expert_norm if module.has_post_expert_norm else None

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[rows, size], and twice [rows, experts for each row] -> [rows, size]"""
        experts, order = top_k_index.flatten().sort(stable=True)
        used, counts = experts.unique_consecutive(return_counts=True)
        inputs = hidden_states[order // top_k_index.shape[1]].split(counts.tolist())
        pairs = zip(used.tolist(), inputs, strict=True)
        outputs = torch.cat([self._down[e](self._activate(self._up[e](x))) for e, x in pairs])
        if self._norm:
            outputs = self._norm(outputs, experts)
        by_row = outputs[order.argsort()].unflatten(0, top_k_index.shape)
        weighted: Tensor = by_row.mul_(top_k_weights[..., None]).sum(dim=1)
        return weighted


def _products(module: Any, name: str, backend: Backend) -> list[Linear]:
    """Takes the module's weights, one expert at a time."""
    weights, products = getattr(module, name).data, []
    biases = getattr(module, f"{name}_bias") if module.has_bias else [None] * len(weights)
    for stored, bias in zip(weights, biases, strict=True):
        weight = pages.moved(stored).T.contiguous() if module.is_transposed else pages.moved(stored)
        bias = None if bias is None else bias.to(backend.dtype, copy=True)
        products.append(backend.linear(weight, bias))
    return products
