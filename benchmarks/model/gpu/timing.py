"""Times work on the card, and prints the figures as Markdown."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch


def median_seconds(work: Callable[[], object], budget_seconds: float) -> float:
    """Of 3 to 30 runs, as many as fit the budget, after one that is not counted."""
    seconds: list[float] = []
    while len(seconds) < 4 or (len(seconds) < 31 and sum(seconds[1:]) < budget_seconds):
        torch.cuda.synchronize()
        started = time.perf_counter()
        work()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])


def print_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print("|", " | ".join(header), "|")
    print("|---" * len(header) + "|")
    for row in rows:
        print("|", " | ".join(row), "|")
    print(flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.1f}"
