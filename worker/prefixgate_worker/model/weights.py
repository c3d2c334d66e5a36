"""Reads a checkpoint's safetensors files, one tensor at a time."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_PIECE_BYTES = 1 << 26


class Weights(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, *shape: int) -> Tensor:
        """Returns the tensor as stored. It may be a view of its file: copy it to keep it."""


class CheckpointWeights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._paths: dict[str, Path] = {}
        for path in _weight_files(checkpoint):
            with _open(path) as file:
                self._paths.update(dict.fromkeys(file.keys(), path))

    def __contains__(self, name: str) -> bool:
        return name in self._paths

    def __iter__(self) -> Iterator[str]:
        return iter(self._paths)

    def read(self, name: str, *shape: int) -> Tensor:
        if name not in self:
            raise ConfigError(f"the checkpoint has no weight {name}")
        tensor = self.view(name)
        self.check_type(name, tensor)
        if tensor.shape != shape:
            raise ConfigError(
                f"weight {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}"
            )
        return tensor

    @staticmethod
    def check_type(name: str, tensor: Tensor) -> None:
        if tensor.dtype not in _FLOAT_TYPES:
            raise ConfigError(
                f"weight {name} is {tensor.dtype}; quantised checkpoints are not supported"
            )

    def bytes_when_loaded(self, dtype: torch.dtype) -> list[int]:
        """Returns each tensor's size in main memory. For float32, weights keep their type."""
        sizes = []
        for name in self:
            tensor = self.view(name)
            if tensor.dtype == torch.uint8 and name.endswith("_blocks"):
                sizes.append(4 * tensor.numel())  # Two MXFP4 numbers become two of bfloat16.
            else:
                sizes.append(tensor.numel() * min(tensor.itemsize, dtype.itemsize))
        return sizes

    def widest_except(self, vocab_size: int) -> int:
        """Returns the longest axis of any tensor that has no axis for the vocabulary."""
        shapes = (self.view(name).shape for name in self)
        return max((max(shape) for shape in shapes if shape and vocab_size not in shape), default=1)

    def digest(self, threads: int) -> bytes:
        """Covers every byte of every tensor, and does not depend on how they are sharded."""
        with ThreadPoolExecutor(threads) as executor:
            digests = executor.map(self._tensor_digest, sorted(self._paths))
            return hashlib.sha256(b"".join(digests)).digest()

    def pieces(self, name: str) -> Iterator[Tensor]:
        """The tensor's bytes, of which only one piece at a time takes memory."""
        tensor = self.view(name)
        for start in range(0, tensor.nbytes, _PIECE_BYTES):
            tensor = self.view(name) if start else tensor
            yield tensor.reshape(-1).view(torch.uint8)[start : start + _PIECE_BYTES]

    def _tensor_digest(self, name: str) -> bytes:
        tensor = self.view(name)
        # SHA-256 has its own instructions on current processors, and runs outside the GIL.
        digest = hashlib.sha256(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode())
        for piece in self.pieces(name):
            digest.update(piece.numpy().data)
        return digest.digest()

    def view(self, name: str) -> Tensor:
        """The tensor in its file, unchecked."""
        # A mapping per tensor, so that pages already read leave the process with the tensor.
        with _open(self._paths[name]) as file:
            tensor: Tensor = file.get_tensor(name)
            return tensor


def _weight_files(checkpoint: Checkpoint) -> list[Path]:
    if (checkpoint.folder / _SINGLE_FILE).is_file():
        return [checkpoint.folder / _SINGLE_FILE]
    weight_map = checkpoint.read_json(_INDEX_FILE).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict):
        raise ConfigError(
            f"{checkpoint.folder} has no weights: it needs {_SINGLE_FILE}, "
            f"or shards listed in {_INDEX_FILE}"
        )
    return [checkpoint.folder / name for name in sorted(set(map(str, weight_map.values())))]


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise ConfigError(f"weights file {path} is missing")
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise ConfigError(f"weights file {path} is truncated or unreadable: {error}") from None
