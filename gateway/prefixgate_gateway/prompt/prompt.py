"""A tokenised input, with the keys and hashes under which its blocks are cached."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefixgate.internal.cache.hashing import TOKEN_BYTES, Span, chain_spans
from prefixgate.internal.cache.snapshots import Hints


class Lifetime(NamedTuple):
    """A prefix to keep ahead of its tenant's other blocks."""

    num_blocks: int
    seconds: int


@dataclass(frozen=True, slots=True)
class Prompt:
    """An input as a list of spans, each with its own key.

    With a public prefix of 3 blocks, the spans are `[Span(0, PUBLIC_KEY), Span(3, namespace_key)]`.
    A request with an end user has a third, which starts where the instructions end.
    A request that bypasses the cache has no spans and no hashes.
    """

    tokens: bytes  # packed
    scope_id: bytes
    spans: Sequence[Span] = ()
    hashes: Sequence[bytes] = ()  # of the blocks that this request could reuse
    # How many of `hashes` an earlier prompt through this gateway had too. It is a hint: the index
    # and the worker probably know these blocks, but may not.
    num_repeated_blocks: int = 0
    num_shared_blocks: int = 0  # the leading blocks that its end user shares with the others
    keep_seconds: int = 0  # the lifetime of the whole input, and of its answer
    kept_instructions: Lifetime | None = None  # if they have a longer one
    in_memory: bool = False  # It must not be written to the store.
    hints: Hints | None = None  # for a chat, if its model uses snapshots

    @property
    def num_tokens(self) -> int:
        return len(self.tokens) // TOKEN_BYTES

    @property
    def uses_cache(self) -> bool:
        return bool(self.spans)

    @property
    def namespace_key(self) -> bytes:
        """The key of the tenant's or scope's span, which follows the public one."""
        return self.spans[1].key if self.spans else b""

    @property
    def user_key(self) -> bytes:
        return self.spans[2].key if len(self.spans) > 2 else b""

    @property
    def num_public_blocks(self) -> int:
        return self.spans[1].first_block if self.spans else 0

    @property
    def private_hashes(self) -> Sequence[bytes]:
        """The reusable blocks after the public ones. The tenant's index holds only these."""
        return self.hashes[self.num_public_blocks :]

    def all_private_hashes(self, block_size: int) -> list[bytes]:
        """Returns `private_hashes` and that of a full last block, which a longer prompt can use."""
        hashes = chain_spans(self.spans, self.tokens, block_size, self.hashes)
        return hashes[self.num_public_blocks :]
