"""Calls transformers' model with our attention, masks, convolutions and scans in place of its own.

transformers looks them up by name, in its registries or files, and not every model passes
arguments on to them. So the hooks of the call under way lie in a context variable.
"""

import inspect
from collections.abc import Callable, Set
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from prefixgate_worker.model.recurrent_layers import ConvLayer, ScanInputs, ScanLayer
from prefixgate_worker.model.transformers.errors import Unservable

IMPLEMENTATION = "prefixgate"
# The mask says what the first does. The rest are passed through the model, and are for others.
_IDLE_ARGUMENTS = {
    *("sliding_window", "dropout", "position_ids", "use_cache", "logits_to_keep", "return_dict"),
    *("output_attentions", "output_hidden_states", "output_router_logits"),
}


class Hooks(Protocol):
    def mask(self, arguments: dict[str, Any]) -> Tensor:
        """Returns a 4-D tensor, which the model hands to the layers that the mask is for."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: object, arguments: dict[str, Any]
    ) -> Tensor:
        """q, k and v are [1, heads, rows, size], and rotated. Returns [1, rows, heads, size]."""

    def conv(self, describe: Callable[[int], ConvLayer], x: Tensor) -> Tensor:
        """As in `Recurrence`. `describe` makes the layer, given its offset in the state."""

    def scan(self, describe: Callable[[int], ScanLayer], inputs: ScanInputs) -> Tensor: ...


_hooks: ContextVar[Hooks] = ContextVar("hooks")


def current_hooks() -> Hooks | None:
    return _hooks.get(None)


def refuse_unknown(what: str, arguments: dict[str, Any], known: Set[str]) -> None:
    """Raises Unservable if an operation was given an argument that might change its result."""
    given = {name for name, value in arguments.items() if value is not None}
    if unknown := given - known - _IDLE_ARGUMENTS:
        raise Unservable(f"its {what} takes an unknown {' and '.join(sorted(unknown))}")


def _attend(
    module: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    **arguments: Any,
) -> tuple[Tensor, None]:
    return _hooks.get().attend(query, key, value, attention_mask, arguments), None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, lambda **arguments: _hooks.get().mask(arguments))


@dataclass(frozen=True)
class Positions:
    """How a model learns where its tokens are."""

    offset: int = 0  # RoBERTa's first position is not 0.
    from_cache: bool = (
        False  # BART counts on from its cache's length, so takes one chunk at a time.
    )


class Caller:
    def __init__(self, model: Any) -> None:
        self.model = model
        parameters = inspect.signature(model.forward).parameters
        self._selects_rows = "logits_to_keep" in parameters
        self._cache_keyword = "cache" if "cache" in parameters else "past_key_values"

    def logits(
        self,
        hooks: Hooks,
        token_ids: Tensor,
        positions: Tensor | None,
        style: Positions = Positions(),
        wanted: list[int] | None = None,
    ) -> Tensor:
        """[rows] -> [wanted rows, vocabulary]. Without `positions`, the model counts."""
        # Without a padding mask, transformers would search the positions for each chunk's start.
        unpadded = torch.ones(1, len(token_ids), dtype=torch.bool, device=token_ids.device)
        arguments = {
            "input_ids": token_ids[None].long(),
            "attention_mask": unpadded,
            "use_cache": False,
        }
        if positions is not None:
            arguments["position_ids"] = positions[None].long() + style.offset
            if style.from_cache:
                arguments[self._cache_keyword] = _Length(int(positions[0]))
        if wanted is not None and self._selects_rows:
            arguments["logits_to_keep"] = token_ids.new_tensor(wanted, dtype=torch.int64)
            wanted = None
        token = _hooks.set(hooks)
        try:
            logits: Tensor = self.model(**arguments).logits[0]
        finally:
            _hooks.reset(token)
        return logits if wanted is None else logits[wanted]


class _Length(Cache):  # type: ignore[misc]
    """A cache that holds nothing, and only tells how many tokens came before."""

    def __init__(self, length: int) -> None:
        super().__init__(layers=[])
        self._length = length

    def update(
        self, keys: Tensor, values: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        return keys, values

    def get_conv_state(self, *_: object, **__: object) -> None:
        return None

    get_recurrent_state = update_recurrent_state = get_conv_state

    def update_conv_state(self, inputs: Tensor, *_: object, **__: object) -> Tensor:
        return inputs

    def get_recurrent_states_to_keep(self, *_: object, **__: object) -> int:
        return 0

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._length

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0
