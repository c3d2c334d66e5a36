"""Builds transformers' model from a checkpoint's tensors, without a second copy of them.

Left to itself, transformers would widen bfloat16 weights to float32, and keep whole files mapped.
"""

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
            if name and torch.equal(parameter, self._weights.view(name)):  # Some edit theirs.
                parameter.data = self._weights.view(name)

    def _read(self, name: str, dtype: torch.dtype) -> Tensor:
        if name not in self._weights:
            parts = (self._weights.view(f"{name}_{part}") for part in ("blocks", "scales"))
            # bfloat16 holds each of MXFP4's numbers exactly.
            tensor: Tensor = convert_moe_packed_tensors(*parts, rows_per_chunk=1 << 18)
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
