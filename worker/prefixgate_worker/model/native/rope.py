"""Rotary position embeddings.

Hugging Face pairs dimension i of a head with i + head_size / 2. Here queries and keys are
reordered at load to make pairs adjacent, so that a rotation is one complex product. Their dot
products do not depend on the order.
"""

import math

import torch
from torch import Tensor

from prefixgate_worker.model.native.config import ModelConfig


class Rope:
    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        self._frequencies = _frequencies(config).to(device)

    def rotations(self, positions: Tensor) -> Tensor:
        """The cosine and sine of each pair's angle, [rows, head_size]."""
        # In float64, since libraries and processors differ in the last bit of a float32 cosine.
        angles = (positions[:, None] * self._frequencies).double()
        return torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1).float()


def pair_up(parameter: Tensor, head_size: int) -> Tensor:
    """Reorders the first axis, heads of `head_size` each, so that each pair is adjacent."""
    halves = parameter.view(-1, 2, head_size // 2, *parameter.shape[1:])
    return halves.transpose(1, 2).reshape(parameter.shape)


def _frequencies(config: ModelConfig) -> Tensor:
    """Radians per position for each pair, [head_size / 2]."""
    exponents = torch.arange(0, config.head_size, 2, dtype=torch.float32) / config.head_size
    frequencies: Tensor = 1.0 / config.rope_theta**exponents
    if (scaling := config.rope_scaling) is None:
        return frequencies
    # Llama 3 slows the pairs that turn few times in the original context, and blends in between.
    turns = scaling.original_context_tokens * frequencies / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
