"""A forward pass of transformers' model, with a step's tokens as one row of its batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.layers import AttentionLayer
from prefixgate_worker.model.operations import Attention, Recurrence
from prefixgate_worker.model.recurrent_layers import (
    ConvLayer,
    RecurrentLayer,
    ScanInputs,
    ScanLayer,
    total_floats,
)
from prefixgate_worker.model.transformers.hooks import Caller, Positions


class TransformersDecoder:
    is_static = False  # Which experts run, for one, depends on the tokens.

    def __init__(
        self,
        caller: Caller,
        layers: Sequence[AttentionLayer],
        recurrent_layers: Sequence[RecurrentLayer],
        style: Positions,
        context_tokens: int,
        refused_ids: Sequence[int] = (),
    ) -> None:
        """The layers of both kinds are in the order in which the model calls them."""
        self._caller, self._style = caller, style
        self.layers, self.context_tokens = layers, context_tokens
        self.recurrent_layers, self.state_floats = recurrent_layers, total_floats(recurrent_layers)
        self.refused_ids = refused_ids
        self.joins_chunks = not style.from_cache
        self.vocab_size: int = caller.model.config.get_text_config().vocab_size

    def forward(
        self,
        token_ids: Tensor,
        positions: Tensor,
        attention: Attention,
        wanted: list[int] | None,
        recurrence: Recurrence | None = None,
    ) -> Tensor:
        hooks = _Paged(self, attention, recurrence)
        logits = self._caller.logits(hooks, token_ids, positions, self._style, wanted)
        hooks.check_all_ran()
        return logits

    def logits(self, x: Tensor) -> Tensor:
        """The model has made them already, since families scale and cap them in their own ways."""
        return x


class _Paged:
    """The survey has read each layer's mask and arguments, so none is looked at here."""

    def __init__(
        self, decoder: TransformersDecoder, attention: Attention, recurrence: Recurrence | None
    ) -> None:
        self._layers, self._attention = iter(decoder.layers), attention
        self._recurrent_layers, self._recurrence = iter(decoder.recurrent_layers), recurrence

    def check_all_ran(self) -> None:
        if next(self._layers, None):
            raise RuntimeError("the model left out an attention layer, whose KV is now missing")
        if next(self._recurrent_layers, None):
            raise RuntimeError("the model left out a recurrent layer, whose state is now missing")

    def conv(self, describe: Callable[[int], ConvLayer], x: Tensor) -> Tensor:
        layer = next(self._recurrent_layers)
        assert self._recurrence and isinstance(layer, ConvLayer)
        return self._recurrence.conv(layer, x)

    def scan(self, describe: Callable[[int], ScanLayer], inputs: ScanInputs) -> Tensor:
        layer = next(self._recurrent_layers)
        assert self._recurrence and isinstance(layer, ScanLayer)
        return self._recurrence.scan(layer, inputs)

    def mask(self, arguments: dict[str, Any]) -> Tensor:
        return torch.empty(1, 1, 1, 1, dtype=arguments["dtype"], device=arguments["device"])

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: object, arguments: dict[str, Any]
    ) -> Tensor:
        layer = next(self._layers)
        size, value_size = layer.heads.size, v.shape[3]
        if q.shape[3] != value_size:  # As in DeepSeek's latent attention. Zeros change no product.
            q, k, v = (F.pad(x, (0, size - x.shape[3])) for x in (q, k, v))
        qkv = torch.cat((q, k, v), dim=1)[0].transpose(0, 1).contiguous()
        out = self._attention(layer, qkv, None).view(1, q.shape[2], -1, size)
        return out if size == value_size else out[..., :value_size].contiguous()
