"""Hands transformers' convolutions and scans to the hooks of the call under way.

Called without a cache, every hybrid mixes its tokens through five functions. Each family's file
has its own copy of them, under the same names. Outside our calls the originals run, so another
model in the process is not affected.
"""

import functools
import math
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN

from prefixgate_worker.model.recurrent_layers import ConvLayer, ScanInputs, ScanLayer, ScanShape
from prefixgate_worker.model.transformers.errors import Unservable
from prefixgate_worker.model.transformers.evenness import evenly
from prefixgate_worker.model.transformers.hooks import Hooks, current_hooks, refuse_unknown

_SILU = ("silu", "swish")
_FOR_ATTENTION = {"position_embeddings"}  # Some families pass it to every kind of layer.


def has_mixers(module: ModuleType | None) -> bool:
    return any(hasattr(module, name) for name in _REPLACEMENTS)


def install_mixers(model: Any) -> None:
    """Replaces the five functions in the files that define the model's modules, once."""
    for module in {sys.modules[type(each).__module__] for each in model.modules()}:
        for name, ours in _REPLACEMENTS.items():
            theirs = getattr(module, name, None)
            if theirs and not hasattr(theirs, "is_hooked"):
                setattr(module, name, _dispatching(ours, theirs))


def _dispatching(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(theirs)
    def dispatch(*arguments: Any, **named: Any) -> Any:
        if (hooks := current_hooks()) is None:
            return theirs(*arguments, **named)
        return ours(hooks, *arguments, **named)

    vars(dispatch)["is_hooked"] = True
    return dispatch


def _conv(
    hooks: Hooks,
    hidden_states: Tensor,  # [1, channels, rows]
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **others: Any,
) -> Tensor:
    def describe(offset: int) -> ConvLayer:
        refuse_unknown("convolution", others, _FOR_ATTENTION)
        own_bias = None if bias is None else _kept(bias)
        return ConvLayer(offset, _kept(weight.T), own_bias, dilation, activation in _SILU)

    out = hooks.conv(describe, _only(hidden_states).T)
    if activation is not None and activation not in _SILU:
        out = evenly(ACT2FN[activation], out)
    return out.T[None]


def _delta_rule(
    hooks: Hooks,
    query: Tensor,  # [1, rows, heads, size], like the key and the value
    key: Tensor,
    value: Tensor,
    g: Tensor,  # [1, rows, heads], or in Kimi [1, rows, heads, key_size]
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, None]:
    def describe(offset: int) -> ScanLayer:
        refuse_unknown("scan", others | {"initial_state": initial_state}, _FOR_ATTENTION)
        shape = _shape(key[0], value[0])
        return ScanLayer(
            offset,
            shape,
            is_delta=True,
            decays_by_key=g.dim() == 4,
            normalizes=use_qk_l2norm_in_kernel,
            scale=shape.key_size**-0.5,
        )

    log_decay = g[0] if g.dim() == 4 else g[0, :, :, None]
    inputs = ScanInputs(query[0], key[0], _only(value), log_decay, beta[0, :, :, None])
    return hooks.scan(describe, inputs)[None], None


def _mamba2(
    hooks: Hooks,
    hidden_states: Tensor,  # [1, rows, heads, value_size]
    dt: Tensor,  # [1, rows, heads]
    A: Tensor,  # [heads], like D and dt_bias
    B: Tensor,  # [1, rows, key heads, key_size], like C
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **others: Any,
) -> Tensor | tuple[Tensor, None]:
    def describe(offset: int) -> ScanLayer:
        refuse_unknown("scan", others | {"initial_states": initial_states}, _FOR_ATTENTION)
        shape = _shape(B[0], hidden_states[0])
        skip = None if D is None else _kept(D[:, None].expand(-1, shape.value_size))
        return ScanLayer(offset, shape, skip=skip)

    steps = _time_steps(dt, dt_bias, dt_softplus).reshape(-1, A.shape[0], 1)
    if not dt_softplus or dt_limit[0] > 0 or dt_limit[1] < math.inf:
        steps = steps.clamp(*dt_limit)
    inputs = ScanInputs(C[0], B[0], _only(hidden_states), steps * A.view(-1, 1), steps)
    out = hooks.scan(describe, inputs)[None]
    return (out, None) if return_final_states else out


def _mamba1(
    hooks: Hooks,
    hidden_states: Tensor,  # [1, channels, rows], like dt and z
    dt: Tensor,
    A: Tensor,  # [channels, key_size]
    B: Tensor,  # [1, key_size, rows], like C
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **others: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    """To a scan, all the channels are the values of one head."""
    q, k, v = (_only(x).T[:, None] for x in (C, B, hidden_states))

    def describe(offset: int) -> ScanLayer:
        refuse_unknown("scan", others, _FOR_ATTENTION)
        skip = None if D is None else _kept(D[None])
        return ScanLayer(offset, _shape(k, v), rates=_kept(A.T[None]), skip=skip)

    steps = _time_steps(dt[0].T, delta_bias, delta_softplus)[:, None]
    out = hooks.scan(describe, ScanInputs(q, k, v, steps[..., :0], steps))[:, 0]
    if z is not None:
        out = out * evenly(F.silu, z[0].T)
    # Only the survey's empty cache asks for the last state, and Zamba stacks what it gets.
    return (out.T[None], out.new_empty(1, 0)) if return_last_state else out.T[None]


def _time_steps(dt: Tensor, bias: Tensor | None, has_softplus: bool) -> Tensor:
    dt = dt.float() if bias is None else dt.float() + bias
    return evenly(F.softplus, dt) if has_softplus else dt


def _shape(k: Tensor, v: Tensor) -> ScanShape:
    return ScanShape(v.shape[1], k.shape[1], k.shape[2], v.shape[2])


def _only(batch: Tensor) -> Tensor:
    if batch.shape[0] != 1:
        raise Unservable("it gives a convolution or a scan several sequences at once")
    return batch[0]


def _kept(parameter: Tensor) -> Tensor:
    """Returns a copy for a layer's description, since the parameter may still lie in its file."""
    return parameter.float().clone(memory_format=torch.contiguous_format)


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _conv,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
}
