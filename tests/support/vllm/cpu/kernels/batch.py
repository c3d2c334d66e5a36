"""Builds a step's inputs, and records its outputs.

The runner keeps each request's state in a row of its tables. `rows` lists those of the step.
"""

import numpy as np

from tests.support.vllm.cpu.kernels import kernel, spans


def _arrays(*tensors):
    """Returns views that are much quicker to index than tensors are."""
    return (tensor.numpy() for tensor in tensors)


@kernel
def gather_block_table_cpu(tables, gathered, rows, num_blocks, padded_size):
    gathered[:padded_size] = 0
    tables, gathered, num_blocks = _arrays(tables, gathered, num_blocks)
    for index, row in enumerate(rows.tolist()):
        gathered[index, : num_blocks[row]] = tables[row, : num_blocks[row]]


@kernel
def compute_slot_mapping_cpu(tables, slots, rows, starts, positions, block_size, enabled, padding):
    tables, slots, positions = _arrays(tables, slots, positions)
    slots[:] = padding
    for row, span in spans(rows, starts):
        if enabled and row >= 0:
            blocks, offsets = np.divmod(positions[span], block_size)
            slots[span] = tables[row, blocks].astype(np.int64) * block_size + offsets


@kernel
def prepare_prefill_inputs_cpu(inputs, lookahead, rows, starts, tokens, prompt_lengths, computed):
    inputs, lookahead, tokens, computed = _arrays(inputs, lookahead, tokens, computed)
    for row, span in spans(rows, starts):
        rest, count = tokens[row, computed[row] : int(prompt_lengths[row])], span.stop - span.start
        if len(rest):
            inputs[span] = tokens[row, computed[row] : computed[row] + count]
            following = rest[count : count + len(lookahead)]
            lookahead[:, row] = 0
            lookahead[: len(following), row] = following


@kernel
def prepare_pos_seq_lens_cpu(rows, starts, computed, positions, lengths):
    computed, positions, lengths = _arrays(computed, positions, lengths)
    lengths[:] = 0
    for index, (row, span) in enumerate(spans(rows, starts)):
        lengths[index] = computed[row] + span.stop - span.start
        positions[span] = np.arange(computed[row], lengths[index])


@kernel
def combine_sampled_and_draft_tokens_cpu(
    inputs, rows, last_sampled, starts, lengths, prompt_lengths, drafts, logit_starts, num_logits, _
):
    """Feeds each answer its last token, and returns the indices of the tokens that need logits."""
    if num_logits != len(rows):
        raise NotImplementedError("draft tokens")
    lasts = starts[1 : num_logits + 1].long() - 1
    answering = lengths[:num_logits] > prompt_lengths[rows]
    inputs[lasts[answering]] = last_sampled.flatten()[rows[answering]].to(inputs.dtype)
    return lasts


@kernel
def post_update_cpu(
    rows, computed, last_sampled, counts, sampled, num_sampled, num_rejected, starts, tokens, totals
):
    sizes = [0] * len(rows) if starts is None else starts.diff().tolist()
    computed, last_sampled, tokens, totals = _arrays(computed, last_sampled, tokens, totals)
    sampled, num_sampled, num_rejected = _arrays(sampled, num_sampled, num_rejected)
    for index, row in enumerate(rows.tolist()):
        if row < 0:
            continue
        computed[row] += sizes[index] - num_rejected[index]
        for token in sampled[index, : num_sampled[index]]:
            last_sampled[row] = tokens[row, totals[row]] = token
            totals[row] += 1
            if counts is not None:
                counts.numpy()[row, token] += 1
