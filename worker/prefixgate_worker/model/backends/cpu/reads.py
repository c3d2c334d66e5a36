"""Divides a step's attention into reads, and those into tasks for threads. No tensors here.

Every context is cut at the same positions, into segments. Segments that several chunks share are
read once for all their rows. That decides which rows run together, and never a row's arithmetic.
"""

from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate, groupby
from operator import attrgetter, itemgetter
from typing import NamedTuple

from prefixgate_worker.model.batch import Batch, end_of, filled_blocks, used_blocks
from prefixgate_worker.model.layers import Window

SEGMENT = 256  # positions. Another size gives other bits, and needs a new version of the store.
TASK_QUERIES = 192  # the most; their scores stay in the second cache


class Read(NamedTuple):
    """The rows of `chunks` attend to positions `start` to `stop`, each as far as its own."""

    chunks: range
    start: int
    stop: int


class Task(NamedTuple):
    """Task in attention.h. It is run for each KV head."""

    first_query: int
    num_queries: int
    table: int
    start: int
    stop: int


class Plan(NamedTuple):
    tasks: list[Task]  # in order of position
    first_tasks: list[int]  # of each wave, and then the number of tasks
    wave_segments: int
    blocks: list[int]  # the chunks' tables, one after another


def plan_reads(batch: Batch, block_size: int, window: Window | None = None) -> list[Read]:
    """Covers each row's context exactly once. A read comes after those of its prefixes."""
    tables = [filled_blocks(chunk, block_size) for chunk in batch.chunks]
    reads = list(_shared_reads(tables, block_size))
    num_shared = {i: read.stop for read in reads for i in read.chunks}
    for i, chunk in enumerate(batch.chunks):
        reads.append(Read(range(i, i + 1), num_shared.get(i, 0), end_of(chunk)))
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
    most_segments: int,
    window: Window | None = None,
) -> Plan:
    """Cuts each read by segment and by queries. A wave has at most `most_segments`."""
    tables = [used_blocks(chunk, block_size) for chunk in batch.chunks]
    first_blocks = [0, *accumulate(map(len, tables))]
    tasks = []
    for chunks, start, stop in plan_reads(batch, block_size, window):
        end = batch.first_rows[chunks.stop] * group_size
        for first in range(batch.first_rows[chunks.start] * group_size, end, TASK_QUERIES):
            count, table = min(TASK_QUERIES, end - first), first_blocks[chunks.start]
            seen = min(stop, batch.positions[(first + count - 1) // group_size] + 1)
            tasks += [
                Task(first, count, table, max(start, cut), min(seen, cut + SEGMENT))
                for cut in range(start - start % SEGMENT, seen, SEGMENT)
            ]
    position = attrgetter("start")
    tasks.sort(key=position)
    num_segments = max(batch.positions) // SEGMENT + 1
    wave_segments = min(most_segments, num_segments)
    waves = range(0, num_segments, wave_segments)
    first_tasks = [bisect_left(tasks, wave * SEGMENT, key=position) for wave in waves]
    blocks = [block for table in tables for block in table]
    return Plan(tasks, [*first_tasks, len(tasks)], wave_segments, blocks)


def _shared_reads(tables: list[list[int]], block_size: int) -> Iterator[Read]:
    """Walks the prefix tree of sorted tables, parents first."""
    pending = [(range(len(tables)), 0)]
    while pending:
        group, start = pending.pop()
        if len(group) < 2:
            continue
        depth = _common_length(tables[group[0]], tables[group[-1]])
        if (stop := depth * block_size // SEGMENT * SEGMENT) > start:
            yield Read(group, start, stop)
        next_blocks = [(tables[i][depth], i) for i in group if len(tables[i]) > depth]
        for _, members in groupby(next_blocks, key=itemgetter(0)):
            indices = [i for _, i in members]
            pending.append((range(indices[0], indices[-1] + 1), stop))


def _common_length(a: list[int], b: list[int]) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((i for i, (x, y) in pairs if x != y), min(len(a), len(b)))
