"""Finds the rare words that stand in front of common ones, where they spoil the prefix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefixgate_cli.explain.entry import Entry
from prefixgate_cli.explain.popularity import Ints, Words, word_offsets

# Less shared text than this behind a varying part is a closing phrase, not a lost prefix.
_MIN_WORDS_BEHIND = 24
_MAX_THRESHOLDS = 8
# A template is repaired for all its requests, even those whose value is common enough to hit.
_TOLERANCE_WORDS = 16


class Span(NamedTuple):
    message: int
    start: int
    end: int


def varying_spans(entry: Entry, words: Words) -> list[Span]:
    """Returns the spans whose move would leave the least to compute, in order."""
    popularity = words.popularity
    if not (np.diff(popularity) > 0).any():
        return []
    horizon = _horizons(entry, words)
    moves = [_rare(popularity, horizon, threshold) for threshold in _thresholds(popularity)]
    moves.append(np.zeros(len(popularity), bool))
    costs = [_cost(popularity, moved) for moved in moves]
    enough = min(costs) + _TOLERANCE_WORDS
    moved = next(each for each, cost in zip(moves, costs, strict=True) if cost <= enough)

    spans = []
    for message in np.unique(words.message[moved]).tolist():
        first, end = np.searchsorted(words.message, [message, message + 1])
        edges = np.flatnonzero(np.diff(moved[first:end], prepend=False, append=False))
        offsets = word_offsets(entry, message)
        spans += [Span(message, offsets[a], offsets[b]) for a, b in edges.reshape(-1, 2)]
    return spans


def _horizons(entry: Entry, words: Words) -> Ints:
    """For each word, the position that it would move to; its own if it has to stay."""
    last = np.array(entry.destinations())[words.message]
    ends = np.searchsorted(words.message, last, side="right")
    return np.where(last < 0, np.arange(len(last)), ends)


def _thresholds(popularity: Ints) -> list[int]:
    """The popularities that the most words have, highest first."""
    values, counts = np.unique(popularity[popularity > 1], return_counts=True)
    return sorted(values[np.argsort(-counts, kind="stable")[:_MAX_THRESHOLDS]].tolist())[::-1]


def _rare(popularity: Ints, horizon: Ints, threshold: int) -> NDArray[np.bool_]:
    common = popularity >= threshold
    common_before = np.concatenate([[0], np.cumsum(common)])
    passed = common_before[horizon] - common_before[:-1]
    return np.asarray(~common & (passed >= _MIN_WORDS_BEHIND))


def _cost(popularity: Ints, moved: NDArray[np.bool_]) -> float:
    """Words computed per request: a prefix that n requests share costs each of them 1/n."""
    return float((1 / np.minimum.accumulate(popularity[~moved])).sum() + moved.sum())
