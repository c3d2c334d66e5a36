"""What the scheduler asks of a model. Nothing here needs torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from prefixgate.internal.v1.worker_pb2 import Sampling


class DeviceLost(Exception):
    """The runner can compute nothing more, and its KV cannot be trusted."""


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
        anything, NaN included. After any exception but DeviceLost, each chunk can be run again.
        """

    def zero(self, blocks: Sequence[int]) -> None:
        """Erases the blocks' KV, and returns when that is done."""
