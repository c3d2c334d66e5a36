"""Compares a backend's operations with torch's, on random inputs."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from operator import methodcaller

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.backends.torch.backend import TorchBackend
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory, trial_memory
from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.model.operations import Backend
from prefixgate_worker.model.recurrent_layers import (
    ConvLayer,
    RecurrentLayer,
    ScanInputs,
    ScanLayer,
)
from prefixgate_worker.runner import Chunk, StateTable, Stop

TrialStep = list[tuple[int, int]]  # for each chunk, the tokens before it and the tokens in it

# The largest error of any row, relative to that row.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_MIN_TRIAL_SHARED_TOKENS = 288
_TRIAL_ROWS = [1, 2, 3, 4, 5, 6, 23]  # Together they reach every size of a CPU product's tile.
# A layer's offset and the KV heads that shape the pages: some cut a state at odd places.
_TRIAL_PLACES = [(5, Heads(3, 3, 22)), (384, Heads(2, 2, 16))]
_TRIAL_BLOCK_SIZE = 32


def check_dense(backend: Backend) -> None:
    """Raises unless linear, norm and gate agree with torch."""
    reference, noise = TorchBackend(backend.dtype, backend.device), _noise(backend)
    for stored in _TOLERANCES:
        _check_products(backend, noise(72, 40).to(stored), noise)
    scales = noise(40)
    norm = backend.norm(scales, 1e-5)
    for rows in _TRIAL_ROWS:
        x = noise(rows, 40)
        _compare("norm", norm(x), reference.norm(scales, 1e-5)(x))
        heads = noise(rows, 5, 20)
        expected = heads.clone()
        backend.head_norm(scales.view(2, 20), 1e-5)(heads)
        reference.head_norm(scales.view(2, 20), 1e-5)(expected)
        _compare("norm of heads", heads, expected)
        _compare("gate", backend.gate(x), reference.gate(x))


def _check_products(backend: Backend, weight: Tensor, noise: Callable[..., Tensor]) -> None:
    (outputs, inputs), bias = weight.shape, noise(len(weight))
    linear = backend.linear(weight, bias)
    ids = torch.arange(outputs, device=backend.device).flip(0)
    _compare("lookup", backend.tied(weight, None)[0](ids), weight[ids].to(backend.dtype))
    for rows in _TRIAL_ROWS:
        x, residual = noise(rows, inputs), noise(rows, outputs)
        product = F.linear(x, weight.to(backend.dtype), bias)
        _compare("product", linear(x), product)
        _compare("added product", linear(x, add_to=residual.clone()), residual + product)


def check_attention(
    backend: Backend,
    layer: AttentionLayer,
    block_size: int,
    steps: Sequence[TrialStep],
    *,
    rotates: bool = True,
    kv_dtype: torch.dtype | None = None,
) -> None:
    """Raises unless the outputs and the stored KV agree with SDPA's."""
    reference, noise = TorchBackend(backend.dtype, backend.device), _noise(backend)
    heads, kv_dtype = layer.heads, kv_dtype or backend.dtype
    # Scores of the usual size, whatever the layer's scale: larger ones magnify every rounding.
    layer = replace(layer, scale=min(layer.scale, heads.size**-0.5))
    for step in steps:
        batch = Batch.of(list(_trial_chunks(step, block_size)), block_size)
        num_blocks = 1 + max(max(chunk.blocks) for chunk in batch.chunks)
        memory = KVMemory([layer], num_blocks, block_size, kv_dtype, backend.device)
        (kv,) = memory.tensors
        before = torch.full_like(kv, torch.nan)
        for chunk in batch.chunks:
            written = memory.slots(chunk.blocks)[: chunk.start]
            before[:, :, :, written] = noise(before[:, :, :, written].shape).to(kv_dtype)
        qkv = noise(len(batch.slots), heads.num_qkv, heads.size)
        pairs = noise(len(batch.slots), heads.size // 2, 2).float()
        rotations = F.normalize(pairs, dim=2).flatten(1) if rotates else None
        results = []
        for each in (backend, reference):
            kv.copy_(before)
            out = each.attention(memory, batch)(layer, qkv.clone(), rotations)
            results.append((out, kv.nan_to_num(1.0)))
        for what, actual, expected in zip(("attention", "stored KV"), *results, strict=True):
            _compare(f"{what} on {step}", actual, expected, kv_dtype)


def check_recurrence(backend: Backend, layer: RecurrentLayer) -> None:
    """Raises unless the outputs and the stored states agree with torch's."""
    for offset, heads in _TRIAL_PLACES:
        _check_step(backend, replace(layer, offset=offset), AttentionLayer.plain(0, heads))


def _check_step(backend: Backend, layer: RecurrentLayer, attention: AttentionLayer) -> None:
    """The step has a new chunk, a decode in place, and a chunk that goes on from a snapshot."""
    reference, noise = TorchBackend(backend.dtype, backend.device), _noise(backend)
    floats, device = layer.offset + layer.state_floats, backend.device
    memory, states = trial_memory(
        [attention], 1, _TRIAL_BLOCK_SIZE, backend.dtype, device, floats, num_states=6
    )
    tables = [
        (0, StateTable((), [Stop(2, states[0]), Stop(9, states[1])])),
        (7, StateTable(states[2], [Stop(8, states[2])])),
        (4, StateTable(states[3], [Stop(9, states[4]), Stop(10, states[5])])),
    ]
    chunks = [Chunk([0] * (x.stops[-1].position - at), at, [0], None, state=x) for at, x in tables]
    batch, planes = Batch.of(chunks, _TRIAL_BLOCK_SIZE), memory.state_planes
    before, rows = torch.full_like(planes, torch.nan), len(batch.slots)
    for source in states[2:4]:
        before[:, source] = noise(before[:, source].shape).float()
    if isinstance(layer, ConvLayer):
        run = methodcaller("conv", layer, noise(rows, layer.channels + 3)[:, 3:])
    else:
        run = methodcaller("scan", layer, _scan_inputs(layer, rows, noise))
    results = []
    for each in (backend, reference):
        planes.copy_(before)
        out = run(each.recurrence(memory, batch)).flatten(1)
        results.append((out, planes.transpose(0, 1).flatten(1).nan_to_num(1.0)))
    name = "convolution" if isinstance(layer, ConvLayer) else "scan"
    for what, actual, expected in zip((name, f"{name}'s state"), *results, strict=True):
        _compare(what, actual, expected)


def _scan_inputs(layer: ScanLayer, rows: int, noise: Callable[..., Tensor]) -> ScanInputs:
    q, k, v, log_decay, beta = (noise(shape) for shape in layer.input_shapes(rows))
    k *= layer.shape.key_size**-0.5
    return ScanInputs(q, k, v, -(3 * log_decay.float() - 2).exp(), beta.float().sigmoid())


def _noise(backend: Backend) -> Callable[..., Tensor]:
    generator = torch.Generator(backend.device).manual_seed(0)
    return partial(torch.randn, generator=generator, dtype=backend.dtype, device=backend.device)


def _compare(
    what: str, actual: Tensor, expected: Tensor, through: torch.dtype | None = None
) -> None:
    """`through` is a type that the numbers were rounded to on their way."""
    tolerance = max(_TOLERANCES[expected.dtype], _TOLERANCES[through or expected.dtype])
    lengths = expected.float().norm(dim=-1).clamp(min=torch.finfo().tiny)  # A row may be zeros.
    errors = (actual.float() - expected.float()).norm(dim=-1) / lengths
    if not (error := float(errors.max())) <= tolerance:
        raise ArithmeticError(f"its {what} differs from torch's by {error:.2g}")


def _trial_chunks(step: TrialStep, block_size: int) -> Iterator[Chunk]:
    """Chunks on a common run of blocks, each followed by scattered ones of its own."""
    num_shared = max(_MIN_TRIAL_SHARED_TOKENS, *(start // 2 for start, _ in step)) // block_size
    num_blocks = [-(-(start + length) // block_size) for start, length in step]
    free = random.Random(0).sample(range(num_shared, num_shared + sum(num_blocks)), sum(num_blocks))
    for (start, length), count in zip(step, num_blocks, strict=True):
        shared = range(min(num_shared, start // block_size))
        blocks = [*shared, *(free.pop() for _ in range(count - len(shared)))]
        yield Chunk([0] * length, start, blocks, None)
