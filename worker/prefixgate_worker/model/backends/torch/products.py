"""Matrix products with fixed weights, through torch's public operators."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Product = Callable[[Tensor], Tensor]  # [rows, inputs] -> [rows, outputs]

_WIDENED_WEIGHTS = 1 << 20


def held(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """For float32 on a CPU, weights keep their stored type, which may be half the size."""
    keeps_type = not weight.is_cuda and dtype == torch.float32 and weight.itemsize < 4
    return weight if keeps_type else weight.to(dtype)


def make_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Product:
    """Returns the product with `weight`, [outputs, inputs], for activations of `dtype`."""
    weight, bias = held(weight, dtype), None if bias is None else bias.to(dtype)
    if weight.dtype == dtype:
        return lambda x: F.linear(x, weight, bias)
    parts = weight.split(max(1, _WIDENED_WEIGHTS // weight.shape[1]))  # Each stays in the cache.

    def product(x: Tensor) -> Tensor:
        out = torch.cat([F.linear(x, part.to(dtype)) for part in parts], dim=-1)
        return out if bias is None else out.add_(bias)

    return product
