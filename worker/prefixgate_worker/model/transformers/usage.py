"""Notes which of a model's modules a pass over text calls, and with what."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn


class Usage:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._roles: set[str] = set()
        self._inputs: dict[nn.Module, object] = {}  # of each linear layer's first call
        self._widths: dict[nn.Module, set[int]] = {}

    @contextmanager
    def noting(self) -> Iterator[None]:
        hooks = [
            module.register_forward_pre_hook(partial(self._note, _role(name)))
            for name, module in self._model.named_modules()
        ]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def called(self) -> list[Any]:
        return [m for name, m in self._model.named_modules() if _role(name) in self._roles]

    def take_one_input(self, a: nn.Module, b: nn.Module) -> bool:
        return a is b or self._inputs.get(a, a) is self._inputs.get(b, b)

    def takes_only(self, module: nn.Module, width: int) -> bool:
        """Whether the module's first argument never had rows of another width."""
        return self._widths.get(module, set()) <= {width}

    def _note(self, role: str, module: nn.Module, arguments: tuple[object, ...]) -> None:
        self._roles.add(role)
        if arguments and isinstance(arguments[0], Tensor):
            self._widths.setdefault(module, set()).update(arguments[0].shape[-1:])
        if isinstance(module, nn.Linear) and arguments:
            self._inputs.setdefault(module, arguments[0])


def _role(name: str) -> str:
    """Alike for all experts of a list, of which a short prompt meets only some."""
    return re.sub(r"\d+", "", name)
