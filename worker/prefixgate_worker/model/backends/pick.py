"""Picks the fastest attention that works here. Each is checked against SDPA before it serves."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import structlog
import torch
from torch import Tensor

from prefixgate_worker.model.backends.cpu.attention import CpuAttention
from prefixgate_worker.model.backends.cpu.forward import Rows, cpu_forward
from prefixgate_worker.model.backends.torch.attention import SdpaAttention
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.native.config import ModelConfig
from prefixgate_worker.model.native.decoder import Attention, Decoder, silu_gate
from prefixgate_worker.model.native.rope import Rope
from prefixgate_worker.runner import Chunk

log = structlog.get_logger()

MakeAttention = Callable[[ModelConfig, KVMemory, Batch, Tensor], Attention]

# The largest error of any row, relative to that row.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# Steps of (tokens before the chunk, tokens in it) that reach every kernel.
_TRIAL_STEPS = [[(300, 1)], [(0, 1), (200, 1), (333, 1)], [(290, 45), (0, 3), (260, 1)]]
_LONG_TRIAL_STEP = [(70, 520), (9, 1)]
_LONG_PREFIX_TRIAL_STEP = [(1100, 1), (1050, 2)]
_MIN_TRIAL_SHARED_TOKENS = 160
_TRIAL_ROWS = 7


class Backend(NamedTuple):
    name: str
    # A row per token and perhaps padding, of which those that are sampled hold the last layer's
    # output. The next call may reuse it.
    forward: Callable[[Batch], Tensor]


def pick_backend(decoder: Decoder, memory: KVMemory) -> Backend:
    try:
        if decoder.device.type == "cuda":
            # Older cards get no tensor cores from it, and kernels that take minutes to compile
            # and can overflow their shared memory.
            if torch.cuda.get_device_capability(decoder.device) < (8, 0):
                raise RuntimeError("Triton needs a card of compute capability 8.0 or later")
            return triton_backend(decoder, memory)
        if decoder.dtype == torch.float32:
            return cpu_backend(decoder, memory)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Compilers and private operators fail in every way.
        log.error(
            "FAST ATTENTION IS OFF: falling back to SDPA, which is correct but much slower",
            reason=f"{type(error).__name__}: {error}",
        )
    return sdpa_backend(decoder, memory)


def sdpa_backend(decoder: Decoder, memory: KVMemory) -> Backend:
    return Backend("sdpa", partial(_sdpa_forward, decoder, memory))


def cpu_backend(decoder: Decoder, memory: KVMemory) -> Backend:
    steps = [*_TRIAL_STEPS, _LONG_PREFIX_TRIAL_STEP]
    check_against_sdpa(CpuAttention, decoder.config, memory, steps)
    _check_cpu_layer(decoder)
    return Backend("cpu", partial(cpu_forward, decoder, memory))


def triton_backend(decoder: Decoder, memory: KVMemory, *, graphs: bool = True) -> Backend:
    # Imported here because CPU builds of torch come without Triton.
    from prefixgate_worker.model.backends.cuda.attention import triton_attention
    from prefixgate_worker.model.backends.cuda.forward import TritonForward

    check_against_sdpa(triton_attention, decoder.config, memory, [*_TRIAL_STEPS, _LONG_TRIAL_STEP])
    forward = TritonForward(decoder, memory)
    if graphs:
        forward.capture_graphs()
    return Backend("triton", forward)


def check_against_sdpa(
    make_attention: MakeAttention,
    config: ModelConfig,
    like: KVMemory,
    steps: list[list[tuple[int, int]]],
) -> None:
    """Raises unless the outputs and the stored KV agree on random steps. `like` is not changed."""
    config = replace(config, num_layers=1)
    device, dtype = like.kv.device, like.kv.dtype
    generator = torch.Generator(device).manual_seed(0)
    noise = partial(torch.randn, generator=generator, dtype=dtype, device=device)
    for step in steps:
        batch = Batch.of(list(_trial_chunks(step, like.block_size)), like.block_size)
        num_blocks = 1 + max(max(chunk.blocks) for chunk in batch.chunks)
        memory = KVMemory(config, num_blocks, like.block_size, dtype, device)
        before = torch.full_like(memory.kv, torch.nan)
        for chunk in batch.chunks:
            written = memory.slots(chunk.blocks)[: chunk.start]
            before[:, :, :, written] = noise(before[:, :, :, written].shape)
        qkv = noise(len(batch.slots), config.num_heads + 2 * config.num_kv_heads, config.head_size)
        rotations = Rope(config, device).rotations(torch.tensor(batch.positions, device=device))
        results = []
        for make in (make_attention, SdpaAttention):
            memory.kv.copy_(before)
            out = make(config, memory, batch, rotations)(0, qkv.clone())
            results.append((out.float(), memory.kv.float().nan_to_num(1.0)))
        for what, actual, expected in zip(("output", "stored KV"), *results, strict=True):
            if not (error := _error(actual, expected)) <= _TOLERANCES[dtype]:
                raise ArithmeticError(f"its {what} differs from SDPA's by {error:.2g} on {step}")


def _check_cpu_layer(decoder: Decoder) -> None:
    """Raises unless the kernels around attention agree with `Layer.forward`."""
    config, layer = decoder.config, decoder.layers[0]

    def attention(layer: int, qkv: Tensor) -> Tensor:
        return qkv[:, : config.num_heads].flatten(1).contiguous()

    expected = torch.randn(
        _TRIAL_ROWS, config.hidden_size, generator=torch.Generator().manual_seed(0)
    )
    rows = Rows(config, expected.clone())
    actual = rows.finish(layer, attention(0, rows.qkv(layer)))
    layer.forward(expected, attention, silu_gate)
    if not (error := _error(actual, expected)) <= _TOLERANCES[torch.float32]:
        raise ArithmeticError(f"its layer differs from torch's by {error:.2g}")


def _error(actual: Tensor, expected: Tensor) -> float:
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())


def _trial_chunks(step: list[tuple[int, int]], block_size: int) -> Iterator[Chunk]:
    """Chunks on a common run of blocks, each followed by scattered ones of its own."""
    num_shared = max(_MIN_TRIAL_SHARED_TOKENS, *(start // 2 for start, _ in step)) // block_size
    num_blocks = [-(-(start + length) // block_size) for start, length in step]
    free = random.Random(0).sample(range(num_shared, num_shared + sum(num_blocks)), sum(num_blocks))
    for (start, length), count in zip(step, num_blocks, strict=True):
        shared = range(min(num_shared, start // block_size))
        blocks = [*shared, *(free.pop() for _ in range(count - len(shared)))]
        yield Chunk([0] * length, start, blocks, None)


def _sdpa_forward(decoder: Decoder, memory: KVMemory, batch: Batch) -> Tensor:
    token_ids, positions = torch.tensor([batch.token_ids, batch.positions], device=decoder.device)
    attention = SdpaAttention(decoder.config, memory, batch, decoder.rope.rotations(positions))
    return decoder.forward(token_ids, attention)
