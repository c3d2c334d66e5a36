"""Makes a hybrid's gates round alike in every row, which identical answers need.

On a CPU, torch computes sigmoid, SiLU and softplus in vectors, and what is left over in another
way. A gate with a few numbers for each token then gets bits that depend on the batch. Padding the
input to whole vectors avoids that. Mamba 1 also multiplies by one weight directly, where torch
would choose the order of the sums by the number of rows.

Intercepting torch's calls slows each of them, so only the modules that need it are changed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prefixgate_worker.model.operations import Backend, Linear

_VECTOR_FLOATS = 32  # the most that torch takes at once
_UNEVEN = {torch.sigmoid, Tensor.sigmoid, F.silu, F.softplus, F.gelu}
_MATMUL = {Tensor.matmul, Tensor.__matmul__}


def evenly(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Applies an elementwise function, with every element in a whole vector."""
    flat, count = x.contiguous().view(-1), x.numel()
    if count % _VECTOR_FLOATS == 0:
        return function(flat).view_as(x)
    return function(F.pad(flat, (0, -count % _VECTOR_FLOATS)))[:count].view_as(x)


class Unevenness(TorchFunctionMode):
    """Notes the modules whose own code would round a row by its batch, and then mends them."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._model = model
        self._running: list[nn.Module] = []
        self._found: dict[nn.Module, set[Tensor]] = {}  # with the weights that each multiplies by

    @contextmanager
    def noting(self) -> Iterator[None]:
        hooks = []
        for module in self._model.modules():
            hooks.append(module.register_forward_pre_hook(self._enter_module))
            hooks.append(module.register_forward_hook(self._leave_module))
        try:
            with self:
                yield
        finally:
            for hook in hooks:
                hook.remove()

    def mend(self, backend: Backend) -> None:
        for module, weights in self._found.items():
            products = {weight: backend.linear(weight.data, None) for weight in weights}
            module.forward = _Even(products).around(module.forward)

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._running and func in _UNEVEN and not _has_whole_vectors(args[0]):
            self._found.setdefault(self._running[-1], set())
        if self._running and func in _MATMUL and _is_weight_times_columns(*args):
            self._found.setdefault(self._running[-1], set()).add(args[0])
        return func(*args, **kwargs or {})

    def _enter_module(self, module: nn.Module, _: object) -> None:
        self._running.append(module)

    def _leave_module(self, *_: object) -> None:
        self._running.pop()


class _Even(TorchFunctionMode):
    def __init__(self, products: dict[Tensor, Linear]) -> None:
        super().__init__()
        self._products = products

    def around(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        def even_forward(*arguments: Any, **named: Any) -> Any:
            with self:
                return forward(*arguments, **named)

        return even_forward

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _UNEVEN and not (kwargs and kwargs.get("inplace")):
            return evenly(lambda x: func(x, *args[1:], **kwargs or {}), args[0])
        if func in _MATMUL and args[0] in self._products:
            return self._products[args[0]](args[1].mT).mT
        return func(*args, **kwargs) if kwargs else func(*args)


def _has_whole_vectors(x: Tensor) -> bool:
    """A flat tensor comes from `evenly`, or is a parameter."""
    return x.dim() < 2 or (x.shape[-1] % _VECTOR_FLOATS == 0 and x.stride(-1) == 1)


def _is_weight_times_columns(left: Tensor, right: Tensor) -> bool:
    return isinstance(left, nn.Parameter) and left.dim() == 2 and right.dim() > 1
