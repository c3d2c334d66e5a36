"""Puts the backend's operations in place of a model's linear layers, experts and norms.

This is for float32 on a CPU, where torch's own would need float32 weights. A module is swapped
only if its type or a comparison shows that it computes the same.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Conv1D, PreTrainedModel

from prefixgate_worker.model.operations import Backend, Lookup
from prefixgate_worker.model.transformers.experts import Experts, is_experts, matrix_names
from prefixgate_worker.model.transformers.widening import Widening


@contextmanager
def noting_calls(model: Any) -> Iterator[set[str]]:
    """Collects the roles of the modules that are called in the block."""
    called: set[str] = set()
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: called.add(_role(name)))
        for name, module in model.named_modules()
    ]
    try:
        yield called
    finally:
        for hook in hooks:
            hook.remove()


def drop_unused_towers(model: Any, called: set[str]) -> None:
    """Frees the parts of a multimodal model that only images and sound pass through."""
    for name, tower in model.named_modules():
        if name and isinstance(tower, PreTrainedModel):
            if not any(f"{role}.".startswith(f"{_role(name)}.") for role in called):
                for module in tower.modules():
                    _drop(module, *(name for name, _ in module.named_parameters(recurse=False)))


def swap_operations(model: Any, backend: Backend, called: set[str]) -> None:
    """Afterwards no parameter lies in a file, or has another type than the backend's."""
    # A module that was never called is read by its parent, which needs the real weights.
    modules = [module for name, module in model.named_modules() if _role(name) in called]
    linears = [module for module in modules if _is_linear(module)]
    vocab_size = model.config.get_text_config().vocab_size  # A table of positions is smaller.
    embeddings = [module for module in modules if isinstance(module, nn.Embedding)]
    for embedding in (each for each in embeddings if each.num_embeddings >= vocab_size):
        head = next((each for each in linears if each.weight is embedding.weight), None)
        _swap_embedding(embedding, head, backend)
        linears = [each for each in linears if each is not head]
    for module in linears:
        module.forward = backend.linear(_take_matrix(module), module.bias)
    for module in modules:
        if is_experts(module):
            module.forward = Experts(module, backend)
            _drop(module, *matrix_names(module))
        elif type(module).__name__.endswith("RMSNorm"):
            _swap_norm(module, backend)
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dim() > 1 and tensor.is_floating_point() and any(tensor.stride()):
            tensor.data = tensor.data.to(backend.dtype, copy=True)


def _role(name: str) -> str:
    """Alike for all experts of a list, of which a short prompt meets only some."""
    return re.sub(r"\d+", "", name)


def _drop(module: Any, *names: str) -> None:
    """Leaves a weight's shape, which models ask for. To compute with it fails the trial."""
    for name in names:
        weight = getattr(module, name)
        nothing = torch.full((), torch.nan, device=weight.device).expand(weight.shape)
        setattr(module, name, nn.Parameter(nothing, requires_grad=False))


def _take_matrix(module: Any) -> Tensor:
    weight = module.weight.data.T if isinstance(module, Conv1D) else module.weight.data
    _drop(module, "weight")
    copy: Tensor = weight.clone(memory_format=torch.contiguous_format)
    return copy


def _is_linear(module: Any) -> bool:
    if type(module) in (nn.Linear, Conv1D):
        return bool(module.weight.numel())
    return isinstance(module, nn.Linear) and _computes(
        module, lambda x: F.linear(x, module.weight, module.bias), module.in_features
    )


def _swap_embedding(embedding: Any, head: Any, backend: Backend) -> None:
    table = _take_matrix(embedding)
    if head is None:
        embedding.look_up = lambda ids: F.embedding(ids, table).to(backend.dtype)
    else:
        _drop(head, "weight")
        embedding.look_up, head.forward = backend.tied(table, head.bias)
    embedding.__class__ = _looking_up(type(embedding))


class _LookingUp(nn.Embedding):
    look_up: Lookup

    def forward(self, input: Tensor) -> Tensor:
        return self.look_up(input)


@cache
def _looking_up(kind: type) -> type:
    """A family's subclass, which may scale the embeddings, then finds ours with `super()`."""
    return _LookingUp if kind is nn.Embedding else type(kind.__name__, (kind, _LookingUp), {})


def _swap_norm(module: Any, backend: Backend) -> None:
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if weight is None or weight.dim() != 1 or eps is None:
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
