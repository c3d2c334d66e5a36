"""How many requests share each word of a prompt, wherever it stands in them.

A word's popularity is that of the commonest run of RUN_WORDS words that it is part of. A template's
words are then as popular as the template, and a value filled into it only as popular as that value.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from prefixgate_cli.explain.entry import Entry

RUN_WORDS = 6

Ints: TypeAlias = NDArray[np.int64]

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_WORD = re.compile(r"(?:[^\W\u3040-\u9fff]+|\S)\s*|\s+")
_MIXER = 0x5851F42D4C957F2D
_EDGE = np.zeros(RUN_WORDS - 1, np.int64)  # Around each message, so that no run spans two.


class Words(NamedTuple):
    """One element for each word of a request."""

    popularity: Ints
    message: Ints


def word_offsets(entry: Entry, message: int) -> Sequence[int]:
    """Where each word of the message starts, and then where the last one ends."""
    text = entry.texts[message]
    if entry.field == "token_ids":
        return range(len(text) + 1)
    return [*(word.start() for word in _WORD.finditer(text)), len(text)]


def measure(entries: Sequence[Entry]) -> Iterator[Words]:
    """Yields each entry's words. Requests count only within their own namespace."""
    known: dict[tuple[str, str], Ints] = {}
    layouts, distinct = [], []
    for entry in entries:
        messages = []
        for text in entry.texts:
            if (key := (entry.field, text)) not in known:
                words = text if entry.field == "token_ids" else _WORD.findall(text)
                known[key] = np.fromiter(map(hash, words), np.int64, len(words))
            messages.append(known[key])
        runs, order = np.unique(_runs(entry, messages), return_inverse=True)
        layouts.append(([len(words) for words in messages], order.astype(np.int32)))
        distinct.append(runs)
    if not distinct:
        return
    ends = np.cumsum([len(runs) for runs in distinct])
    _, index, counts = np.unique(np.concatenate(distinct), return_inverse=True, return_counts=True)
    for (lengths, positions), own in zip(layouts, np.split(index, ends[:-1]), strict=True):
        yield _words(counts[own][positions], lengths)


def _runs(entry: Entry, messages: list[Ints]) -> Ints:
    """A hash for each window of RUN_WORDS."""
    words = np.concatenate([_EDGE, *(part for each in messages for part in (each, _EDGE))])
    count = len(words) - RUN_WORDS + 1
    runs = np.full(count, hash((entry.tenant, entry.cache_scope)), np.int64)
    for shift in range(RUN_WORDS):
        runs = runs * _MIXER + words[shift : shift + count]
    return runs


def _words(run_counts: Ints, lengths: list[int]) -> Words:
    message = np.repeat(np.arange(len(lengths)), lengths)
    first_run = np.arange(len(message)) + message * len(_EDGE)
    covering = [run_counts[first_run + shift] for shift in range(RUN_WORDS)]
    return Words(np.maximum.reduce(covering), message)
