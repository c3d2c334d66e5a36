"""Builds transformers' model from a checkpoint's tensors, without a second copy of them.

Left to itself, transformers would widen bfloat16 weights to float32, and keep whole files mapped.
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model.weights import CheckpointWeights

_MXFP4_PART = re.compile(r"(?<=_proj)_(blocks|scales)$")


class Reader:
    def __init__(
        self, weights: CheckpointWeights, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._weights, self._dtype, self._device = weights, dtype, device
        self._views: dict[tuple[int, torch.Size], str] = {}
        # Then matrices stay in their files and their types, until the backend packs them.
        self.leaves_matrices = device.type == "cpu" and dtype == torch.float32

    def build(self, kind: Any, config: Any) -> Any:
        names = {_MXFP4_PART.sub("", name) for name in self._weights}
        model, report = kind.from_pretrained(
            None,
            config=config,
            state_dict={name: _Unread(partial(self._read, name)) for name in names},
            dtype=self._dtype,
            attn_implementation="eager",
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        # transformers has put random numbers in their place.
        for name, stored, implied in sorted(report["mismatched_keys"]):
            raise ConfigError(
                f"weight {name} has shape {tuple(stored)}, but config.json implies {tuple(implied)}"
            )
        for name in sorted(report["missing_keys"]):
            raise ConfigError(f"the checkpoint has no weight {name}")
        return model.requires_grad_(False).to(self._device)

    def unload(self, model: Any) -> None:
        """Maps the matrices anew, so that the pages which were read leave the process."""
        for parameter in model.parameters():
            name = self._views.get((parameter.data_ptr(), parameter.shape))
            if name and self._is_unchanged(parameter, name):
                parameter.data = self._weights.view(name)

    def _is_unchanged(self, parameter: Tensor, name: str) -> bool:
        """Some families edit a weight as they load it."""
        rest = parameter.data.reshape(-1).view(torch.uint8)
        for piece in self._weights.pieces(name):
            if not torch.equal(rest[: len(piece)], piece):
                return False
            rest = rest[len(piece) :]
        return True

    def _expand_mxfp4(self, name: str) -> Tensor:
        """One expert at a time, into bfloat16, which holds each of its numbers exactly."""
        blocks, scales = (self._weights.view(f"{name}_{part}") for part in ("blocks", "scales"))
        experts, outputs, *inputs = blocks.shape
        shape = experts, 2 * math.prod(inputs), outputs
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=self._device)
        for target, *parts in zip(tensor.split(1), blocks.split(1), scales.split(1), strict=True):
            target.copy_(convert_moe_packed_tensors(*(part.to(self._device) for part in parts)))
        return tensor

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        if name not in self._weights:
            tensor = self._expand_mxfp4(name)
            return tensor if self.leaves_matrices else tensor.to(self._device, dtype)
        tensor = self._weights.view(name)
        if dtype.is_floating_point:
            self._weights.check_type(name, tensor)
            if self.leaves_matrices and tensor.dim() > 1:
                self._views[tensor.data_ptr(), tensor.shape] = name
                return tensor
        return tensor.to(self._device, dtype, copy=True)


@dataclass(frozen=True)
class _Unread:
    """Stands for a tensor, which transformers gets with `[...].to(device=, dtype=)`."""

    read: Callable[[torch.dtype], Tensor]

    def __getitem__(self, _: object) -> Self:
        return self

    def to(self, device: object, dtype: torch.dtype) -> Tensor:
        return self.read(dtype)
