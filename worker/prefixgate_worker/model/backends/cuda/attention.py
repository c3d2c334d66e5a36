"""Launches the attention kernels for one step."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from prefixgate_worker.model.backends.cuda import attention_kernels as kernels
from prefixgate_worker.model.backends.cuda.inputs import Inputs, pack, unpack
from prefixgate_worker.model.backends.cuda.plan import plan_wave
from prefixgate_worker.model.backends.cuda.tiling import Shape, Tiling
from prefixgate_worker.model.backends.cuda.waves import cut_waves
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads

_HEADS_AT_ONCE = 8


class Scratch(NamedTuple):
    """Holds the parts from `attend` until their merge. Every wave and layer uses it in turn."""

    parts: Tensor
    log_sums: Tensor

    @classmethod
    def of(cls, num_parts: int, heads: Heads, device: torch.device) -> "Scratch":
        log_sums = torch.empty(max(num_parts, 1), heads.num_q, dtype=torch.float32, device=device)
        return cls(log_sums.new_empty(*log_sums.shape, heads.size), log_sums)


class Launcher:
    """The launches of one wave, whose inputs are on the device."""

    def __init__(self, shape: Shape, inputs: Inputs, tiling: Tiling, scratch: Scratch) -> None:
        self.shape, self.inputs = shape, inputs
        self._tiling, self._scratch = tiling, scratch
        splits = tiling.splits(shape)
        self._attends = [
            (inputs.tiles, shape.tiles, splits, tiling.attend_options(shape.tile_rows))
        ]
        if shape.shares:  # The plan has cut these tiles already, so they take one split.
            options = tiling.attend_options(tiling.shared_rows(shape))
            self._attends.append((inputs.shared_tiles, tiling.shared_tiles(shape), 1, options))
        has_parts = tiling.exact or shape.shares or splits > 1
        self._merge_options = tiling.merge_options() if has_parts else None

    def store(self, qkv: Tensor, rotations: Tensor | None, kv: Tensor) -> None:
        heads = self._tiling.heads
        kernels.rotate_and_store[len(qkv), -(-heads.num_qkv // _HEADS_AT_ONCE)](
            *(qkv, rotations, self.inputs.slots, kv, kv.stride(1)),
            **self._tiling.sizes,
            KV_HEADS=heads.num_kv,
            HEADS_AT_ONCE=_HEADS_AT_ONCE,
        )

    def attend(self, layer: AttentionLayer, qkv: Tensor, kv: Tensor, out: Tensor) -> None:
        rows = self.inputs.positions, self.inputs.first_parts
        window, slides = layer.window or (None, False)
        for tiles, num_tiles, splits, options in self._attends:
            kernels.attend[num_tiles * layer.heads.num_kv, splits](
                *(qkv, kv, kv.stride(1), tiles, self.inputs.tables, *rows, out, *self._scratch),
                *(splits, layer.scale, window, layer.softcap, layer.sinks),
                SLIDES=slides,
                **options,
            )
        if self._merge_options:
            kernels.merge_parts[len(qkv), layer.heads.num_q](
                *self._scratch,
                *rows,
                out,
                window,
                layer.sinks,
                SLIDES=slides,
                **self._merge_options,
            )


class TritonAttention:
    """Reads the block tables in place, and never waits for the device."""

    def __init__(self, memory: KVMemory, waves: Callable[[Heads], list[Launcher]]) -> None:
        """`waves` lays the step out in tiles that suit the heads."""
        self._memory, self._lay_out = memory, waves
        self._waves: dict[Heads, list[Launcher]] = {}

    def store(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> None:
        if layer.heads not in self._waves:
            self._waves[layer.heads] = self._lay_out(layer.heads)
        waves, kv = self._waves[layer.heads], self._memory.layers[layer.kv_index]
        turns = [None] * len(waves) if rotations is None else _by_wave(rotations, waves)
        for wave, rows, turn in zip(waves, _by_wave(qkv, waves), turns, strict=True):
            wave.store(rows, turn, kv)

    def __call__(self, layer: AttentionLayer, qkv: Tensor, rotations: Tensor | None) -> Tensor:
        self.store(layer, qkv, rotations)
        waves, kv = self._waves[layer.heads], self._memory.layers[layer.kv_index]
        out = qkv.new_empty(len(qkv), layer.heads.num_q * layer.heads.size)
        for wave, rows, into in zip(waves, _by_wave(qkv, waves), _by_wave(out, waves), strict=True):
            wave.attend(layer, rows, kv, into)
        return out


def upload_waves(batch: Batch, tiling: Tiling, device: torch.device) -> list[Launcher]:
    """Lays `batch` out with no padding."""
    waves = cut_waves(batch, tiling)
    plans = [plan_wave(wave, wave.shape(tiling), tiling) for wave in waves]
    scratch = Scratch.of(max(plan.first_parts[-1] for plan in plans), tiling.heads, device)
    launchers = []
    for wave, plan in zip(waves, plans, strict=True):
        inputs = unpack(pack(batch, wave.rows, plan, tiling).to(device), plan.shape, tiling)
        launchers.append(Launcher(plan.shape, inputs, tiling, scratch))
    return launchers


def _by_wave(x: Tensor, waves: list[Launcher]) -> list[Tensor]:
    return [x] if len(waves) == 1 else [*x.split([wave.shape.rows for wave in waves])]
