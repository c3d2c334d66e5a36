"""Finds a model's attention, convolutions and scans, and that nothing else joins its tokens.

In these passes each row attends only to itself, and starts from a state of zeros. A model that the
cache can serve is then a function of one token and its position, so any other influence on a row
shows at once: also one that is too slight for the trial, or that begins far beyond its length.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefixgate_worker.model import recurrent_math
from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.model.recurrent_layers import (
    ConvLayer,
    RecurrentLayer,
    ScanInputs,
    ScanLayer,
    total_floats,
)
from prefixgate_worker.model.transformers.errors import BYPASSES, Unservable
from prefixgate_worker.model.transformers.hooks import Caller, Positions, refuse_unknown
from prefixgate_worker.model.transformers.masks import window_of

NUM_TOKENS = 7  # that `survey` takes

_TOLERANCE = 1e-4  # relative, in float32
_READ_ARGUMENTS = {"scaling", "softcap", "s_aux", "is_causal"}


class Survey(NamedTuple):
    layers: list[AttentionLayer]
    recurrent_layers: list[RecurrentLayer]
    style: Positions
    context_tokens: int
    refused_ids: list[int]  # Tokens that the model leaves out when it counts positions.


class _Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    mask: object
    arguments: dict[str, Any]


class _Alone:
    """Hooks that note what they are given."""

    def __init__(self, num_rows: int) -> None:
        self._num_rows = num_rows
        self.masks: list[tuple[Tensor, dict[str, Any]]] = []
        self.calls: list[_Call] = []
        self.recurrent_layers: list[RecurrentLayer] = []
        self.recurrent_inputs: list[Tensor] = []

    def mask(self, arguments: dict[str, Any]) -> Tensor:
        shape = 1, 1, arguments["q_length"], arguments["kv_length"]
        self.masks.append((torch.zeros(shape, device=arguments["device"]), arguments))
        return self.masks[-1][0]

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: object, arguments: dict[str, Any]
    ) -> Tensor:
        if not q.shape[2] == k.shape[2] == v.shape[2] == self._num_rows or len(q) != 1:
            raise Unservable("its attention does not have one key and one value for each token")
        self.calls.append(_Call(q, k, v, mask, arguments))
        return v.repeat_interleave(q.shape[1] // v.shape[1], dim=1).transpose(1, 2).contiguous()

    def conv(self, describe: Callable[[int], ConvLayer], x: Tensor) -> Tensor:
        layer = describe(total_floats(self.recurrent_layers))
        zeros = self._note(layer, [x])
        return torch.cat([recurrent_math.convolve(layer, zeros, row)[0] for row in x.split(1)])

    def scan(self, describe: Callable[[int], ScanLayer], inputs: ScanInputs) -> Tensor:
        layer = describe(total_floats(self.recurrent_layers))
        zeros = self._note(layer, inputs)
        if [x.shape for x in inputs] != layer.input_shapes(self._num_rows):
            raise Unservable("its scan takes inputs of unknown shapes")
        rows = map(ScanInputs._make, zip(*(x.split(1) for x in inputs), strict=True))
        return torch.cat([recurrent_math.scan(layer, zeros, row)[0] for row in rows])

    def _note(self, layer: RecurrentLayer, inputs: Sequence[Tensor]) -> Tensor:
        """Returns the layer's state at position 0."""
        if any(len(x) != self._num_rows for x in inputs):
            raise Unservable("a convolution or a scan does not have one input for each token")
        self.recurrent_layers.append(layer)
        self.recurrent_inputs += [x.flatten(1) for x in inputs]
        return torch.zeros(layer.state_floats, device=inputs[0].device)


