"""What the scheduler asks of a model. Nothing here needs torch."""

from collections.abc import Callable, Sequence
from concurrent import futures
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.policy.protocols import BlockIO

Mask = NDArray[np.bool_]  # by token id, whether it may come next; one at least may
# How one token's logit is moved. `count` is of the answer's tokens.
SHIFT = np.dtype([("token_id", "i8"), ("bias", "f8"), ("repetition", "f8"), ("count", "i8")])
LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON cannot hold
MAX_COPIED_BYTES = 1 << 28  # of KV that one step brings to the device, or reads for the store
# A step drafts only while it is under about 1/16 of a full step. Reading the weights then takes
# longer than computing the tokens, so extra tokens are nearly free.
_DRAFTING_DIVISOR = 16


def drafting_tokens(step_tokens: int, max_drafted: int) -> int:
    """Returns the most tokens that a step with drafts may have, given `Runner.step_tokens`."""
    return max(1 + max_drafted, step_tokens // _DRAFTING_DIVISOR)


class DeviceLost(Exception):
    """The runner can compute nothing more, and its KV cannot be trusted."""


@dataclass(frozen=True, slots=True)
class Steering:
    """What moves or masks the logits of a request's next token."""

    shifts: NDArray[np.void] | None = None  # of SHIFT, with no token twice
    too_early: frozenset[int] = frozenset()  # stop tokens, until the answer has `min_tokens`
    mask: futures.Future[Mask] | None = None
    # Gives the next position's. It is called only with a drafted token that has been verified.
    after: Callable[[int], "Steering | None"] = lambda token_id: None

    def allowed(self, vocab_size: int) -> Mask | None:
        """None allows all."""
        by_grammar = self.mask.result() if self.mask else None
        if not self.too_early:
            return by_grammar
        allowed = np.ones(vocab_size, np.bool_) if by_grammar is None else by_grammar.copy()
        allowed[[each for each in self.too_early if each < vocab_size]] = False
        return allowed if allowed.any() else by_grammar


class StateShape(NamedTuple):
    """What a request needs beside its blocks. A page is a block of the pool that holds state.

    A model that needs only blocks has zeros here, so `any(shape)` says whether it keeps a state.
    """

    state_pages: int = 0  # for one copy of the recurrent state
    window_pages: int = 0  # for one block of tokens, in all layers that have a sliding window
    window_blocks: int = 0  # how many blocks before its own a token can see in those layers


NO_STATE = StateShape()


class Stop(NamedTuple):
    """Pages that get the recurrent state after all the tokens before `position`."""

    position: int
    pages: Sequence[int]


@dataclass(frozen=True, slots=True)
class StateTable:
    """The physical pages of a chunk's state."""

    source: Sequence[int] = ()  # the recurrent state at the chunk's start; none at position 0
    # In order of position. The last is at the chunk's end, and its pages may be the source's.
    stops: Sequence[Stop] = ()
    # The recurrent state at the start of the block in which the chunk starts, and the tokens
    # between the two. No stop has these pages, so they outlast a step that fails.
    checkpoint: Sequence[int] = ()
    since_checkpoint: Sequence[int] = ()
    window: Sequence[Sequence[int]] = ()  # the pages of each block that the chunk sees or fills
    window_start: int = 0  # the depth of the first of those blocks


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive tokens of one request, to be computed in one step."""

    token_ids: Sequence[int]  # never empty
    start: int  # position of the first; the KV of all earlier positions is already in `blocks`
    blocks: Sequence[int]  # the request's physical block table, which may go on past this chunk
    sampling: Sampling | None  # set when the token after those that are known is wanted
    steering: Steering | None = None
    num_drafted: int = 0  # the last of `token_ids`, which are guesses at what will be sampled
    state: StateTable | None = None  # set if the model keeps a state

    def rewound(self) -> "Chunk":
        """Returns the chunk to run after a step that failed, which may have spoilt its source."""
        if not (state := self.state) or not state.since_checkpoint:
            return self
        return replace(
            self,
            token_ids=[*state.since_checkpoint, *self.token_ids],
            start=self.start - len(state.since_checkpoint),
            state=replace(state, source=state.checkpoint, since_checkpoint=()),
        )


class Sampled(NamedTuple):
    token_id: int
    logprob: float  # the model's own: before penalties, masks and temperature
    top: tuple[tuple[int, float], ...] = ()  # token ids and logprobs, the likeliest first


class Swaps(NamedTuple):
    """Blocks that move between the device and the host, as (source, target) physical ids."""

    to_host: list[tuple[int, int]]
    to_device: list[tuple[int, int]]


class Runner(BlockIO, Protocol):
    """A model and its KV memory. One thread at a time calls its methods.

    Physical ids number the device's blocks first, and the host's after them.
    """

    @property
    def num_blocks(self) -> int:
        """The number of blocks on the device."""

    @property
    def num_host_blocks(self) -> int: ...

    @property
    def state_shape(self) -> StateShape: ...

    @property
    def context_tokens(self) -> int:
        """The most positions that one request may have."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def refused_ids(self) -> Sequence[int]:
        """Tokens that no input may have, since the answer would be wrong. None is ever sampled."""

    @property
    def step_tokens(self) -> int:
        """A token budget per step that suits the device."""

    @property
    def is_exact(self) -> bool:
        """Whether an answer has the same bits, however its tokens are cached, cut and batched."""

    def step(self, chunks: Sequence[Chunk]) -> list[list[Sampled]]:
        """Writes each chunk's KV into its blocks, and returns its tokens, as `verify` does.

        Chunks may share blocks that earlier steps filled. Positions not yet written may hold
        anything, NaN included. After any exception but DeviceLost, each chunk's `rewound` form can
        be run.
        """

    def zero(self, physical_ids: Sequence[int]) -> None:
        """Erases the KV of these blocks, and returns when that is done."""

    def register_buffers(self, buffers: Sequence[memoryview]) -> None:
        """Prepares the buffers that `read` and `write` will get, so that a step need not wait."""

    def finish_copies(self) -> None:
        """Waits for each `read` and `write`, which may go on after they return.

        Until then, their buffers and the written blocks must not be used. The read blocks may be.
        """

    def swapping(self, swaps: Swaps) -> AbstractContextManager[None]:
        """Swaps blocks while the body of a `with` statement runs, and zeroes what they leave.

        The body may reuse the device blocks that were swapped out. It must not read the blocks
        that are being swapped in.
        """
