"""Compiles the C kernels at start, for this processor and this model's shape."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

# A compiler that may fuse a product with a sum does so in some loops and not in others.
_FLAGS = ["-O2", "-march=native", "-ffp-contract=off", "-pthread", "-shared", "-fPIC"]


@cache
def compile_library(source: str, **constants: int) -> ctypes.CDLL:
    """`source` is a file beside this one. CC names the compiler.

    CFLAGS is ignored: build environments such as conda's set it for the oldest processors.
    """
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    flags = [*_FLAGS, *(f"-D{name}={value}" for name, value in constants.items())]
    try:
        temporary = tempfile.TemporaryDirectory(prefix="prefixgate-", ignore_cleanup_errors=True)
    except OSError as error:
        raise RuntimeError(f"{error.strerror}; set TMPDIR to a writable folder") from None
    with temporary as folder:
        library = Path(folder) / "kernels.so"
        files = [str(Path(__file__).with_name(source)), "-o", str(library)]
        command = [*compiler, *flags, *files, "-lm"]
        try:
            result = subprocess.run(command, capture_output=True)
        except FileNotFoundError:
            raise RuntimeError(f"{compiler[0]} is not installed: install gcc, or set CC") from None
        if result.returncode:
            raise RuntimeError(f"{compiler[0]} failed: {result.stderr.decode(errors='replace')}")
        try:
            return ctypes.CDLL(str(library))
        except OSError as error:
            raise RuntimeError(f"{error}; is TMPDIR on a noexec mount?") from None


def constant(library: ctypes.CDLL, name: str) -> int:
    return ctypes.c_int64.in_dll(library, name).value


def function(library: ctypes.CDLL, name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, name))


def address(tensor: Tensor, shape: tuple[int, ...]) -> int:
    """Where a kernel finds the tensor. It checks nothing itself, and would read out of bounds."""
    if tensor.shape != shape or tensor.dtype != torch.float32 or not tensor.is_contiguous():
        raise ValueError(f"needs contiguous float32 {shape}, not {tensor.dtype} {tensor.shape}")
    return tensor.data_ptr()
