"""Splits a step's attention into reads, each of some rows over some blocks. No tensors here.

Softmax over a whole context can be put together from softmaxes over its parts. So a prefix that
several chunks share is read once for all their rows, and a run of consecutive blocks is read in
place whatever lies around it.
"""

from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import itemgetter
from typing import NamedTuple

from prefixgate_worker.model.batch import Batch, end_of, filled_blocks, used_blocks

# A read has a fixed cost. Under this length it is cheaper to copy blocks into another read.
MIN_READ_TOKENS = 128
# Bounds the scores and the gathered KV that exist at one time.
MAX_READ_TOKENS = 2048


class Read(NamedTuple):
    rows: range
    blocks: list[int]
    num_tokens: int  # the last block may be partly written


class Plan(NamedTuple):
    own: list[Read]  # one per chunk. It ends with the chunk's own tokens, so it is causal
    earlier: list[Read]  # every row sees all of such a read


def plan_reads(batch: Batch, block_size: int) -> Plan:
    """Covers each row's context exactly once."""
    plan = Plan([], [])
    tables = [filled_blocks(chunk, block_size) for chunk in batch.chunks]
    num_shared = [0] * len(tables)

    def read_earlier(chunks: range, pieces: list[list[int]]) -> None:
        rows = range(batch.first_rows[chunks.start], batch.first_rows[chunks.stop])
        for blocks in pieces:
            plan.earlier.extend(_bounded_reads(rows, blocks, block_size))

    for chunks, start, stop in _shared_spans(tables, -(-MIN_READ_TOKENS // block_size)):
        read_earlier(chunks, split_runs(tables[chunks.start][start:stop], block_size))
        num_shared[chunks.start : chunks.stop] = [stop] * len(chunks)

    for i, chunk in enumerate(batch.chunks):
        blocks = used_blocks(chunk, block_size)
        num_new = len(blocks) - len(tables[i])
        *pieces, last = split_runs(blocks[num_shared[i] :], block_size, keep_last=num_new)
        max_blocks = _max_blocks(block_size)
        excess = max(len(last) - num_new - 1, 0) // max_blocks * max_blocks
        read_earlier(range(i, i + 1), [*pieces, last[:excess]])
        own = last[excess:]
        num_tokens = end_of(chunk) - (len(blocks) - len(own)) * block_size
        plan.own.append(Read(range(*batch.first_rows[i : i + 2]), own, num_tokens))
    return plan


def split_runs(blocks: list[int], block_size: int, keep_last: int = 1) -> list[list[int]]:
    """Returns each long run of consecutive blocks, and all the others as one piece.

    The last piece ends with the last `keep_last` blocks, in order.
    """
    cuts = [i for i in range(1, len(blocks)) if blocks[i] != blocks[i - 1] + 1]
    kept_from = len(blocks) - keep_last
    if cuts and cuts[-1] > kept_from:
        cuts = [cut for cut in cuts if cut < kept_from] + [kept_from]
    runs, others = [], []
    for start, stop in pairwise([0, *cuts, len(blocks)]):
        run = blocks[start:stop]
        if len(run) * block_size >= MIN_READ_TOKENS and is_run(run):
            runs.append(run)
        else:
            others += run
    pieces = [others, *runs] if runs and runs[-1][-1] == blocks[-1] else [*runs, others]
    return [piece for piece in pieces if piece]


def is_run(blocks: list[int]) -> bool:
    return blocks == list(range(blocks[0], blocks[0] + len(blocks)))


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


def _bounded_reads(rows: range, blocks: list[int], block_size: int) -> Iterator[Read]:
    step = _max_blocks(block_size)
    for start in range(0, len(blocks), step):
        piece = blocks[start : start + step]
        yield Read(rows, piece, len(piece) * block_size)


def _max_blocks(block_size: int) -> int:
    return -(-MAX_READ_TOKENS // block_size)
