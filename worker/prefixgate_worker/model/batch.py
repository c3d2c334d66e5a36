"""Lays a step's chunks out as rows, one per token."""

from collections.abc import Sequence
from dataclasses import dataclass

from prefixgate_worker.runner import Chunk


@dataclass(frozen=True)
class Batch:
    chunks: list[Chunk]  # ordered by block table, so that chunks which share a prefix are adjacent
    order: list[int]  # each chunk's index among those given
    first_rows: list[int]  # of each chunk, and then the number of rows
    token_ids: list[int]  # per row, like the next two
    positions: list[int]
    slots: list[int]  # where the row's KV goes in the KV memory

    @classmethod
    def of(cls, chunks: Sequence[Chunk], block_size: int) -> "Batch":
        order = sorted(range(len(chunks)), key=lambda i: filled_blocks(chunks[i], block_size))
        batch = cls([chunks[i] for i in order], order, [0], [], [], [])
        for chunk in batch.chunks:
            positions = range(chunk.start, end_of(chunk))
            batch.token_ids.extend(chunk.token_ids)
            batch.positions.extend(positions)
            batch.slots.extend(
                chunk.blocks[p // block_size] * block_size + p % block_size for p in positions
            )
            batch.first_rows.append(len(batch.token_ids))
        return batch


def sampled_rows(batch: Batch) -> list[int]:
    """The last row of each chunk that wants a token."""
    return [batch.first_rows[i + 1] - 1 for i, chunk in enumerate(batch.chunks) if chunk.sampling]


def end_of(chunk: Chunk) -> int:
    """The number of positions that the chunk's last token attends to."""
    return chunk.start + len(chunk.token_ids)


def used_blocks(chunk: Chunk, block_size: int) -> list[int]:
    """The blocks that the chunk's last token attends to."""
    return list(chunk.blocks[: -(-end_of(chunk) // block_size)])


def filled_blocks(chunk: Chunk, block_size: int) -> list[int]:
    """The blocks that were full before this step. Only these can be shared."""
    return list(chunk.blocks[: chunk.start // block_size])
