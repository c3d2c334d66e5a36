"""The usual rotation of queries and keys, in 7 operations for transformers' 16."""

import inspect
from functools import cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor

_PARAMETERS = ["q", "k", "cos", "sin"]


def swap_rotation(attention: Any) -> None:
    """Uses the slot that transformers has for a kernel, if what is there computes the same."""
    slot = getattr(attention, "_kernel_funcs", {}).get("rotary_pos_emb")
    if slot is None or [*inspect.signature(slot.forward).parameters][:4] != _PARAMETERS:
        return
    theirs = slot.forward

    def ours(
        _: object, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *more: Any, **named: Any
    ) -> Any:
        size = q.shape[-1]
        if more or named or cos.shape != (1, q.shape[2], size):
            return theirs(q, k, cos, sin, *more, **named)
        sin = sin * _signs(size)
        return [x.roll(size // 2, -1).mul_(sin).addcmul_(x, cos) for x in (q, k)]

    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 2, 3, 8, generator=generator)
    cos, sin = torch.randn(2, 1, 3, 8, generator=generator)
    try:
        pairs = zip(ours(slot, q, k, cos, sin), theirs(q, k, cos, sin), strict=True)
    except RuntimeError:  # It takes other shapes.
        return
    if all(torch.allclose(a, b, atol=1e-5) for a, b in pairs):
        slot.forward = slot._compiled_call_impl = MethodType(ours, slot)


@cache
def _signs(size: int) -> Tensor:
    return torch.tensor([-1.0, 1.0]).repeat_interleave(size // 2)
