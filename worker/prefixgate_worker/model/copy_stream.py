"""Runs copies between a GPU and main memory beside the model. On a CPU they run at once."""

import contextlib
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor


class CopyStream:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._held: list[Tensor] = []

    def lock_pages(self, tensor: Tensor) -> int:
        """Locks main memory for as long as this stream lives. Returns CUDA's error code, or 0.

        Only locked pages are copied beside the model. torch's own round up to a power of two.
        """
        if not self._stream:
            return 0
        runtime = torch.cuda.cudart()
        if error := int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)):
            # CUDA keeps the error until torch checks its next launch, so let this one take it.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=self._device)
        else:
            unlock = weakref.finalize(self, lambda: runtime.cudaHostUnregister(tensor.data_ptr()))
            unlock.atexit = False
        return error

    @contextlib.contextmanager
    def queueing(self, *held: Tensor) -> Iterator[None]:
        """Puts the body's work on this stream, behind all that the model's stream has so far.

        `held` are the temporaries from the model's stream that the work uses. They are kept until
        `finish`, or torch would give their memory to the model too early.
        """
        if not self._stream:
            yield
            return
        self._held += held
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            yield

    def finish(self) -> None:
        """Waits for all the work that has been queued."""
        if self._stream:
            self._stream.synchronize()
            self._held.clear()
