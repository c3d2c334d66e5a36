"""Guesses a request's next tokens from its own context, so that one step can verify several.

Nothing is learnt from other requests, whose text the speed of an answer would then give away.
"""

from collections.abc import Mapping
from itertools import cycle, islice, takewhile

import numpy as np
from numpy.typing import NDArray

from prefixgate_worker.request import Request


def draft_step(tokens: Mapping[Request, int], most: int, max_rows: int) -> dict[Request, list[int]]:
    """Drafts for the decoding requests of a step, while it stays within `max_rows`."""
    decoding = [r for r, count in tokens.items() if r.logprobs and count == r.num_uncomputed == 1]
    most = min(most, (max_rows - sum(tokens.values())) // len(decoding)) if decoding else 0
    # The fuller the step, the more a row costs, and so the longer a match has to be.
    doubt = max(1, 8 * len(decoding) // max_rows)
    return {request: _draft(request, most, doubt) for request in decoding if most > 0}


def _draft(request: Request, most: int, doubt: int) -> list[int]:
    """A draft stays in the block that the request is filling, so it evicts nothing."""
    in_block = -len(request.tokens) % request.block_size
    most = min(most, in_block, request.spec.max_tokens - len(request.logprobs) - 1)
    if most < 1:
        return []
    end, length = longest_repeat(np.frombuffer(request.tokens, np.uint32), most + doubt)
    # If the repeat runs into the present, the text has a period.
    followed = islice(cycle(request.tokens[end : end + most]), max(0, length - doubt))
    return list(takewhile(lambda token: token not in request.stop_token_ids, followed))


def longest_repeat(tokens: NDArray[np.uint32], most: int) -> tuple[int, int]:
    """Where the last tokens, up to `most`, last ended before, and how many they are."""
    ends, best = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1, (0, 0)
    for length in range(1, most + 1):
        if not len(ends):
            break
        best, ends = (int(ends[-1]), length), ends[ends > length]
        ends = ends[tokens[ends - length - 1] == tokens[-length - 1]]
    return best
