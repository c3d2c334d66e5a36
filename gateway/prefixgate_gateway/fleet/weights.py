"""Tells whether two workers have the same weights, and which weights most workers have."""

import math
from collections.abc import Iterable
from functools import lru_cache
from statistics import fmean, pstdev
from typing import NamedTuple

from prefixgate.internal.v1 import worker_pb2 as pb

# The most that two probes of the same weights may differ, as `_distance` measures it.
# Rounding to bfloat16 gives 0.01 on SmolLM2-135M and Granite 4.0 350M, and 0.04 on GPT-2.
# SmolLM2-135M and its Instruct fine-tune are 0.16 apart.
TOLERANCE = 0.1


class Weights(NamedTuple):
    """What a worker says of its weights."""

    fingerprint: str = ""
    probe: tuple[float, ...] = ()  # empty if the fingerprint is all that it has


def weights_of(status: pb.WatchResponse) -> Weights:
    return Weights(status.weights_fingerprint, tuple(status.weights_probe))


@lru_cache(4096)
def difference(own: Weights, others: Weights) -> str:
    """Tells an operator how a worker's weights differ from the others'. Empty if they do not."""
    if own.fingerprint != others.fingerprint:
        return f"weights and dtype {own.fingerprint}, others have {others.fingerprint}"
    if own.probe and others.probe and (found := _distance(own.probe, others.probe)) > TOLERANCE:
        return (
            f"other weights: its log-probabilities of a fixed text are {found:.0%} from the "
            "others'; give every vLLM the same checkpoint and quantisation"
        )
    return ""


def commonest(all_weights: Iterable[Weights], current: Weights) -> Weights:
    """Returns the weights that most workers have. The `current` ones win a tie."""
    # A worker without a probe matches any probe, so it votes last and leads no group that has one.
    votes = {current: 0} if current.probe else {}
    for own in sorted(all_weights, key=lambda each: not each.probe):
        leader = next((each for each in votes if not difference(own, each)), own)
        votes[leader] = votes.get(leader, 0) + 1
    winner = max(votes, key=lambda w: (votes[w], not difference(w, current)), default=Weights())
    return winner if votes.get(winner) else Weights()


def _distance(one: tuple[float, ...], other: tuple[float, ...]) -> float:
    """Returns the mean difference of two probes, as a share of how much their values vary.

    Rounding moves most values a little, and a few by much more. A mean forgives those few.
    """
    spread = max(pstdev(one), pstdev(other))
    mean = fmean(abs(a - b) for a, b in zip(one, other, strict=False))
    return mean / spread if spread else math.inf if mean else 0
