"""What the scheduler asks of a model. Nothing here needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to pick a token.

    The random draw depends on `seed` and the token's position alone, so batching, preemption and
    a move to another worker do not change it.
    """

    temperature: float = 0.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token
    seed: int = 0  # any signed 64-bit integer


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one request, to be computed in one step."""

    token_ids: Sequence[int]  # never empty
    start: int  # position of the first; the KV of all earlier positions is already in `blocks`
    blocks: Sequence[int]  # the request's block table; it may go on past this chunk
    sampling: Sampling | None  # set when the token after this chunk is wanted


class Sampled(NamedTuple):
    token_id: int
    logprob: float  # before temperature


class Runner(Protocol):
    """A model and its KV memory. One thread at a time calls `step` and `zero`."""

    @property
    def num_blocks(self) -> int: ...

    @property
    def context_tokens(self) -> int:
        """The most positions that one request may have."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def step_tokens(self) -> int:
        """A token budget per step that suits the device."""

    @property
    def fingerprint(self) -> str:
        """Changes with the weights and the dtype."""

    def step(self, chunks: Sequence[Chunk]) -> list[Sampled | None]:
        """Writes each chunk's KV into its blocks, and samples where the chunk asks for it.

        Chunks may share blocks that earlier steps filled. Positions not yet written may hold
        anything, NaN included.
        """

    def zero(self, blocks: Sequence[int]) -> None:
        """Erases the blocks' KV, and returns when that is done."""
