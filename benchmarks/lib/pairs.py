"""Paired rounds: the same work without something and with it, and a table of their ratios."""

import math
import statistics
from collections.abc import Callable
from typing import TypeVar

from benchmarks.lib.harness import milliseconds
from prefixgate_cli.common.output import print_table

T = TypeVar("T")
Pairs = list[tuple[float, float]]  # seconds without, and with


def in_turn(number: int, without: Callable[[], T], with_it: Callable[[], T]) -> tuple[T, T]:
    """Who goes first alternates."""
    if number % 2:
        return without(), with_it()
    return (with_it(), without())[::-1]


def median_interval(ordered: list[float]) -> tuple[float, float]:
    """Returns the range that holds the true median with a confidence of 95%."""
    rank = max(0, math.floor((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2) - 1)
    return ordered[rank], ordered[-1 - rank]


class Ratios:
    def __init__(self, without: str, with_it: str) -> None:
        self._header = "time of", "pairs", without, with_it, "median ratio", "quartiles"
        self._rows: list[tuple[str, ...]] = []

    def add(self, name: str, pairs: Pairs) -> float:
        """Returns the median of the time with over the time without."""
        times = (milliseconds(statistics.median(each)) for each in zip(*pairs, strict=True))
        ratios = [with_it / without for without, with_it in pairs]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        spread = f"{low:.3f} to {high:.3f}"
        self._rows.append((name, str(len(pairs)), *times, f"{median:.3f}", spread))
        return median

    def print(self) -> None:
        print_table(self._header, self._rows)
