"""Mamba-2 layers: a short convolution, and a recurrence with a state for each head."""

import itertools

import torch
from torch.nn.functional import silu, softplus

from tests.support.vllm.cpu.kernels import kernel


@kernel
def causal_conv1d_update_cpu_vec(inputs, states, weight, bias, activation, blocks, starts, padding):
    """Convolves one new token of each request with those that its state remembers."""
    if inputs.dim() != 2 or len(inputs) != blocks.numel():
        raise NotImplementedError("draft tokens")
    blocks, history = blocks.flatten().long(), weight.shape[1] - 1
    window = torch.cat([states[blocks, :, :history], inputs[:, :, None]], dim=2)
    is_real = blocks != padding
    states[blocks[is_real], :, :history] = window[is_real, :, 1:]
    result = (window * weight).sum(2) + (0 if bias is None else bias)
    return silu(result) if activation else result


@kernel
def selective_state_update_cpu(
    states, x, dt, a, b, c, d, gate, dt_bias, dt_softplus, sources, targets, null_block, output,
    num_accepted, starts,
):  # fmt: skip
    """Advances each request's state by one token."""
    if gate is not None or num_accepted is not None:
        raise NotImplementedError("a gate, or draft tokens")
    sources = sources.flatten().long()
    targets = sources if targets is None else targets.flatten().long()
    dt = softplus(dt + dt_bias) if dt_softplus else dt + dt_bias
    b, c = (_for_each_head(each, x)[:, :, None] for each in (b, c))
    advanced = states[sources] * (dt[..., None] * a).exp() + (dt * x)[..., None] * b
    is_real = sources != null_block
    states[targets[is_real]] = advanced[is_real]
    output.copy_((advanced * c).sum(3) + d * x)


def scan_chunks(
    x, dt, a, b, c, chunk_size, output, *, D, z, dt_bias, initial_states,
    return_intermediate_states, cu_seqlens, cu_chunk_seqlens, **others,
):  # fmt: skip
    """Runs each request's tokens, and returns the state after each request or after each chunk.

    It replaces the compiled kernel's wrapper too, which in vLLM 0.35 returns no chunk's state.
    """
    if z is not None:
        raise NotImplementedError("a gate")
    dt = softplus(dt + dt_bias)
    b, c = (_for_each_head(each, x)[:, :, None] for each in (b, c))
    decays, states = (dt * a).exp()[..., None, None], (dt[..., None] * x)[..., None] * b
    for index, (start, end) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = 0 if initial_states is None else initial_states[index]
        for position in range(start, end):
            state = states[position].add_(decays[position] * state)
    output.copy_((states * c).sum(3) + D.reshape(x.shape[1], -1) * x)
    return states[(cu_chunk_seqlens if return_intermediate_states else cu_seqlens)[1:] - 1]


def export_checkpoints(
    exporter, checkpoints, *, raw_qkv, conv_state, cu_seqlens, recurrent_checkpoint,
    recurrent_state, recurrent_rows,
):  # fmt: skip
    """Copies the states at a block boundary inside a step to that block. vLLM's is in Triton."""
    for index, block in enumerate(checkpoints.state_indices.tolist()):
        offset = int(checkpoints.checkpoint_offsets[index])
        if block and offset > 0:
            history = raw_qkv[: cu_seqlens[index] + offset][-exporter.state_len :]
            conv_state[block, :, : exporter.state_len] = history.T
            recurrent_state[block] = recurrent_checkpoint[recurrent_rows[index]]


def _for_each_head(groups, x):
    return groups.repeat_interleave(x.shape[1] // groups.shape[1], dim=1)
