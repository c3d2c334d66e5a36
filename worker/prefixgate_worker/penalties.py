"""The tokens whose logits a request moves: those that it biases, and those that it has seen."""

import copy
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.runner import SHIFT


def moves_logits(sampling: Sampling) -> bool:
    return bool(sampling.logit_bias) or _counts_tokens(sampling)


class Penalties:
    """Made from the tokens alone, so a worker that resumes an answer has the same."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], answer: Sequence[int]) -> None:
        self._sampling = sampling
        repetition = _repetition(sampling)
        biased = np.fromiter(sampling.logit_bias, np.int64)
        said, counts = np.unique(np.asarray(answer, np.int64), return_counts=True)
        seen = np.union1d(np.asarray(prompt if repetition != 1 else (), np.int64), said)

        token_ids = np.union1d(seen, biased)
        shifts = np.zeros(len(token_ids), SHIFT)
        shifts["token_id"], shifts["repetition"] = token_ids, 1
        shifts["bias"][token_ids.searchsorted(biased)] = [*sampling.logit_bias.values()]
        shifts["repetition"][token_ids.searchsorted(seen)] = repetition
        shifts["count"][token_ids.searchsorted(said)] = counts
        self.shifts: NDArray[np.void] = shifts  # in order of token id

    def after(self, token_id: int) -> "Penalties":
        """A copy that has noted the token."""
        following = copy.copy(self)
        following.shifts = self.shifts.copy()
        following.add(token_id)
        return following

    def add(self, token_id: int) -> None:
        """Notes the answer's next token. No step may be reading `shifts`."""
        if not _counts_tokens(self._sampling):
            return
        token_ids = self.shifts["token_id"]
        index = int(token_ids.searchsorted(token_id))
        if index == len(token_ids) or token_ids[index] != token_id:
            self.shifts = np.insert(self.shifts, index, np.zeros(1, SHIFT))
        shift = self.shifts[index]
        shift["token_id"], shift["repetition"] = token_id, _repetition(self._sampling)
        shift["count"] += 1


def _repetition(sampling: Sampling) -> float:
    return sampling.repetition_penalty if sampling.HasField("repetition_penalty") else 1.0


def _counts_tokens(sampling: Sampling) -> bool:
    return (
        bool(sampling.presence_penalty or sampling.frequency_penalty) or _repetition(sampling) != 1
    )
