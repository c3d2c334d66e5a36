"""Applies CUDA's rules to each call of torch, and then runs the call on the CPU.

- The tensors of one call are on one device. A scalar tensor or an index may be in main memory.
- NumPy cannot see a tensor on a card.
- A call that needs a card's numbers, or copies to or from unlocked main memory, waits for the card.
- Nothing waits while a graph is captured.
"""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.support.pretend_cuda.machine import card_of

# Their result, or its shape, depends on the numbers in a tensor.
_WAIT_FOR_NUMBERS = {
    *("item", "tolist", "equal", "allclose", "is_nonzero", "__contains__", "__repr__"),
    *("__bool__", "__int__", "__float__", "__index__", "__format__"),
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
}
_FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
# They look at a second tensor's shape or type alone, or replace a tensor's storage.
_NO_ARITHMETIC = {
    *("expand_as", "view_as", "reshape_as", "is_set_to", "_has_compatible_shallow_copy_type"),
    *("__set__", "_parse_to", "device", "requires_grad_", "size", "dim", "stride", "__len__"),
}
_IN_PLACE_OPERATORS = {f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "and", "or")}

_RealGenerator = torch.Generator


class _AnyGenerator(type(_RealGenerator)):
    def __instancecheck__(cls, value):
        return isinstance(value, _RealGenerator)


class Generator(_RealGenerator, metaclass=_AnyGenerator):
    """The CPU's generator, which remembers the device that it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_for_cuda = torch.device(device).type == "cuda"
        return generator


class Rules(TorchFunctionMode):
    """Inside `__torch_function__` the mode is off, so every tensor there is on the CPU."""

    def __init__(self, machine):
        super().__init__()
        self._machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            return self._attribute(function, args[0])
        tensors = _tensors_in((args, [*kwargs.values()]))
        if name in _NO_ARITHMETIC or any(each.is_meta for each in tensors):
            return function(*args, **kwargs)
        if name in ("to", "type_as", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        if name == "copy_" and isinstance(args[1], Tensor):
            return self._copy(*args, **kwargs)

        card = self._card_of_call(name, args, kwargs, tensors)
        generator = kwargs.get("generator")
        if generator and getattr(generator, "is_for_cuda", False) != bool(card):
            raise RuntimeError(f"{name}: the generator is for another device")
        if not card:
            return function(*args, **kwargs)
        if name in ("numpy", "__array__"):
            raise TypeError(f"can't convert {card.device} device type tensor to numpy")
        if _waits(name, args, kwargs):
            self._machine.stream(card).synchronize(name)
        if name == "histc":  # Only CUDA's takes integers.
            return self._compute(card, _integer_histc, name, args, kwargs, tensors)
        return self._compute(card, function, name, args, kwargs, tensors)

    def _attribute(self, getter, tensor):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cuda", "is_cpu") and (card := card_of(tensor)):
            return {"device": card.device, "is_cuda": True, "is_cpu": False}[name]
        return getter(tensor)

    def _card_named(self, device):
        is_cuda = isinstance(device, int) or torch.device(device).type == "cuda"
        return self._machine.card(device) if is_cuda else None

    def _card_of_call(self, name, args, kwargs, tensors):
        """Returns the card that the call runs on, and takes that card out of `kwargs`."""
        if kwargs.get("device") is not None:
            if card := self._card_named(kwargs["device"]):
                kwargs["device"] = "cpu"
            return card
        if name in ("__getitem__", "__setitem__"):
            card, indices = card_of(args[0]), _tensors_in(args[1])
            if any(each.dim() and card_of(each) not in (card, None) for each in indices):
                raise RuntimeError("indices should be on the cpu or on the indexed tensor's device")
            if name == "__getitem__" or not indices:  # A plain assignment is a copy.
                return card
            tensors = _tensors_in([args[0], args[2]])
        cards = {card_of(each) for each in tensors if each.dim() or card_of(each)}
        if len(cards) > 1:
            found = " and ".join(sorted(str(each.device) if each else "cpu" for each in cards))
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {name} found {found}"
            )
        return next(iter(cards), None)

    def _compute(self, card, function, name, args, kwargs, tensors):
        def call():
            return function(*args, **kwargs)

        machine = self._machine
        is_in_place = name.endswith("_") and not name.endswith("__")
        if is_in_place or name in _IN_PLACE_OPERATORS or name == "__setitem__" or "out" in kwargs:
            target = kwargs.get("out", args[0] if args else None)
            if target is not None:
                machine.submit(card, call, tensors, _tensors_in(target))
                return None if name == "__setitem__" else target

        result = call()
        if name in ("as_tensor", "asarray") and not any(map(card_of, tensors)):
            result = result.clone()
        given = {id(each.untyped_storage()) for each in tensors}
        made = [each for each in _tensors_in(result) if id(each.untyped_storage()) not in given]
        for each in made:
            if not card_of(each):
                card.adopt(each)
        if made and machine.defers(card):
            for each in made:
                each.fill_(torch.nan if each.is_floating_point() else 0)
            machine.submit(card, lambda: _refill(result, call()), tensors, made)
        elif made:
            machine.submit(card, lambda: None, tensors, made)
        return result

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        source, dtype, non_blocking = card_of(tensor), None, False
        if name == "cpu":
            target = None
        elif name == "cuda":
            target = self._machine.card(*args)
        elif args and isinstance(args[0], Tensor):
            target, dtype = card_of(args[0]), args[0].dtype
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            if device is not None and device.type == "meta":
                return tensor.to(*args, **kwargs)
            target = source if device is None else self._card_named(device)
        options = {"dtype": dtype or tensor.dtype, "copy": copy}
        if target is source:
            if not source:
                return tensor.to(**options)
            return self._compute(source, Tensor.to, name, (tensor,), options, [tensor])
        moved = torch.empty_like(tensor, dtype=dtype)
        if target:
            target.adopt(moved)
        return self._copy(moved, tensor, non_blocking)

    def _copy(self, target, source, non_blocking=False):
        machine, tensors = self._machine, [target, source]
        if not (card := card_of(target) or card_of(source)):
            return target.copy_(source)
        machine.submit(card, lambda: target.copy_(source), tensors, [target])
        for in_main_memory in [each for each in tensors if not card_of(each)]:
            if not (non_blocking and machine.is_locked(in_main_memory)):
                machine.stream(card).synchronize("a copy to or from main memory")
                machine.blocking_bytes += in_main_memory.nbytes
        return target


def _waits(name, args, kwargs):
    if name in ("__getitem__", "__setitem__"):
        indices = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_upload = any(each.dim() and not card_of(each) for each in _tensors_in(args[2:]))
        return is_upload or any(map(_index_waits, indices))
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "repeat_interleave":
        return isinstance(args[-1], Tensor) and "output_size" not in kwargs
    return name in _WAIT_FOR_NUMBERS or name in _FROM_PYTHON


def _index_waits(index):
    """A list is uploaded, a mask's positions are counted, and a scalar tensor is read."""
    if isinstance(index, slice):
        return any(map(card_of, _tensors_in([index.start, index.stop])))
    if isinstance(index, Tensor):
        return index.dtype == torch.bool or bool(card_of(index)) != bool(index.dim())
    return isinstance(index, list | range)


def _tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [
            tensor for each in value if not isinstance(each, int) for tensor in _tensors_in(each)
        ]
    return []


def _refill(result, fresh):
    for target, source in zip(_tensors_in(result), _tensors_in(fresh), strict=True):
        target.copy_(source)


def _integer_histc(numbers, *args, **kwargs):
    return torch.histc(numbers.float(), *args, **kwargs).to(numbers.dtype)
