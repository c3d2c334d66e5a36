"""One answer's place in its grammar."""

import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from functools import partial

import numpy as np
from llguidance import LLMatcher

from prefixgate_worker.grammars.lane import Lane
from prefixgate_worker.grammars.matchers import GrammarError, cause_of
from prefixgate_worker.runner import Mask


class Constraint:
    """Starts on each mask as soon as the token before it is known, while the model computes."""

    def __init__(
        self,
        matcher: LLMatcher,
        lane: Lane,
        vocab_size: int,
        stop_token_ids: Collection[int],
        answer: Sequence[int],
        compile_seconds: float = 0.0,
    ) -> None:
        """`answer` is what a resumed request has said so far."""
        self.seconds = compile_seconds  # of CPU time, with the masks'; its memory grows with that
        self._why_closed = ""
        self._matcher: LLMatcher | None = matcher.deep_copy()
        self._lane = lane
        self._vocab_size = vocab_size
        self._stops = np.array([each for each in stop_token_ids if each < vocab_size], np.int64)
        self.mask = lane.submit(partial(self._mask_after, answer))
        self._ahead: list[tuple[int, Future[Mask]]] = []

    def ahead(self, depth: int, token_id: int) -> Future[Mask]:
        """The mask after a step's verified draft, for which `add` will be called after the step."""
        if depth == len(self._ahead):  # Otherwise the step is being run again.
            self._ahead.append((token_id, self._lane.submit(partial(self._mask_after, [token_id]))))
        return self._ahead[depth][1]

    def add(self, token_id: int) -> None:
        """Notes the token that was chosen under `mask`."""
        self.ahead(0, token_id)
        consumed, self.mask = self._ahead.pop(0)
        if consumed != token_id:  # It can be only where answers are not identical.
            self.mask = Future()
            self.mask.set_exception(_failed("a step that was run again chose another token"))

    @property
    def is_open(self) -> bool:
        return self._matcher is not None

    def close(self, why: str = "the request has ended") -> None:
        """A mask that has not begun is not made."""
        self._why_closed, self._matcher = why, None

    def _mask_after(self, token_ids: Sequence[int]) -> Mask:
        if not (matcher := self._matcher):
            raise _failed(self._why_closed)
        started = time.thread_time()
        for token_id in token_ids:  # One by one, since this call holds the GIL.
            matcher.consume_token(token_id)
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        self.seconds += time.thread_time() - started
        if matcher.is_error():
            raise _failed(cause_of(matcher.get_error()))
        allowed = np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)
        if not allowed.any():
            raise _failed("it needs a token that the model lacks")
        # A stop token adds no text, so it may come exactly where the answer is whole.
        allowed[self._stops] = matcher.is_accepting()
        if not allowed.any():
            raise _failed("it needs a token that is among stop_token_ids")
        return allowed


def _failed(cause: str) -> GrammarError:
    return GrammarError(f"the answer cannot go on under its schema: {cause}")
