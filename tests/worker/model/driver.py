"""Drives a runner the way the scheduler does."""

import contextlib
import functools
import random

import pytest
import torch

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.backends.cpu import attention, dense
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.runner import Chunk

GREEDY = Sampling()


def poisoned_runner(folder, *, block_size=16, num_blocks=256, device="cpu", **settings):
    """A runner whose every unwritten position holds NaN."""
    runner = load_runner(
        Checkpoint(folder), block_size=block_size, num_blocks=num_blocks, device=device, **settings
    )
    for block_id in range(num_blocks):
        runner.block(block_id).fill_(float("nan"))
    return runner


@contextlib.contextmanager
def recompiled(**environment):
    """The C kernels are compiled anew for the block."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        for module in (attention, dense):
            patch.setattr(module, "_library", functools.cache(module._library.__wrapped__))
        yield


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 259), k=count)


class Request:
    def __init__(self, prompt, blocks, *, cached=0, max_tokens=6, sampling=GREEDY):
        self.prompt, self.blocks, self.computed = list(prompt), list(blocks), cached
        self.max_tokens, self.sampling = max_tokens, sampling
        self.token_ids, self.logprobs = [], []

    def next_chunk(self, chunk_tokens):
        known = self.prompt + self.token_ids
        start, self.computed = self.computed, min(self.computed + chunk_tokens, len(known))
        sampling = self.sampling if self.computed == len(known) else None
        return Chunk(known[start : self.computed], start, self.blocks, sampling)


def run(runner, *requests, chunk_tokens=10_000):
    """Steps the requests together until each has its tokens."""
    while active := [r for r in requests if len(r.token_ids) < r.max_tokens]:
        chunks = [request.next_chunk(chunk_tokens) for request in active]
        for request, chunk, sampled in zip(active, chunks, runner.step(chunks), strict=True):
            assert (sampled is None) == (chunk.sampling is None)
            if sampled is not None:
                request.token_ids.append(sampled.token_id)
                request.logprobs.append(sampled.logprob)
    return requests


def assert_answers_match(reference, requests):
    for request in requests:
        token_ids, logprobs = reference.generate(request.prompt, request.max_tokens)
        assert request.token_ids == token_ids
        assert request.logprobs == pytest.approx(logprobs, abs=1e-3)
