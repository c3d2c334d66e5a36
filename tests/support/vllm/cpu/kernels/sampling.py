"""The steps of sampling that vLLM's runner does not have in torch already."""

import numpy as np
import torch

from tests.support.vllm.cpu.kernels import kernel, spans


@kernel
def gumbel_sample_cpu(logits, rows, temperatures, seeds, positions, divides, *precision):
    """Draws a token from each row of `logits`. The draw depends on the seed and position alone."""
    tokens, temperatures = [], temperatures.tolist()
    for index, (row, scores) in enumerate(zip(rows.tolist(), logits.float().numpy(), strict=True)):
        if row >= 0 and temperatures[row]:
            random = np.random.default_rng([int(seeds[row]) % 2**64, int(positions[index])])
            scores = scores / (temperatures[row] if divides else 1) + random.gumbel(
                size=len(scores)
            )
        tokens.append(scores.argmax())
    return torch.tensor(tokens, dtype=torch.int64)


@kernel
def apply_logit_bias_cpu(
    logits, rows, positions, num_allowed, allowed, num_biased, biased, biases, min_lengths,
    num_stops, may_restore, stops, restores,
):  # fmt: skip
    for scores, row, position in zip(logits, rows.tolist(), positions.tolist(), strict=False):
        if num_allowed[row]:
            is_allowed = torch.zeros_like(scores, dtype=torch.bool)
            is_allowed[allowed[row, : num_allowed[row]]] = True
            scores.masked_fill_(~is_allowed, -torch.inf)
        scores.index_add_(0, biased[row, : num_biased[row]], biases[row, : num_biased[row]])
        if position + 1 < min_lengths[row]:
            without_stops = scores.index_fill(0, stops[row, : num_stops[row]].long(), -torch.inf)
            if not (restores and may_restore[row] and without_stops.isneginf().all()):
                scores.copy_(without_stops)


@kernel
def get_prompt_logprobs_token_ids_cpu(num_tokens, starts, rows, num_computed, all_tokens):
    """Returns the token that follows each of the step's tokens."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for row, own in spans(rows, starts):
        found = all_tokens[row, num_computed[row] + 1 :][: own.stop - own.start]
        following[own][: len(found)] = found
    return following
