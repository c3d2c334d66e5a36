"""Decides how many blocks the pool has, so that all else that a worker needs still fits."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from prefixgate.internal.cache.runs import run_blocks
from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model import host
from prefixgate_worker.model.full_step import FullStep, estimate_on_cpu, rehearse_on_cuda
from prefixgate_worker.model.host import size_text
from prefixgate_worker.model.layout import Layout
from prefixgate_worker.model.operations import Backend, Decoder
from prefixgate_worker.model.torch_runner import default_step_tokens
from prefixgate_worker.model.weights import CheckpointWeights
from prefixgate_worker.runner import MAX_COPIED_BYTES, drafting_tokens

# Main memory for the kernels' compiler, the vocabulary and requests.
WORKING_BYTES = 128 << 20
# Main memory for the records of one block, in the pool and in its reports to the index.
RECORD_BYTES = 1 << 10
# The pool's part of main memory that other programs use too.
_SHARED_FRACTION = 0.25
# Other steps have other shapes, and so leave other gaps in torch's allocator.
_MIN_CUDA_SLACK_BYTES, _CUDA_SLACK_FRACTION = 128 << 20, 0.25


@dataclass(frozen=True)
class PoolOptions:
    block_size: int
    num_blocks: int | None
    memory_fraction: float | None
    host_bytes: int
    step_tokens: int | None
    max_running: int
    speculative_tokens: int
    schema_bytes: int  # main memory that compiling schemas may take
    store_buffer_bytes: int  # 0 without a store
    workers_on_device: int


class _Room(NamedTuple):
    """This worker's part of a device, in bytes."""

    free: int
    needed: int  # beside the pool, for a full step
    default: int  # the pool without --kv-memory-fraction, if that leaves what is needed


def pool_blocks(
    options: PoolOptions,
    layout: Layout,
    decoder: Decoder,
    backend: Backend,
    weights: CheckpointWeights,
    kv_dtype: torch.dtype,
) -> int:
    """Returns the number of blocks on the device, or raises ConfigError with the sizes."""
    device, per_block, shape = backend.device, layout.block_bytes, layout.state_shape
    # One block of tokens in every layer, and a request's two copies of its recurrent state.
    least = 1 + shape.window_pages + 2 * shape.state_pages
    if options.num_blocks:
        num_blocks = options.num_blocks * (1 + shape.window_pages)
        if (size := num_blocks * per_block) > (free := _free_bytes(device)):
            raise ConfigError(
                f"a KV memory of {options.num_blocks} blocks ({size_text(size)}) "
                f"does not fit in the {size_text(free)} free on {device}"
            )
        if num_blocks < least:
            raise ConfigError(
                f"--kv-blocks must be at least {-(-least // (1 + shape.window_pages))}, "
                "to hold one request's recurrent state"
            )
        return num_blocks

    usual = default_step_tokens(device)
    drafting = drafting_tokens(usual, options.speculative_tokens)
    step = FullStep(options.step_tokens or usual, max(options.max_running, drafting))
    if device.type == "cuda":
        room = _room_on_cuda(options, step, decoder, backend, kv_dtype, per_block)
    else:
        widest = weights.widest_except(decoder.vocab_size)
        host_records = options.host_bytes // per_block * RECORD_BYTES
        room = _room_on_cpu(options, estimate_on_cpu(step, decoder, backend, widest) + host_records)
        per_block += RECORD_BYTES
    fraction = options.memory_fraction
    size = min(int(room.free * fraction) if fraction else room.default, room.free - room.needed)
    if size < least * per_block:
        within = f"a memory fraction of {fraction} of " if fraction else ""
        smallest = "a request's state" if shape.state_pages else "a KV block"
        raise ConfigError(
            f"{smallest} of {least * per_block} bytes does not fit in {within}the "
            f"{size_text(room.free)} that this worker has free on {device}, where it needs "
            f"{size_text(room.needed)} beside the pool; give it more memory, or lower "
            "--step-tokens or --max-running-requests"
        )
    return size // per_block


def host_blocks(host_bytes: int, per_block: int, untouched_bytes: int) -> int:
    """Returns the host tier's blocks. A CPU's pool has yet to take its `untouched_bytes`."""
    if 0 < host_bytes < per_block:
        raise ConfigError(
            f"--kv-host-bytes {host_bytes} is less than one block of {per_block} bytes; "
            "give it a unit, as in 20GiB"
        )
    if host_bytes > (free := max(host.free_memory_bytes() - untouched_bytes, 0)):
        raise ConfigError(
            f"--kv-host-bytes: {size_text(host_bytes)} does not fit in the "
            f"{size_text(free)} of host memory that is free"
        )
    return host_bytes // per_block


def _room_on_cpu(options: PoolOptions, other_bytes: int) -> _Room:
    is_alone = host.has_own_memory_limit()
    free = host.free_memory_bytes() // (1 if is_alone else options.workers_on_device)
    needed, default = other_bytes + WORKING_BYTES + options.host_bytes, int(free * _SHARED_FRACTION)
    if is_alone:
        default = max(default, free - needed - options.schema_bytes - options.store_buffer_bytes)
    return _Room(free, needed, default)


def _room_on_cuda(
    options: PoolOptions,
    step: FullStep,
    decoder: Decoder,
    backend: Backend,
    kv_dtype: torch.dtype,
    per_block: int,
) -> _Room:
    taken, free = rehearse_on_cuda(step, decoder, backend, options.block_size, kv_dtype)
    needed = taken + max(_MIN_CUDA_SLACK_BYTES, int(taken * _CUDA_SLACK_FRACTION))
    if options.host_bytes:  # A step sets aside the blocks that leave, for new ones and for hits.
        new_blocks = -(-step.prompt_tokens // options.block_size) + options.max_running
        needed += min(MAX_COPIED_BYTES + new_blocks * per_block, options.host_bytes)
    if options.store_buffer_bytes:  # It gathers the runs that it saves, and one run that it loads.
        run_bytes = run_blocks(options.block_size) * per_block
        needed += min(MAX_COPIED_BYTES + 2 * run_bytes, options.store_buffer_bytes)
    free //= options.workers_on_device
    return _Room(free, needed, free)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return host.free_memory_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]