def survey(caller: Caller, token_ids: Tensor, context_tokens: int) -> Survey:
    """Raises Unservable."""

    def traces(ids: Tensor, positions: Sequence[int] | None, style: Positions) -> list[Tensor]:
        """What each row gave to each layer's attention, convolution or scan, and its logits."""
        hooks, at = _Alone(len(ids)), None if positions is None else ids.new_tensor(positions)
        logits = caller.logits(hooks, ids, at, style)
        if not passes:
            passes.append(hooks)
        given = (x[0].transpose(0, 1).flatten(1) for call in hooks.calls for x in call[:3])
        return [*given, *hooks.recurrent_inputs, logits.clamp(min=-1e4)]

    passes: list[_Alone] = []
    ids, near = token_ids[:4], range(4)
    own = traces(ids, None, Positions())
    layers = _layers(passes[0], context_tokens)
    if own[-1].dim() != 2 or own[-1].shape[0] != len(ids):
        raise Unservable("it does not give one row of logits for each token")

    if not own[-1].isfinite().all():
        raise Unservable("its logits are not finite: a weight is NaN, or too large for --dtype")

    padding = getattr(caller.model.config.get_text_config(), "pad_token_id", None) or 0
    styles = [Positions(offset) for offset in (0, padding + 1) if offset < context_tokens // 2]
    style = next((s for s in styles if _agree(traces(ids, near, s), own, slice(None))), None)
    if style is None:
        raise Unservable("it numbers its positions in an unknown way")
    last = context_tokens - style.offset - 1

    # RoBERTa's padding takes no position, so those after it depend on tokens that a step lacks.
    refused_ids = []
    if 0 <= padding < own[-1].shape[1]:
        padded = ids.index_fill(0, ids.new_tensor([1]), padding)
        if not _agree(traces(padded, near, style), traces(padded, None, Positions()), slice(None)):
            refused_ids.append(padding)

    if not _agree(traces(torch.cat([token_ids[4:], ids[3:]]), near, style), own, slice(3, 4)):
        raise Unservable(
            "a token depends on earlier ones by another way than attention and the known "
            "convolutions and scans, so it keeps a state that the cache does not hold"
        )
    beside_far = traces(ids, [0, 1, 2, last], style)
    if not _agree(beside_far, own, slice(0, 3)):
        raise Unservable(
            "its rotations depend on a request's total length, so equal prefixes would not have "
            "equal KV"
        )
    counted = Positions(style.offset, from_cache=True)
    if not _agree(beside_far, traces(ids[3:], [last], counted), slice(-1, None)):
        style = counted
    return Survey(layers, passes[0].recurrent_layers, style, last + 1, refused_ids)


def _agree(ours: list[Tensor], theirs: list[Tensor], rows: slice) -> bool:
    return len(ours) == len(theirs) and all(
        (a[rows] - b[rows]).norm() <= _TOLERANCE * b[rows].norm()
        for a, b in zip(ours, theirs, strict=True)
    )


def _is_intact(mask: object, made: Tensor) -> bool:
    return isinstance(mask, Tensor) and mask.is_set_to(made) and not mask.any()


def _layers(seen: _Alone, context_tokens: int) -> list[AttentionLayer]:
    if not seen.calls and not seen.recurrent_layers:
        raise Unservable(BYPASSES)
    layers = []
    for q, k, v, mask, arguments in seen.calls:
        given = {name: value for name, value in arguments.items() if value is not None}
        refuse_unknown("attention", given, _READ_ARGUMENTS)
        asked = next((asked for made, asked in seen.masks if _is_intact(mask, made)), None)
        if asked is None or given.get("is_causal") is False:
            raise Unservable("it makes an attention mask of its own")
        sinks = given.get("s_aux")
        layers.append(
            AttentionLayer(
                kv_index=next(i for i, c in enumerate(seen.calls) if c.k is k and c.v is v),
                heads=Heads(q.shape[1], k.shape[1], max(q.shape[3], v.shape[3])),
                scale=float(given.get("scaling", q.shape[3] ** -0.5)),
                window=window_of(asked, context_tokens),
                softcap=given.get("softcap"),
                sinks=None if sinks is None else sinks.detach().float().flatten(),
            )
        )
    return layers
