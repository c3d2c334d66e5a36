"""Drives a runner the way the scheduler does."""

import contextlib
import functools
import random
import weakref
from dataclasses import replace

import pytest
import torch

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.v1.worker_pb2 import Sampling
from prefixgate_worker.model.backends.cpu import (
    attention,
    backend,
    calls,
    products,
    recurrence,
    rowwise,
)
from prefixgate_worker.model.backends.cpu.compiler import compile_library
from prefixgate_worker.model.batch import Batch
from prefixgate_worker.model.kv_memory import KVMemory
from prefixgate_worker.model.layers import AttentionLayer, Heads, Window
from prefixgate_worker.model.load import load_runner
from prefixgate_worker.runner import Chunk, StateTable, Stop

GREEDY = Sampling()


def poisoned_runner(folder, *, block_size=16, num_blocks=256, device="cpu", **settings):
    """A runner whose every unwritten position holds NaN."""
    runner = load_runner(
        Checkpoint(folder), block_size=block_size, num_blocks=num_blocks, device=device, **settings
    )
    for kv in runner.memory.tensors:
        kv.fill_(float("nan"))
    return runner


@contextlib.contextmanager
def recompiled(**environment):
    """The C kernels are compiled anew for the block."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        anew = functools.cache(compile_library.__wrapped__)
        for module in (attention, backend, calls, products, recurrence, rowwise):
            patch.setattr(module, "compile_library", anew)
        yield


@contextlib.contextmanager
def using_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def varieties(heads, device="cpu"):
    """Plain attention, each departure from it alone, and all of them together."""
    sinks = torch.linspace(-3, 6, heads.num_q, device=device)
    return [
        AttentionLayer.plain(0, heads),
        *(AttentionLayer.plain(0, heads, window) for window in (1, 33, 500)),
        AttentionLayer(0, heads, 0.1, Window(100, slides=False)),
        AttentionLayer(0, heads, 0.05, softcap=0.5),
        AttentionLayer(0, heads, 0.1, sinks=sinks),
        AttentionLayer(0, heads, 0.1, window=Window(70), softcap=50.0, sinks=sinks),
    ]


def check_overflow_is_contained(kernels, heads=slice(8, 10), softcap=None):
    """A value too large for float16 spoils its row and the later ones, and no bit before it.

    Heads 6 and 7 are the keys, and 8 and 9 the values.
    """
    layer, results = AttentionLayer(0, Heads(6, 2, 16), 0.25, softcap=softcap), []
    qkv = torch.randn(9, 10, 16, generator=torch.Generator().manual_seed(0)).to(kernels.device)
    for value in (1, 1e6):
        memory = KVMemory([layer], 1, 16, torch.float16, kernels.device)
        qkv[5, heads, 3] = value
        attention = kernels.attention(memory, Batch.of([Chunk([0] * 9, 0, [0], None)], 16))
        results.append(attention(layer, qkv.clone(), None).clone())
    assert torch.equal(results[0][:5], results[1][:5]) and results[1][5:].isnan().all()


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


class Pages:
    """Gives chunks their state, from the top of the pool. Tests name blocks from its bottom.

    The state at the end of each block is kept as a snapshot, so any cached prefix can be resumed.
    """

    def __init__(self, runner):
        self._shape, self._block_size = runner.state_shape, runner.memory.block_size
        self._lowest, self._pages = runner.num_blocks, {}

    def add_state(self, request, chunk):
        (state_pages, window_pages, window_blocks), size = self._shape, self._block_size
        start, end, blocks = chunk.start, chunk.start + len(chunk.token_ids), chunk.blocks

        def state_at(position):
            owner = request if position % size else blocks[position // size - 1]
            return self._take(("state", owner), state_pages)

        positions = [*range(start - start % size + size, end, size), end] if state_pages else []
        first = max(0, start // size - window_blocks)
        state = StateTable(
            source=state_at(start) if start else (),
            stops=[Stop(position, state_at(position)) for position in positions],
            window=[self._take(block, window_pages) for block in blocks[first : -(-end // size)]],
            window_start=first,
        )
        assert max(blocks) < self._lowest, "the pool is too small for the test's state"
        return replace(chunk, state=state)

    def _take(self, owner, count):
        if owner not in self._pages:
            self._pages[owner] = range(self._lowest - 1, self._lowest - 1 - count, -1)
            self._lowest -= count
        return self._pages[owner]


_pages = weakref.WeakKeyDictionary()


def run(runner, *requests, chunk_tokens=10_000):
    """Steps the requests together until each has its tokens."""
    while active := [r for r in requests if len(r.token_ids) < r.max_tokens]:
        chunks = [request.next_chunk(chunk_tokens) for request in active]
        if any(runner.state_shape):
            chunks = [*map(_pages.setdefault(runner, Pages(runner)).add_state, active, chunks)]
        for request, chunk, tokens in zip(active, chunks, runner.step(chunks), strict=True):
            assert len(tokens) == (chunk.sampling is not None)
            for sampled in tokens:
                request.token_ids.append(sampled.token_id)
                request.logprobs.append(sampled.logprob)
    return requests


def assert_answers_match(reference, requests):
    for request in requests:
        token_ids, logprobs = reference.generate(request.prompt, request.max_tokens)
        assert request.token_ids == token_ids
        assert request.logprobs == pytest.approx(logprobs, abs=1e-3)


def varied_requests(runner):
    """One cold and whole, then others beside each other in chunks: warm ones, and a short one."""
    prefix = random_tokens(144)
    cold = run(runner, Request(prefix, range(10), max_tokens=3))
    others = [
        Request(prefix + random_tokens(30, seed=1), [*range(9), 21, 20, 25], cached=144),
        Request(prefix + random_tokens(1, seed=2), [*range(9), 30], cached=144),
        Request(prefix[:32] + random_tokens(40, seed=3), [0, 1, 43, 41, 42], cached=32),
        Request(random_tokens(2, seed=4), [50]),
    ]
    return [*cold, *run(runner, *others, chunk_tokens=17)]


def largest_error(reference, requests):
    """In a token's log-probability, or by which it falls short of the likeliest token's."""
    errors = []
    for request in requests:
        answer = request.token_ids
        expected = reference.logprobs(request.prompt + answer[:-1])[-len(answer) :]
        for theirs in (expected[range(len(answer)), answer], expected.amax(dim=1)):
            errors.append((theirs - torch.tensor(request.logprobs)).abs().max())
    return float(torch.stack(errors).max())
