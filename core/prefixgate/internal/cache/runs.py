"""Divides a chain of blocks into runs of 256 tokens. The store keeps one object for each run."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from prefixgate.internal.cache.hashing import HASH_BYTES

RUN_TOKENS = 256


class Run(NamedTuple):
    """The blocks of a chain from `start` up to `end`, which is not included.

    A snapshot is stored as runs too. Then `start` and `end` count the snapshot's pages.
    """

    name: bytes
    parent: bytes  # the name of the run before it; empty for the first
    start: int
    end: int
    snapshot: int = 0  # the depth of the snapshot that it is a part of, if any


def run_blocks(block_size: int) -> int:
    """Returns how many blocks a full run has."""
    return max(1, RUN_TOKENS // block_size)


def run_ends(num_public: int, num_blocks: int, block_size: int) -> range:
    """Returns where the whole runs of a chain end. Its first `num_public` blocks are in none.

    Runs end at fixed positions, so equal prefixes have equal runs. The first may be short.
    """
    size = run_blocks(block_size)
    return range((num_public // size + 1) * size, num_blocks + 1, size)


def run_name(last_hash: bytes, fingerprint: str) -> bytes:
    """Names a run by its last block, whose hash covers the tokens but not what computed them."""
    return blake2b(last_hash + fingerprint.encode(), digest_size=HASH_BYTES, person=b"run").digest()


def snapshot_run_name(name: bytes, num_later: int = 0) -> bytes:
    """Names a run of the snapshot that follows the run `name`. `num_later` more come after it.

    The snapshot is whole if its last run is stored, whose name acquire.lua works out too.
    """
    return name[:-4] + num_later.to_bytes(4)


def snapshot_runs(after: Run, num_pages: int, block_size: int) -> list[Run]:
    """Returns the runs of the snapshot at the end of a run of blocks. They branch off the chain."""
    size, runs, parent = run_blocks(block_size), [], after.name
    starts = range(0, num_pages, size)
    for start, num_later in zip(starts, reversed(range(len(starts))), strict=True):
        name = snapshot_run_name(after.name, num_later)
        runs.append(Run(name, parent, start, min(start + size, num_pages), after.end))
        parent = name
    return runs


def runs_of(
    private_hashes: Sequence[bytes], num_public: int, block_size: int, fingerprint: str
) -> list[Run]:
    """Returns the whole runs of a chain whose first `num_public` blocks are left out."""
    runs, start, parent = [], num_public, b""
    for end in run_ends(num_public, num_public + len(private_hashes), block_size):
        name = run_name(private_hashes[end - num_public - 1], fingerprint)
        runs.append(Run(name, parent, start, end))
        start, parent = end, name
    return runs
