"""Lays a step's chunks out as rows, one per token."""

from collections.abc import Sequence
from dataclasses import dataclass

from prefixgate_worker.runner import Chunk


@dataclass(frozen=True)
class Batch:
    chunks: Sequence[Chunk]
    first_rows: list[int]  # per chunk
    token_ids: list[int]  # per row, like the next two
    positions: list[int]
    slots: list[int]  # where the row's KV goes in the pool
    sampled_rows: list[int]  # the last row of each chunk that wants a token

    @classmethod
    def of(cls, chunks: Sequence[Chunk], block_size: int) -> "Batch":
        batch = cls(chunks, [], [], [], [], [])
        for chunk in chunks:
            positions = range(chunk.start, end_of(chunk))
            batch.first_rows.append(len(batch.token_ids))
            batch.token_ids.extend(chunk.token_ids)
            batch.positions.extend(positions)
            batch.slots.extend(
                chunk.blocks[p // block_size] * block_size + p % block_size for p in positions
            )
            if chunk.sampling is not None:
                batch.sampled_rows.append(len(batch.token_ids) - 1)
        return batch


def end_of(chunk: Chunk) -> int:
    """The number of positions that the chunk's last token attends to."""
    return chunk.start + len(chunk.token_ids)
