"""RMS normalisation."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor


def make_norm(weight: Tensor, eps: float) -> Callable[[Tensor], Tensor]:
    """Returns the normalisation of [rows, size], scaled by `weight`."""
    size = len(weight)
    if weight.is_cuda or weight.dtype != torch.float32:
        return lambda x: F.rms_norm(x, (size,), weight, eps)

    # On the CPU F.rms_norm is a chain of small operators, whose fixed costs add up in decode.
    # x / sqrt(mean(x²) + eps) = x * sqrt(size) / hypot(|x|, sqrt(eps * size))
    gain, floor = weight * math.sqrt(size), math.sqrt(eps * size)
    floor_tensor, zero = torch.tensor(floor), torch.tensor(0.0)

    def norm(x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, 2, 1, True)
        if length.numel() == 1:
            return torch.addcmul(zero, x, gain, value=1 / math.hypot(length.item(), floor))
        return x.mul(gain).div_(length.hypot_(floor_tensor))

    return norm
