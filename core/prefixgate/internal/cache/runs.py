"""Divides a chain of blocks into runs of 256 tokens. The store keeps one object for each run."""

from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from prefixgate.internal.cache.hashing import HASH_BYTES

RUN_TOKENS = 256


class Run(NamedTuple):
    """The blocks of a chain from `start` up to `end`, which is not included."""

    name: bytes
    parent: bytes  # the name of the run before it; empty for the first
    start: int
    end: int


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
