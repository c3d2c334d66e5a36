"""Runs a stack of layers as one call into C, much as a CUDA graph would.

Each kernel pushes Python's code and data out of the caches, so Python between the kernels would
take a fifth of a small model's decode step.
"""

from torch import Tensor

from prefixgate_worker.model.backends.cpu.attention import CpuAttention
from prefixgate_worker.model.backends.cpu.calls import Caller, Recording
from prefixgate_worker.model.backends.cpu.compiler import address
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer
from prefixgate_worker.model.operations import Attention, Stack


class ReplayedStack:
    """Records the stack's calls anew only when a step has more rows than any before it."""

    def __init__(self, stack: Stack, caller: Caller) -> None:
        self._stack, self._caller = stack, caller
        self._recording = Recording(0)
        # What the recording was made with:
        self._memory: KVMemory | None = None
        self._kinds: list[AttentionLayer] = []
        self._widths = 0, 0

    def __call__(self, x: Tensor, rotations: Tensor, attention: Attention) -> None:
        assert isinstance(attention, CpuAttention)
        if len(x) > self._recording.rows or attention.memory is not self._memory:
            self._record(x, rotations, attention)
        self._recording.set_inputs(self._inputs(x, rotations, attention))
        self._caller.replay(self._recording, len(x))

    def _record(self, x: Tensor, rotations: Tensor, attention: CpuAttention) -> None:
        self._recording = Recording(0)  # Frees the old tensors first.
        with self._caller.recording(len(x)) as recording:
            self._stack(x, rotations, attention)
        self._memory, self._kinds = attention.memory, attention.kinds()
        self._widths = x.shape[1], rotations.shape[1]
        recording.mark_inputs(self._inputs(x, rotations, attention))
        self._recording = recording

    def _inputs(self, x: Tensor, rotations: Tensor, attention: CpuAttention) -> list[int]:
        rows, (x_width, rotations_width) = attention.num_rows, self._widths
        tensors = address(x, (rows, x_width)), address(rotations, (rows, rotations_width))
        return [*tensors, *(attention.step(layer).address for layer in self._kinds)]
