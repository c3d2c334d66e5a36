"""Calls kernels on the threads of threads.c: at once, or later and many times from a recording."""

import contextlib
import ctypes
import struct
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from prefixgate_worker.model.backends.cpu.buffers import Buffers
from prefixgate_worker.model.backends.cpu.compiler import compile_library

_CALL = struct.Struct("6q")  # Call in threads.c


class Recording:
    """Calls that work on any number of rows up to `rows`, and the tensors between them."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.buffers = Buffers()
        self.calls = bytearray()
        self._places: list[np.ndarray] = []

    def mark_inputs(self, addresses: Sequence[int]) -> None:
        """Notes where the calls name these, for `set_inputs` to put others there."""
        fields = np.frombuffer(self.calls, np.int64)
        self._places = [np.flatnonzero(fields == address) for address in addresses]

    def set_inputs(self, addresses: Sequence[int]) -> None:
        fields = np.frombuffer(self.calls, np.int64)
        for places, address in zip(self._places, addresses, strict=True):
            fields[places] = address


class Caller:
    """One thread at a time may use it."""

    def __init__(self, num_threads: int) -> None:
        library, size, pointer = compile_library("threads.c"), ctypes.c_int64, ctypes.c_void_p
        library.open_threads.restype = pointer
        library.run_calls.argtypes = [pointer, size, pointer, size]
        self._run = library.run_calls
        self._threads = pointer(library.open_threads(size(num_threads)))
        weakref.finalize(self, library.close_threads, self._threads).atexit = False
        self._buffers = Buffers()
        self._recording: Recording | None = None

    def empty(self, shape: tuple[int, ...]) -> Tensor:
        return (self._recording.buffers if self._recording else self._buffers).empty(shape)

    def call(
        self, kernel: int, rows: int, fixed: int, x: int, out: int, step: int = 0, turns: int = 0
    ) -> None:
        """All but `rows` are addresses: the kernel's, and then Operands in threads.h."""
        call = _CALL.pack(kernel, fixed, x, out, step, turns)
        if self._recording is None:
            self._run(self._threads, rows, call, 1)
        elif rows == self._recording.rows:
            self._recording.calls += call
        else:
            raise ValueError(f"a call on {rows} rows, in a recording of {self._recording.rows}")

    @contextlib.contextmanager
    def recording(self, rows: int) -> Iterator[Recording]:
        """No kernel runs meanwhile."""
        self._recording = Recording(rows)
        try:
            yield self._recording
        finally:
            self._recording = None

    def replay(self, recording: Recording, rows: int) -> None:
        calls = bytes(recording.calls)
        self._run(self._threads, rows, calls, len(calls) // _CALL.size)
