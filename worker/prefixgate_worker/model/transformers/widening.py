"""Runs a model in float32, whatever type its weights have, without a float32 copy of them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_HALF = (torch.bfloat16, torch.float16)
# These read a part of a tensor, or none of it. What they return is widened when it is used.
_VIEWS = {"__get__", "__getitem__", "__len__", "dim", "numel", "size", "t", "transpose", "view"}
_PART_WEIGHTS = 1 << 20


class Widening(TorchFunctionMode):
    """Within it, each operation's half-precision arguments are widened just before it runs."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.embedding:
            return _widened(func(*args, **kwargs))
        if getattr(func, "__name__", "") in _VIEWS:
            result = func(*args, **kwargs)
            return _widened(result) if isinstance(result, torch.dtype) else result
        if func is F.linear and args[1].dim() == 2 and args[1].numel():
            return _linear(*args, **kwargs)
        return func(*map(_widened, args), **{name: _widened(x) for name, x in kwargs.items()})


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In parts, since a large vocabulary's matrix would take gigabytes."""
    parts = weight.split(max(1, _PART_WEIGHTS // weight.shape[1]))
    product = torch.cat([F.linear(x.float(), part.float()) for part in parts], dim=-1)
    return product if bias is None else product + bias


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in _HALF else value
    if isinstance(value, torch.dtype):
        return torch.float32 if value in _HALF else value
    return type(value)(map(_widened, value)) if type(value) in (list, tuple) else value
