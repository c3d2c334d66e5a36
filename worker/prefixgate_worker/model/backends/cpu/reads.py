"""Divides a step's attention into reads, and those into tasks for threads. No tensors here.

Softmax over a whole context can be put together from softmaxes over its parts. So a prefix that
several chunks share is read once for all their rows, and a long read is spread over the threads.
"""

from collections.abc import Iterator
from itertools import accumulate, groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from prefixgate_worker.model.batch import Batch, end_of, filled_blocks, used_blocks
from prefixgate_worker.model.layers import Window

# A task has a fixed cost, so fewer positions than this are neither shared nor split off.
MIN_READ_TOKENS = 128
_TASKS_PER_THREAD = 4  # so that a thread which is interrupted does not hold up the others


class Read(NamedTuple):
    """The rows of `chunks` attend to positions `start` to `stop`, each as far as its own."""

    chunks: range
    start: int
    stop: int


class Task(NamedTuple):
    """Task in attention.c, which runs it for each KV head."""

    first_query: int
    num_queries: int
    table: int
    start: int
    stop: int
    part: int


class Plan(NamedTuple):
    tasks: list[Task]
    blocks: list[int]  # the chunks' tables, one after another
    first_parts: list[int]  # of each row, and then the number of parts


def plan_reads(batch: Batch, block_size: int, window: Window | None = None) -> list[Read]:
    """Covers each row's context exactly once. A read comes after those of its prefixes."""
    tables = [filled_blocks(chunk, block_size) for chunk in batch.chunks]
    reads, num_shared = [], [0] * len(tables)
    for chunks, start, stop in _shared_spans(tables, -(-MIN_READ_TOKENS // block_size)):
        reads.append(Read(chunks, start * block_size, stop * block_size))
        num_shared[chunks.start : chunks.stop] = [stop * block_size] * len(chunks)
    own = [Read(range(i, i + 1), num_shared[i], end_of(c)) for i, c in enumerate(batch.chunks)]
    reads += own
    if window is None:
        return reads
    # The kernel masks what lies before each row's own window.
    firsts = [window.start(chunk.start) for chunk in batch.chunks]
    cut = (r._replace(start=max(r.start, min(firsts[i] for i in r.chunks))) for r in reads)
    return [read for read in cut if read.start < read.stop]


def plan_tasks(
    batch: Batch,
    block_size: int,
    group_size: int,
    task_queries: int,
    threads_per_head: float,
    window: Window | None = None,
) -> Plan:
    """Cuts each read into tasks of at most `task_queries`, and long ones by position too."""
    reads = plan_reads(batch, block_size, window)
    rows = [range(batch.first_rows[r.chunks.start], batch.first_rows[r.chunks.stop]) for r in reads]
    firsts = [range(r.start * group_size, r.stop * group_size, task_queries) for r in rows]
    work = sum(len(each) * (r.stop - r.start) for r, each in zip(reads, firsts, strict=True))
    task_tokens = max(work / (threads_per_head * _TASKS_PER_THREAD), MIN_READ_TOKENS)

    tables = [used_blocks(chunk, block_size) for chunk in batch.chunks]
    first_blocks = [0, *accumulate(map(len, tables))]
    tasks, num_parts = [], [0] * len(batch.slots)
    for read, read_rows, first_queries in zip(reads, rows, firsts, strict=True):
        length, table = read.stop - read.start, first_blocks[read.chunks.start]
        pieces = max(1, round(length / task_tokens))
        cuts = [read.start + length * i // pieces for i in range(pieces + 1)]
        first_part = num_parts[read_rows.start]  # Its rows have had the same reads so far.
        for part, (start, stop) in enumerate(pairwise(cuts), first_part):
            for first in first_queries:
                count = min(task_queries, first_queries.stop - first)
                seen = batch.positions[(first + count - 1) // group_size] + 1
                tasks.append(Task(first, count, table, start, min(stop, seen), part))
        num_parts[read_rows.start : read_rows.stop] = [first_part + pieces] * len(read_rows)
    blocks = [block for table in tables for block in table]
    return Plan(tasks, blocks, [0, *accumulate(num_parts)])


def _shared_spans(tables: list[list[int]], min_blocks: int) -> Iterator[tuple[range, int, int]]:
    """Walks the prefix tree of sorted tables, parents first: (tables, first block, end block)."""
    pending = [(range(len(tables)), 0)]
    while pending:
        group, start = pending.pop()
        if len(group) < 2:
            continue
        stop = _common_length(tables[group[0]], tables[group[-1]])
        if stop - start >= min_blocks:
            yield group, start, stop
            start = stop
        next_blocks = [(tables[i][stop], i) for i in group if len(tables[i]) > stop]
        for _, members in groupby(next_blocks, key=itemgetter(0)):
            indices = [i for _, i in members]
            pending.append((range(indices[0], indices[-1] + 1), start))


def _common_length(a: list[int], b: list[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
