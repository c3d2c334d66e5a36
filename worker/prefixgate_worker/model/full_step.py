"""Finds out how much memory a worker's largest step takes, so that the pool can leave that much.

On CUDA the step is run once. On a CPU that would delay the start, so the memory is estimated.
"""

import contextlib
import gc
from dataclasses import replace
from typing import NamedTuple

import torch

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.batch import end_of
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layout import Layout
from prefixgate_worker.model.operations import Backend, Decoder
from prefixgate_worker.model.sampling import working_bytes
from prefixgate_worker.model.torch_runner import TorchRunner
from prefixgate_worker.runner import Chunk, StateShape, StateTable, Steering, Stop

# Only SDPA's memory grows with the context. Beyond this, one of its steps may fail.
_MAX_CONTEXT_TOKENS = 32_768
# A row's live activations, in units of its widest one. A mixture of experts has the most.
_WIDEST_ACTIVATIONS_AT_ONCE = 8
# Largest first, so that each reuses the last one's memory. The pool's slack covers the gaps.
_SMALL_STEP_TOKENS = sorted({round(256 * 0.82**n) for n in range(28)}, reverse=True)
_COSTLIEST_SAMPLING = Sampling(temperature=1, top_p=0.9, min_p=0.01, top_logprobs=20)


class FullStep(NamedTuple):
    """The most that one step computes."""

    prompt_tokens: int
    sampled_rows: int


class Rehearsal(NamedTuple):
    step_bytes: int  # what torch took for the step and for the CUDA graphs
    free_bytes: int  # what was free on the device, with those counted as free


def estimate_on_cpu(step: FullStep, decoder: Decoder, backend: Backend, widest: int) -> int:
    """Returns the step's bytes. `widest` is the most outputs of any product in a layer."""
    rows, itemsize = step.prompt_tokens + step.sampled_rows, backend.dtype.itemsize
    needed = rows * widest * _WIDEST_ACTIVATIONS_AT_ONCE * itemsize
    if backend.name == "sdpa":  # It makes a mask, and gathers a layer's KV.
        heads = [layer.heads for layer in decoder.layers]
        per_key = max((2 * rows * x.group_size + 4 * x.num_kv * x.size for x in heads), default=0)
        needed += per_key * min(decoder.context_tokens, _MAX_CONTEXT_TOKENS) * itemsize
        needed += decoder.state_floats * torch.float32.itemsize  # a few copies of one layer's
    return needed + working_bytes(step.sampled_rows, decoder.vocab_size)


def rehearse_on_cuda(
    step: FullStep, decoder: Decoder, backend: Backend, block_size: int, kv_dtype: torch.dtype
) -> Rehearsal:
    """Captures the graphs and runs the step on a small KV memory, and then frees all of that.

    A graph holds the KV memory's address, so the real memory needs graphs of its own.
    """
    device = backend.device
    torch.cuda.empty_cache()
    per_token = Layout(decoder.layers, 1, kv_dtype).block_bytes
    longest = torch.cuda.mem_get_info(device)[0] // per_token
    context = max(min(decoder.context_tokens, _MAX_CONTEXT_TOKENS, longest), 1)
    state = decoder.state_floats, not decoder.is_static
    memory = KVMemory(decoder.layers, 1, block_size, kv_dtype, device, *state)
    before = torch.cuda.memory_reserved(device)
    runner = TorchRunner(decoder, memory, backend, "")
    with contextlib.suppress(ArithmeticError):  # The logits mean nothing, and may overflow.
        runner.step(_chunks(step, context, memory))
    if not decoder.is_static:
        # In a small step, transformers may give each token a copy of its experts' weights.
        for count in _SMALL_STEP_TOKENS:
            runner.step(_chunks(FullStep(count, 0), min(count, context), memory))
    # torch keeps what the step has freed, so this is the peak.
    taken = torch.cuda.memory_reserved(device) - before
    free = torch.cuda.mem_get_info(device)[0] + taken + memory.num_bytes
    del runner, memory
    gc.collect()
    torch.cuda.empty_cache()
    return Rehearsal(taken, free)


def _chunks(step: FullStep, context: int, memory: KVMemory) -> list[Chunk]:
    """Prompts that end at `context`, and decodes. All their blocks and pages are block 0."""
    table = [0] * -(-context // memory.block_size)
    whole, rest = divmod(step.prompt_tokens, context)
    lengths = [length for length in [*[context] * whole, rest] if length]
    prompts = [Chunk([0] * length, context - length, table, None) for length in lengths]
    decode = Chunk([0], 0, [0], _COSTLIEST_SAMPLING, Steering())
    chunks, shape = [*prompts, *[decode] * step.sampled_rows], memory.layout.state_shape
    return [_with_state(x, shape, memory.block_size) for x in chunks] if any(shape) else chunks


def _with_state(chunk: Chunk, shape: StateShape, block_size: int) -> Chunk:
    pages, end = [0] * shape.state_pages, end_of(chunk)
    first = max(0, chunk.start // block_size - shape.window_blocks)
    window = [[0] * shape.window_pages] * (-(-end // block_size) - first)
    return replace(
        chunk, state=StateTable(pages, [Stop(end, pages)], window=window, window_start=first)
    )
