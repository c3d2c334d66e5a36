"""Picks the fastest backend that works here. Each is checked against torch before it serves."""

from collections.abc import Sequence

import structlog
import torch

from prefixgate_worker.model.backends.check import check_attention, check_dense, check_recurrence
from prefixgate_worker.model.backends.cpu.backend import CpuBackend
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.layers import AttentionLayer
from prefixgate_worker.model.operations import Backend
from prefixgate_worker.model.recurrent_layers import RecurrentLayer

log = structlog.get_logger()

# Steps that reach every attention kernel.
_COMMON_STEPS = [[(300, 1)], [(0, 1), (200, 1), (333, 1)], [(290, 45), (0, 3), (260, 1)]]
_TRIAL_STEPS = {
    "cpu": [*_COMMON_STEPS, [(1100, 1), (1050, 2)]],
    "cuda": [*_COMMON_STEPS, [(70, 520), (9, 1)], [(1100, 1)] * 12, [(1100, 4)] * 16],
}
_TRIAL_WINDOW = 150  # It ends inside those steps' shared prefix.


def pick_backend(
    layers: Sequence[AttentionLayer],
    block_size: int,
    dtype: torch.dtype,
    device: torch.device,
    *,
    kv_dtype: torch.dtype | None = None,
    exact: bool = False,
    rotates: bool = True,
    recurrent_layers: Sequence[RecurrentLayer] = (),
) -> Backend:
    """`rotates` says whether the decoder leaves rotations to the attention."""
    kinds = {(x.heads, x.window, x.softcap, x.sinks is None): x for x in layers}
    if device.type == "cpu" and dtype != torch.float32:  # The C kernels have no other type.
        return TorchBackend(dtype, device)
    try:
        backend = _cuda_backend(dtype, device, exact) if device.type == "cuda" else CpuBackend()
        for layer in kinds.values():
            layer = layer.narrowed(_TRIAL_WINDOW)
            check_attention(
                backend,
                layer,
                block_size,
                _TRIAL_STEPS[device.type],
                rotates=rotates,
                kv_dtype=kv_dtype,
            )
        for recurrent in {x.kind: x for x in recurrent_layers}.values():
            check_recurrence(backend, recurrent)
        check_dense(backend)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers fail in every way.
        log.error(
            "FAST ATTENTION IS OFF: falling back to SDPA, which is correct but much slower",
            reason=f"{type(error).__name__}: {error}",
        )
        return TorchBackend(dtype, device)
    return backend


def _cuda_backend(dtype: torch.dtype, device: torch.device, exact: bool) -> Backend:
    # Older cards get no tensor cores from it, and kernels that take minutes to compile and can
    # overflow their shared memory.
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise RuntimeError("Triton needs a card of compute capability 8.0 or later")
    # Imported here because CPU builds of torch come without Triton.
    from prefixgate_worker.model.backends.cuda.backend import CudaBackend

    return CudaBackend(dtype, device, exact=exact)
