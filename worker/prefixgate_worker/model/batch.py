"""Lays a step's chunks out as rows, one per token."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from prefixgate_worker.runner import Chunk


@dataclass(frozen=True)
class Batch:
    chunks: list[Chunk]  # ordered by block table, so that chunks which share a prefix are adjacent
    order: list[int]  # each chunk's index among those given
    first_rows: list[int]  # of each chunk, and then the number of rows
    sampled_rows: list[int]  # of each chunk that wants tokens, its last known row and its drafts
    token_ids: list[int]  # per row, like the next two
    positions: list[int]
    slots: list[int]  # where the row's KV goes in the KV memory

    @classmethod
    def of(cls, chunks: Sequence[Chunk], block_size: int) -> "Batch":
        order = sorted(range(len(chunks)), key=lambda i: filled_blocks(chunks[i], block_size))
        chunks = [chunks[i] for i in order]
        ends = list(accumulate(len(chunk.token_ids) for chunk in chunks))
        return cls(
            chunks,
            order,
            first_rows=[0, *ends],
            sampled_rows=[
                row
                for end, chunk in zip(ends, chunks, strict=True)
                for row in range(end - num_sampled(chunk), end)
            ],
            token_ids=[token_id for chunk in chunks for token_id in chunk.token_ids],
            positions=[p for chunk in chunks for p in range(chunk.start, end_of(chunk))],
            slots=[
                chunk.blocks[p // block_size] * block_size + p % block_size
                for chunk in chunks
                for p in range(chunk.start, end_of(chunk))
            ],
        )


def num_sampled(chunk: Chunk) -> int:
    return 1 + chunk.num_drafted if chunk.sampling else 0


def end_of(chunk: Chunk) -> int:
    """The number of positions that the chunk's last token attends to."""
    return chunk.start + len(chunk.token_ids)


def used_blocks(chunk: Chunk, block_size: int) -> list[int]:
    """The blocks that the chunk's last token attends to."""
    return list(chunk.blocks[: -(-end_of(chunk) // block_size)])


def filled_blocks(chunk: Chunk, block_size: int) -> list[int]:
    """The blocks that were full before this step. Only these can be shared."""
    return list(chunk.blocks[: chunk.start // block_size])
