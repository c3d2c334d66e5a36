"""Puts the backend's operations in place of a model's linear layers, experts and norms.

This is for float32 on a CPU, where torch's own products would need float32 weights, and where the
cost of each small operation adds up to as much as the products of a decode step. A module is
swapped only if its type or a comparison shows that it computes the same.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from prefixgate_worker.model.operations import Backend, Linear, Lookup
from prefixgate_worker.model.transformers import pages
from prefixgate_worker.model.transformers.evenness import Unevenness
from prefixgate_worker.model.transformers.experts import Experts, is_experts, matrix_names
from prefixgate_worker.model.transformers.rotation import swap_rotation
from prefixgate_worker.model.transformers.usage import Usage
from prefixgate_worker.model.transformers.widening import Widening

_SMALL_TABLE_BYTES = 1 << 26


def drop_unused_towers(model: Any, usage: Usage) -> None:
    """Frees the parts of a multimodal model that only images and sound pass through."""
    called = set(usage.called())
    for tower in model.modules():
        if isinstance(tower, PreTrainedModel) and called.isdisjoint(tower.modules()):
            for module in tower.modules():
                _drop(module, *dict(module.named_parameters(recurse=False)))


def swap_operations(model: Any, backend: Backend, usage: Usage, unevenness: Unevenness) -> None:
    """Afterwards no parameter lies in a file, or has another type than the backend's."""
    # A module that was never called is read by its parent, which needs the real weights.
    modules = usage.called()
    linears = {module for module in modules if _is_linear(module)}  # Each swap takes its own out.
    users = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    vocab_size = model.config.get_text_config().vocab_size
    for table in (module for module in modules if isinstance(module, nn.Embedding)):
        # Not a table of positions, which some families index for themselves.
        if table.num_embeddings >= vocab_size or table.weight.nbytes > _SMALL_TABLE_BYTES:
            _swap_embedding(table, linears, backend, users[id(table.weight)])
    for module in modules:
        if is_experts(module):
            module.forward = Experts(module, backend)
            _drop(module, *matrix_names(module))
        elif type(module).__name__.endswith("RMSNorm"):
            _swap_norm(module, backend, usage)
        else:
            _swap_swiglu(module, linears, backend)
            _swap_linears(module, linears, backend, usage)
            swap_rotation(module)
    unevenness.mend(backend)
    for module in modules:
        _shorten_calls(module)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dim() > 1 and tensor.is_floating_point() and any(tensor.stride()):
            tensor.data = tensor.data.to(backend.dtype, copy=True)
    pages.trim()


def _shorten_calls(module: Any) -> None:
    """Spares torch's search for a child by name, and for hooks that are not there."""
    vars(module).update(module.named_children())
    if not (module._forward_hooks or module._forward_pre_hooks):
        module._compiled_call_impl = module.forward  # where `Module.compile` puts its own


def _drop(module: Any, *names: str) -> None:
    """Leaves a weight's shape, which models ask for. To compute with it fails the trial."""
    for name in names:
        weight = getattr(module, name)
        nothing = torch.full((), torch.nan, device=weight.device).expand(weight.shape)
        setattr(module, name, nn.Parameter(nothing, requires_grad=False))


def _take_matrix(module: Any, *, is_last_user: bool = False) -> Tensor:
    weight: Tensor = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
    _drop(module, "weight")
    return (
        pages.moved(weight) if is_last_user else weight.clone(memory_format=torch.contiguous_format)
    )


def _is_linear(module: Any) -> bool:
    if type(module) in (nn.Linear, Conv1D):
        return bool(module.weight.numel())
    return isinstance(module, nn.Linear) and _computes(
        module, lambda x: F.linear(x, module.weight, module.bias), module.in_features
    )


