"""Builds a runner from a checkpoint and the operator's settings."""

import hashlib
import time
from collections.abc import Sequence
from functools import partial

import structlog
import torch

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.model import host
from prefixgate_worker.model.backends.pick import pick_backend
from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.exactness import rounding_of, why_not_exact
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layout import Layout
from prefixgate_worker.model.native.config import ModelConfig, NotNative, parse_config
from prefixgate_worker.model.native.decoder import NativeDecoder
from prefixgate_worker.model.operations import Decoder
from prefixgate_worker.model.pool_size import WORKING_BYTES, PoolOptions, host_blocks, pool_blocks
from prefixgate_worker.model.torch_runner import TorchRunner
from prefixgate_worker.model.weights import CheckpointWeights

log = structlog.get_logger()

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_GIB = 1 << 30


def load_runner(
    checkpoint: Checkpoint,
    *,
    block_size: int,
    num_blocks: int | None = None,
    host_bytes: int = 0,
    device: str = "auto",
    dtype: str = "auto",
    kv_dtype: str = "auto",
    exact: bool = False,
    decoder: str = "auto",
    memory_fraction: float | None = None,
    threads: int | None = None,
    step_tokens: int | None = None,
    max_running: int = 64,
    speculative_tokens: int = 0,
    schema_bytes: int = 0,
    store_buffer_bytes: int = 0,
    colocated: Sequence[str] = (),
) -> TorchRunner:
    """Loads the model and allocates its KV memory. Call it on the thread that will call `step`.

    The pool leaves room for a full step, and under a memory limit for schemas and the store too.
    `colocated` has the device of each worker on this machine, if there are several. They divide
    its cores, and those on one device divide that device's memory.
    """
    started = time.monotonic()
    _check_settings(block_size, num_blocks, memory_fraction, threads)
    torch_device = _pick_device(device)
    torch_dtype = _pick_dtype(dtype, torch_device)
    kv_type = _pick_kv_dtype(kv_dtype, torch_dtype)
    threads = threads or max(1, host.usable_cores() // max(len(colocated), 1))
    pool = PoolOptions(
        block_size=block_size,
        num_blocks=num_blocks,
        memory_fraction=memory_fraction,
        host_bytes=host_bytes,
        step_tokens=step_tokens,
        max_running=max_running,
        speculative_tokens=speculative_tokens,
        schema_bytes=schema_bytes,
        store_buffer_bytes=store_buffer_bytes,
        workers_on_device=max([*map(_full_name, colocated)].count(_full_name(device)), 1),
    )
    torch.set_num_threads(threads)
    config = _native_config(checkpoint, decoder)
    pick = partial(
        pick_backend,
        block_size=block_size,
        dtype=torch_dtype,
        device=torch_device,
        kv_dtype=kv_type,
        exact=exact,
    )
    read_weights = partial(_weights_that_fit, checkpoint, torch_dtype, torch_device, host_bytes)
    model: Decoder
    try:
        if config:
            weights, backend = read_weights(), pick(config.attention_layers())
            model, described = NativeDecoder(config, weights, backend), config.describe()
        else:
            # Imported here because transformers takes seconds, which the native decoder is spared.
            from prefixgate_worker.model.transformers.load import load_decoder

            plain = TorchBackend(torch.float32, torch_device)
            model, backend, weights, described = load_decoder(
                checkpoint, read_weights, torch_dtype, plain, partial(pick, rotates=False)
            )
        if (inexact := why_not_exact(model, backend)) and exact:
            raise ConfigError(f"--exact: answers cannot be identical, because {inexact}")
        state = model.state_floats, not model.is_static
        layout = Layout(model.layers, block_size, kv_type, *state)
        num_blocks = pool_blocks(pool, layout, model, backend, weights, kv_type)
        memory = KVMemory(model.layers, num_blocks, block_size, kv_type, torch_device, *state)
        fingerprint = _fingerprint(described, torch_dtype, kv_type, weights, threads)
        untouched = memory.num_bytes if torch_device.type == "cpu" else 0
        on_host = host_blocks(host_bytes, memory.num_bytes // num_blocks, untouched)
        rounding = None if inexact else rounding_of(model, backend)
        runner = TorchRunner(model, memory, backend, fingerprint, on_host, rounding)
    except torch.OutOfMemoryError as error:
        reason = str(error).splitlines()[0]
        raise ConfigError(f"the model and its KV memory do not fit on {device}: {reason}") from None
    log.info(
        "model loaded",
        device=str(torch_device),
        dtype=str(torch_dtype).removeprefix("torch."),
        kv_dtype=str(kv_type).removeprefix("torch."),
        decoder="native" if config else "transformers",
        attention=backend.name,
        threads=threads,
        context_tokens=model.context_tokens,
        num_blocks=memory.num_blocks,
        host_blocks=runner.num_host_blocks,
        pool_gib=round(memory.num_bytes / _GIB, 2),
        seconds=round(time.monotonic() - started, 1),
    )
    if inexact:
        log.info("answers may differ in their last bits", reason=inexact)
    else:
        log.info("answers are identical to the last bit")
    return runner


def _check_settings(
    block_size: int, num_blocks: int | None, memory_fraction: float | None, threads: int | None
) -> None:
    counts = {"block size": block_size, "number of KV blocks": num_blocks, "thread count": threads}
    for name, count in counts.items():
        if count is not None and count < 1:
            raise ConfigError(f"the {name} must be at least 1, not {count}")
    if memory_fraction is not None and not 0 < memory_fraction <= 1:
        raise ConfigError(f"the memory fraction must be in (0, 1], not {memory_fraction}")


def _native_config(checkpoint: Checkpoint, decoder: str) -> ModelConfig | None:
    """None leaves the model to the transformers decoder."""
    if decoder not in ("auto", "native", "transformers"):
        raise ConfigError(f"decoder {decoder} is not one of auto, native, transformers")
    if decoder == "transformers":
        return None
    try:
        return parse_config(checkpoint.read_json("config.json"))
    except NotNative as reason:
        if decoder == "native":
            raise ConfigError(f"--decoder native: {reason}; try --decoder auto") from None
        log.info("not a model for the native decoder", reason=str(reason))
        return None


def _full_name(device: str) -> str:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return "cuda:0" if device == "cuda" else device


def _pick_device(name: str) -> torch.device:
    if (name := _full_name(name)) == "cpu":
        return torch.device("cpu")
    kind, _, index = name.partition(":")
    if kind != "cuda" or not index.isdecimal():
        raise ConfigError(f"device {name} is not one of auto, cpu, cuda and cuda:N")
    if not torch.cuda.is_available():
        raise ConfigError(f"device {name}: torch {torch.__version__} finds no CUDA device")
    if int(index) >= torch.cuda.device_count():
        raise ConfigError(f"device {name}: there are {torch.cuda.device_count()} CUDA devices")
    # Triton and CUDA graphs use the calling thread's current device.
    torch.cuda.set_device(int(index))
    return torch.device("cuda", int(index))


def _pick_dtype(name: str, device: torch.device) -> torch.dtype:
    lacks_bfloat16 = device.type == "cuda" and not torch.cuda.is_bf16_supported(
        including_emulation=False
    )
    if name == "auto":
        name = "float32" if device.type == "cpu" else "float16" if lacks_bfloat16 else "bfloat16"
    if name == "bfloat16" and lacks_bfloat16:
        raise ConfigError(
            f"dtype bfloat16: the {torch.cuda.get_device_name(device)} lacks it, as do all cards "
            "before compute capability 8.0; use float16 or float32"
        )
    if name not in _DTYPES:
        raise ConfigError(f"dtype {name} is not one of auto, {', '.join(_DTYPES)}")
    return _DTYPES[name]


def _pick_kv_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    if name not in ("auto", "float16"):
        raise ConfigError(f"KV dtype {name} is not one of auto, float16")
    return _DTYPES.get(name, dtype)


def _weights_that_fit(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, host_bytes: int
) -> CheckpointWeights:
    """Returns the weights unread, or raises ConfigError if main memory cannot hold their load."""
    weights, needs = CheckpointWeights(checkpoint), {}
    working = WORKING_BYTES
    if device.type == "cpu":
        sizes = weights.bytes_when_loaded(dtype)
        needs["the weights"] = sum(sizes)
        working = max([working, *sizes])  # A tensor is held twice while it is laid out.
    host.require_memory(needs | {"working memory": working, "--kv-host-bytes": host_bytes})
    return weights


def _fingerprint(
    config: str, dtype: torch.dtype, kv_dtype: torch.dtype, weights: CheckpointWeights, threads: int
) -> str:
    types = f"{dtype}" if kv_dtype == dtype else f"{dtype} {kv_dtype}"
    described = f"{config} {types}".encode() + weights.digest(threads)
    return hashlib.blake2b(described, digest_size=8).hexdigest()
