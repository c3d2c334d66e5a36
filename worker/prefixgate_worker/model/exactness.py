"""Finds out whether a decoder gives identical answers on a backend."""

import random
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import trial_memory
from prefixgate_worker.model.native.decoder import NativeDecoder
from prefixgate_worker.model.operations import Backend, Decoder
from prefixgate_worker.runner import Chunk, StateTable, Stop

_CUTS = (0, 1, 2, 3, 4, 6, 9, 20)
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm", "bmm", "baddbmm", "einsum"}


def why_not_exact(decoder: Decoder, backend: Backend) -> str | None:
    if not backend.is_exact:
        if backend.name == "triton":
            return "the kernels of --exact are not in use"
        if backend.device.type == "cpu" and backend.dtype != torch.float32:
            return "on a CPU they need --dtype float32"
        return "fast attention is off"
    # The native decoder leaves no sum to torch.
    return None if isinstance(decoder, NativeDecoder) else _fault_in_trial(decoder, backend)


def rounding_of(decoder: Decoder, backend: Backend) -> str:
    """Exact workers may read each other's KV only if this is the same."""
    if isinstance(decoder, NativeDecoder):
        return f"native {backend.rounding}"
    return f"transformers {backend.rounding} {torch.backends.cpu.get_cpu_capability()}"


@torch.inference_mode()
def _fault_in_trial(decoder: Decoder, backend: Backend) -> str | None:
    """Runs a prompt whole and then in small chunks, and compares the bits of all its logits."""
    prompt = random.Random(0).choices(range(decoder.vocab_size), k=_CUTS[-1])
    memory, (pages,) = trial_memory(
        decoder.layers, 1, len(prompt), backend.dtype, backend.device, decoder.state_floats, 1
    )
    forward = backend.prepare(decoder, memory)

    def logits(start: int, stop: int) -> Tensor:
        state = StateTable(pages if start else (), [Stop(stop, pages)])
        chunk = Chunk(prompt[start:stop], start, [0], Sampling(), None, stop - start - 1, state)
        return decoder.logits(forward(Batch.of([chunk], len(prompt)))).clone()

    with _NotingProducts() as noted:
        whole = logits(0, len(prompt))
    # Their order of summing changes at sizes that no short trial reaches.
    if noted.has_product:
        return "the model leaves a matrix product to torch"
    if not all(logits(a, b).equal(whole[a:b]) for a, b in pairwise(_CUTS)):
        return "the model uses an operation of torch whose rounding depends on the batch"
    return None


class _NotingProducts(TorchFunctionMode):
    has_product = False

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _PRODUCTS:
            # An outer product, as of positions and frequencies, sums nothing.
            self.has_product |= not (torch.is_tensor(args[0]) and args[0].shape[-1] == 1)
        return func(*args, **kwargs or {})