def _swap_linears(parent: Any, linears: set[Any], backend: Backend, usage: Usage) -> None:
    """Those that take one input, as the queries, keys and values do, become one product."""
    while left := [child for child in parent.children() if child in linears]:
        first = left[0]
        group = [
            each
            for each in left
            if usage.take_one_input(first, each) and (each.bias is None) == (first.bias is None)
        ]
        linears.difference_update(group)
        matrices = [_take_matrix(each) for each in group]
        if len(group) == 1:
            first.forward = backend.linear(matrices[0], first.bias)
            continue
        bias = None if first.bias is None else torch.cat([each.bias for each in group])
        joined = _Joined(backend.linear(torch.cat(matrices), bias), [*map(len, matrices)])
        for index, each in enumerate(group):
            each.forward = partial(joined.part, index)


class _Joined:
    """Whichever layer is called first computes the product, and each then takes its part."""

    def __init__(self, linear: Linear, sizes: list[int]) -> None:
        self._linear, self._sizes = linear, sizes
        self._input: Tensor | None = None
        self._parts: dict[int, Tensor] = {}

    def part(self, index: int, x: Tensor) -> Tensor:
        if x is not self._input or index not in self._parts:
            self._parts = dict(enumerate(self._linear(x).split_with_sizes(self._sizes, -1)))
        part = self._parts.pop(index)
        self._input = x if self._parts else None
        return part.contiguous()


def _swap_embedding(embedding: Any, linears: set[Any], backend: Backend, num_users: int) -> None:
    head = next((each for each in linears if each.weight is embedding.weight), None)
    table = _take_matrix(embedding, is_last_user=num_users == 1 + (head is not None))
    if head is None:
        embedding.look_up = lambda ids: F.embedding(ids, table).to(backend.dtype)
    else:
        linears.remove(head)
        _drop(head, "weight")
        embedding.look_up, head.forward = backend.tied(table, head.bias)
    # A family's subclass, which may scale the embeddings, then finds ours with `super()`.
    kind = type(embedding)
    embedding.__class__ = type(
        kind.__name__, (_LookingUp,) if kind is nn.Embedding else (kind, _LookingUp), {}
    )


class _LookingUp(nn.Embedding):
    look_up: Lookup

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input)


def _swap_swiglu(module: Any, linears: set[Any], backend: Backend) -> None:
    parts = [each for each in module.children() if each in linears and isinstance(each, nn.Linear)]
    # Any other parameter, such as a bias, says that it does more.
    if len(parts) not in (2, 3) or len([*module.parameters()]) != len(parts):
        return
    *ups, down = parts
    sizes = {up.in_features for up in ups}, sum(up.out_features for up in ups)
    if sizes == ({down.out_features}, 2 * down.in_features) and _computes(
        module,
        lambda x: down(backend.gate(torch.cat([up(x) for up in ups], -1))),
        down.out_features,
    ):
        linears.difference_update(parts)
        gate_up = backend.linear(torch.cat([_take_matrix(up) for up in ups]), None)
        gate, output = backend.gate, backend.linear(_take_matrix(down), None)
        module.forward = lambda x: output(gate(gate_up(x)))


def _swap_norm(module: Any, backend: Backend, usage: Usage) -> None:
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.dim() != 1 or eps is None:
        return
    if not usage.takes_only(module, len(weight)):  # Falcon Mamba has norms that ignore theirs.
        return
    for scales in (weight.data, 1 + weight.data):  # Gemma keeps the difference from 1.
        if _computes(module, norm := backend.norm(scales, eps), len(weight)):
            module.forward = norm
            return


def _computes(module: Any, operation: Callable[[Tensor], Tensor], size: int) -> bool:
    """Whether the module is `operation`, on rows from tiny to huge."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return False
    noise = torch.randn(1, 4, size, generator=torch.Generator().manual_seed(0))
    x = noise * torch.tensor([1e-3, 1, 30, 1000])[:, None]
    with Widening():
        theirs, ours = module(x), operation(x)
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return False
    return bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())
