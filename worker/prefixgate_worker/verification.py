"""Samples a step's tokens in turn, and keeps a draft only as far as it is what was sampled.

A draft never influences a choice. It only says which logits are worth having ready.
"""

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import NamedTuple

from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.runner import Chunk, Sampled, Steering

# Masks are made during the forward pass. Beyond it, a whole batch waits this long for them.
_MASK_WAIT_SECONDS = 0.005


class Draw(NamedTuple):
    """One token to sample."""

    chunk: int  # its index
    depth: int  # the drafted tokens before this one
    position: int
    sampling: Sampling
    steering: Steering | None


def verify(
    chunks: Sequence[Chunk], sample: Callable[[list[Draw]], Sequence[Sampled]]
) -> list[list[Sampled]]:
    """Returns each chunk's new tokens. They end early where a mask is late or has failed."""
    answers: list[list[Sampled]] = [[] for _ in chunks]
    deadline = time.monotonic() + _MASK_WAIT_SECONDS
    draws = [
        Draw(i, 0, c.start + len(c.token_ids) - c.num_drafted, c.sampling, c.steering)
        for i, c in enumerate(chunks)
        if c.sampling
    ]
    while ready := _ready(draws, deadline):
        draws = []
        for (i, depth, position, sampling, steering), new in zip(ready, sample(ready), strict=True):
            answers[i].append(new)
            chunk = chunks[i]
            if (
                depth < chunk.num_drafted
                and chunk.token_ids[position - chunk.start] == new.token_id
            ):
                steering = steering and steering.after(new.token_id)
                draws.append(Draw(i, depth + 1, position + 1, sampling, steering))
    return answers


def _ready(draws: list[Draw], deadline: float) -> list[Draw]:
    masks = [draw.steering.mask if draw.steering else None for draw in draws]
    if pending := [mask for mask in masks if mask and not mask.done()]:
        futures.wait(pending, max(0, deadline - time.monotonic()))
    return [
        draw
        for draw, mask in zip(draws, masks, strict=True)
        if mask is None or (mask.done() and not mask.exception())
    ]
