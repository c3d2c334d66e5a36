"""Turns logits into tokens. Nothing here keeps state."""

import hashlib
import struct
from collections.abc import Sequence

import torch
from torch import Tensor

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.steering import steer
from prefixgate_worker.runner import LEAST_LOGPROB, Sampled, Steering

# Below this, dividing by the temperature could overflow, and the result is greedy in any case.
_MIN_TEMPERATURE = 1e-6
# Bounds the [rows, vocab] temporaries of a draw.
_MAX_DRAW_ELEMENTS = 1 << 22
# How many float32 tensors of each of those shapes are alive at once, at most.
_COPIES_OF_LOGITS, _COPIES_IN_A_DRAW = 6, 8


def sample(
    logits: Tensor,
    samplings: Sequence[Sampling],
    positions: Sequence[int],
    steerings: Sequence[Steering | None] = (),
    refused_ids: Sequence[int] = (),
) -> list[Sampled]:
    """Picks a token from each row of `logits`, [rows, vocab], for the given position.

    No token of `refused_ids` is picked. The log-probabilities stay the model's own.
    """
    scores = logprobs = logits.log_softmax(-1, dtype=torch.float32)
    if refused_ids:
        refused = torch.tensor(refused_ids, device=logits.device)
        scores, logits = (x.index_fill(1, refused, -torch.inf) for x in (scores, logits))
    token_ids = _argmax(logits)
    if steered := {row: steering for row, steering in enumerate(steerings) if steering}:
        scores = scores.clone()
        for row, steering in steered.items():
            steer(scores[row].copy_(logits[row]), samplings[row], steering)
            if _is_greedy(samplings[row]):
                token_ids[row] = _argmax(scores[row : row + 1])[0]
    drawn = [row for row, sampling in enumerate(samplings) if not _is_greedy(sampling)]
    rows_at_once = max(1, _MAX_DRAW_ELEMENTS // logits.shape[1])
    for first in range(0, len(drawn), rows_at_once):
        rows = drawn[first : first + rows_at_once]
        uniforms = [_uniform(samplings[row].seed, positions[row]) for row in rows]
        token_ids[rows] = _draw(scores[rows], [samplings[row] for row in rows], uniforms)
    chosen = logprobs.gather(1, token_ids[:, None])[:, 0].tolist()
    return [
        # In this order, max() keeps a NaN.
        Sampled(token_id, max(logprob, LEAST_LOGPROB), top)
        for token_id, logprob, top in zip(
            token_ids.tolist(), chosen, _likeliest(logprobs, samplings), strict=True
        )
    ]


def working_bytes(num_rows: int, vocab_size: int) -> int:
    """Returns the most memory that `sample` takes, with its logits."""
    drawn = min(num_rows * vocab_size, max(_MAX_DRAW_ELEMENTS, vocab_size))
    return 4 * (_COPIES_OF_LOGITS * num_rows * vocab_size + _COPIES_IN_A_DRAW * drawn)


def _argmax(scores: Tensor) -> Tensor:
    if scores.is_cuda:
        return scores.argmax(-1)
    return torch.from_numpy(scores.float().numpy().argmax(-1))  # NumPy's is vectorised.


def _likeliest(
    logprobs: Tensor, samplings: Sequence[Sampling]
) -> list[tuple[tuple[int, float], ...]]:
    tops: list[tuple[tuple[int, float], ...]] = [()] * len(samplings)
    # Each count by itself, because the order of ties depends on it.
    for count in {sampling.top_logprobs for sampling in samplings} - {0}:
        rows = [row for row, sampling in enumerate(samplings) if sampling.top_logprobs == count]
        values, token_ids = logprobs[rows].topk(min(count, logprobs.shape[1]))
        found = zip(token_ids.tolist(), values.clamp(min=LEAST_LOGPROB).tolist(), strict=True)
        for row, columns in zip(rows, found, strict=True):
            tops[row] = tuple(zip(*columns, strict=True))
    return tops


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1 or _top_p(sampling) <= 0


def _top_p(sampling: Sampling) -> float:
    return sampling.top_p if sampling.HasField("top_p") else 1.0


def _uniform(seed: int, position: int) -> float:
    """A number in (0, 1] that depends on nothing else."""
    digest = hashlib.blake2b(struct.pack("<qq", seed, position), digest_size=8).digest()
    return ((int.from_bytes(digest) >> 11) + 1) / (1 << 53)


def _draw(scores: Tensor, samplings: Sequence[Sampling], uniforms: Sequence[float]) -> Tensor:
    """Inverts each row's cumulative distribution at its uniform number."""
    vocab_size = scores.shape[1]
    settings = [
        (sampling.temperature, _top_p(sampling), min(sampling.top_k or vocab_size, vocab_size), u)
        for sampling, u in zip(samplings, uniforms, strict=True)
    ]
    columns = torch.tensor(settings, dtype=torch.float64, device=scores.device).split(1, dim=1)
    temperature, top_p, top_k, uniform = columns  # each [rows, 1]
    weights = (scores / temperature.float()).softmax(-1)
    if any(sampling.min_p for sampling in samplings):
        min_p = weights.new_tensor([[min(sampling.min_p, 1)] for sampling in samplings])
        weights = weights.where(weights >= min_p * weights.amax(-1, keepdim=True), 0)
    if any(p < 1 or k < vocab_size for _, p, k, _ in settings):
        weights = weights.where(weights >= _least_kept(weights, top_p, top_k.long()), 0)
    # In order of token id: in order of weight, rounding could swap two near-equal tokens.
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    token_ids = torch.searchsorted(cumulative, uniform * cumulative[:, -1:])
    return token_ids[:, 0].clamp(max=vocab_size - 1)


def _least_kept(weights: Tensor, top_p: Tensor, top_k: Tensor) -> Tensor:
    """The smallest weight of each row that passes top-k and then top-p, [rows, 1]."""
    ranked = _descending(weights)
    cumulative = ranked.cumsum(-1, dtype=torch.float64)
    last = torch.searchsorted(cumulative, top_p * cumulative.gather(1, top_k - 1))
    return ranked.gather(1, last.minimum(top_k - 1))


def _descending(weights: Tensor) -> Tensor:
    if weights.is_cuda:
        return weights.sort(descending=True).values
    # NumPy's sort is vectorised and computes no indices, which makes it many times faster.
    negated = -weights
    negated.numpy().sort()
    return negated.neg_()
