"""Checks of convolutions and scans that every backend must pass."""

from dataclasses import replace
from itertools import pairwise

import torch

from prefixgate_worker.model.backends import check
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import trial_memory
from prefixgate_worker.model.layers import AttentionLayer, Heads
from prefixgate_worker.model.recurrent_layers import ConvLayer, ScanInputs, ScanLayer, ScanShape
from prefixgate_worker.runner import Chunk, StateTable, Stop

KINDS = ("conv", "dilated", "pointwise", "mamba2", "mamba1", "gated_delta", "kimi_delta")
AWKWARD = ScanShape(4, 2, 10, 37)  # It fills no vector, band or tile.
_ROWS = 21


def layer_of(kind, device="cpu", shape=AWKWARD):
    generator, (heads, _, key_size, value_size) = torch.Generator().manual_seed(0), shape

    def noise(*sizes):
        return torch.randn(sizes, generator=generator).to(device)

    delta = {"is_delta": True, "normalizes": True, "scale": 0.3}
    return {
        "conv": ConvLayer(0, noise(4, 8 * value_size), noise(8 * value_size), has_silu=True),
        "dilated": ConvLayer(0, noise(3, value_size), dilation=4),
        "pointwise": ConvLayer(0, noise(1, value_size)),
        "mamba2": ScanLayer(0, shape, skip=noise(heads, value_size)),
        "mamba1": ScanLayer(0, shape, rates=-noise(heads, key_size, value_size).exp()),
        "gated_delta": ScanLayer(0, shape, **delta),
        "kimi_delta": ScanLayer(0, shape, decays_by_key=True, **delta),
    }[kind]


def apply(backend, memory, chunks, layer, inputs):
    """The chunks must be in the batch's order."""
    recurrence = backend.recurrence(memory, Batch.of(chunks, 4096))
    if isinstance(layer, ConvLayer):
        return recurrence.conv(layer, *inputs).clone()
    return recurrence.scan(layer, ScanInputs(*inputs)).clone()


def chunk_of(start, end, source, *stops):
    return Chunk([0] * (end - start), start, [0], None, state=StateTable(source, stops))


def poisoned_memory(backend, layer, num_states, kv_dtype=None):
    attention, floats = (
        [AttentionLayer.plain(0, Heads(1, 1, 32))],
        layer.offset + layer.state_floats,
    )
    dtype = kv_dtype or backend.dtype
    memory, states = trial_memory(attention, 1, 8, dtype, backend.device, floats, num_states)
    memory.state_planes.fill_(torch.nan)
    return memory, states


def check_bits(backend, layer, kv_dtype=None):
    """Returns the rows' output, after checking that no cut, snapshot or neighbour changes a bit."""
    layer, noise = replace(layer, offset=128), check._noise(backend)
    if isinstance(layer, ConvLayer):
        inputs = [noise(_ROWS, layer.channels)]
    else:
        inputs = check._scan_inputs(layer, _ROWS, noise)
    memory, (end, snapshot, own, other) = poisoned_memory(backend, layer, 4, kv_dtype)
    first = chunk_of(0, _ROWS, (), Stop(2, snapshot), Stop(_ROWS, end))
    whole = apply(backend, memory, [first], layer, inputs)

    def bits(pages):
        return memory.state_planes[:, pages].view(torch.int32).clone()

    kept = bits(snapshot)
    for start, stop in pairwise([2, 3, 4, 9, 10, _ROWS]):
        resumed = chunk_of(start, stop, snapshot if start == 2 else own, Stop(stop, own))
        chunks = [chunk_of(0, 2, (), Stop(2, other)), resumed]
        rows = [0, 1, *range(start, stop)]
        assert apply(backend, memory, chunks, layer, [x[rows] for x in inputs]).equal(whole[rows])
    assert bits(own).equal(bits(end)) and bits(other).equal(kept) and bits(snapshot).equal(kept)
    return whole
