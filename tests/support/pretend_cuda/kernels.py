"""The Triton kernels in plain torch, with the same arguments. Triton's interpreter is too slow.

They sum in float64, so that a row's float32 result all but never depends on the other rows.
Convolutions and scans are the torch backend's, which takes each row by itself.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixgate_worker.model.backends.torch.recurrence import TorchRecurrence
from prefixgate_worker.model.recurrent_layers import ConvLayer, ScanInputs, ScanLayer, ScanShape
from prefixgate_worker.model.state_plan import StatePlan
from tests.support.pretend_cuda.machine import card_of


def launch(machine, name, grid, args, options):
    """A kernel sees only addresses, on the thread's current card."""
    card, tensors = machine.card(), [each for each in args if isinstance(each, Tensor)]
    takes_strides = name in _STRIDED_KERNELS
    for position, each in enumerate(args):
        if isinstance(each, Tensor) and card_of(each) is not card:
            raise ValueError(f"{name}: pointer argument {position} is not on {card.device}")
        if isinstance(each, Tensor) and not (each[0] if takes_strides else each).is_contiguous():
            raise ValueError(f"{name}: argument {position} is not contiguous")
    kernel = _KERNELS[name]
    machine.submit(card, lambda: kernel(grid, *args, **options), tensors, tensors)


def rotate_and_store(_grid, qkv, rotations, slots, kv, _stride, *, HEADS, KV_HEADS, **_):
    if rotations is not None:
        rotated = qkv[:, : HEADS + KV_HEADS]
        turns = rotations.double().view(torch.complex128)[:, None]
        rotated.copy_((rotated.double().view(torch.complex128) * turns).view(torch.float64))
    is_real = slots >= 0
    kv.flatten(0, 1)[:, slots[is_real]] = qkv[is_real, HEADS:].transpose(0, 1).to(kv.dtype)


def attend(_grid, qkv, kv, _stride, tiles, tables, positions, first_parts, out, *rest, **sizes):
    """The first split of a tile takes all its positions, and the others are left empty."""
    parts, log_sums, num_splits, scale, window, softcap, sinks = rest
    heads, block_size, segment = sizes["HEADS"], sizes["BLOCK_SIZE"], sizes["SEGMENT"]

    def attend_to(rows, table, start, stop):
        """Returns the output and the log of the weights' sum, for each row and head."""
        keys, position = torch.arange(start, stop), positions[rows, None]
        slots = tables[table + keys // block_size].long() * block_size + keys % block_size
        k, v = kv[:, :, slots].double()
        q = qkv[rows, :heads].double().unflatten(1, (len(k), -1))
        scores = torch.einsum("rhgd,hkd->rhgk", q, k) * scale
        scores = scores if softcap is None else softcap * (scores / softcap).tanh()
        hidden = keys > position
        if window is not None:
            hidden |= keys < _window_start(position, window, sizes["SLIDES"])
        scores.masked_fill_(hidden[:, None, None], -torch.inf)
        weights = scores.softmax(-1).masked_fill_(hidden[:, None, None], 0)
        mixed = torch.einsum("rhgk,hkd->rhgd", weights, v)
        return mixed.flatten(1, 2), scores.logsumexp(-1).flatten(1)

    for first_row, num_rows, start, stop, table, part in tiles.view(-1, 6).tolist():
        rows = torch.arange(first_row, first_row + num_rows)
        if num_rows and segment:
            for index in range(start // segment, -(-stop // segment)):
                kept = rows[positions[rows] >= index * segment]
                span = max(start, index * segment), min(stop, (index + 1) * segment)
                mixed, log_sum = attend_to(kept, table, *span)
                into = first_parts[kept] + index
                parts[into], log_sums[into] = mixed.float(), log_sum.float()
        elif num_rows and part < 0:
            mixed, log_sum = attend_to(rows, table, start, stop)
            if sinks is not None:
                mixed *= (log_sum - sinks).sigmoid()[..., None]
            out[rows] = mixed.flatten(1).to(out.dtype)
        elif num_rows:
            mixed, log_sum = attend_to(rows, table, start, stop)
            into = first_parts[rows, None] + part + torch.arange(num_splits)
            parts[into], log_sums[into] = 0, -torch.inf
            parts[into[:, 0]], log_sums[into[:, 0]] = mixed.float(), log_sum.float()


def merge_parts(_grid, parts, log_sums, positions, first_parts, out, window, sinks, **sizes):
    starts, stops = first_parts[:-1], first_parts[1:]
    if not len(rows := (starts < stops).nonzero()[:, 0]):
        return
    starts, stops = starts[rows, None], stops[rows, None]
    if sizes["SEGMENT"] and window is not None:
        earliest = _window_start(positions[rows, None], window, sizes["SLIDES"])
        starts = starts + earliest // sizes["SEGMENT"]
    index = starts + torch.arange(int((stops - starts).max()))
    is_spare, index = index >= stops, index.minimum(stops - 1)
    logs = log_sums[index].double().masked_fill(is_spare[..., None], -torch.inf)
    total = logs.logsumexp(1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.double())
    out[rows] = (parts[index] * (logs - total).exp()[..., None]).sum(1).flatten(1).to(out.dtype)


def multiply(_grid, x, weight, bias, out, _num_rows, **_):
    out.copy_(F.linear(x.double(), weight.double(), None if bias is None else bias.double()))


def rms_norm(grid, x, scales, out, eps, *, HEADS, SIZE, **_):
    source, target = (each.view(-1, HEADS, SIZE)[:, : grid[1]] for each in (x, out))
    target.copy_(F.rms_norm(source.double(), [SIZE], eps=eps) * scales)


def silu_gate(_grid, gate_up, out, *_):
    gate, up = gate_up.double().chunk(2, dim=-1)
    out.copy_(F.silu(gate) * up)


def convolve(_grid, *args, DILATION, HAS_SILU, **_):
    recurrence, (offset, out, weight, bias, x, _stride) = _recurrence(*args)
    sums = recurrence.conv(ConvLayer(offset, weight, bias, DILATION), x.double())
    out.copy_(F.silu(sums) if HAS_SILU else sums)


def scan(_grid, *args, HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE, **flags):
    recurrence, (offset, out, rates, skip, scale, _eps, *strided) = _recurrence(*args)
    shape = ScanShape(HEADS, KEY_HEADS, KEY_SIZE, VALUE_SIZE)
    is_delta, by_key = flags["IS_DELTA"], flags["DECAYS_BY_KEY"]
    layer = ScanLayer(offset, shape, is_delta, by_key, rates, skip, flags["NORMALIZES"], scale)
    inputs = (out[..., :0] if x is None else x for x in strided[::2])
    out.copy_(recurrence.scan(layer, ScanInputs(*inputs)))


def _recurrence(plan, first_stop, first_page, planes, _num_planes, _num_pages, _floats, *rest):
    """Returns what runs the plan, and the kernel's other arguments."""
    chunks, stops, pages = plan.tensor_split([first_stop, first_page])
    lists = chunks.view(-1, 4).tolist(), stops.view(-1, 2).tolist(), pages.tolist()
    return TorchRecurrence(planes, StatePlan(*lists)), rest


def _window_start(position, window, slides):
    return (position + 1 - window).clamp(min=0) if slides else position // window * window


_STRIDED_KERNELS = {"convolve": convolve, "scan": scan}  # Only their rows must be contiguous.
_KERNELS = {
    each.__name__: each
    for each in (rotate_and_store, attend, merge_parts, multiply, rms_norm, silu_gate)
} | _STRIDED_KERNELS
