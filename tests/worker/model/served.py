"""Sends requests through a real engine and a runner, and checks that each took its intended way."""

import asyncio
import copy
from typing import NamedTuple

from prefixgate.internal.settings.worker import ComputeOptions
from prefixgate_worker.engine.engine import Engine
from tests.worker.helpers import make_request
from tests.worker.model.driver import random_tokens

_MAX_STEPS = 1000


class Answer(NamedTuple):
    prompt: list[int]
    token_ids: list[int]
    logprobs: list[float]
    cached_tokens: int


def engine_on(runner, step_tokens, num_blocks=None):
    """`num_blocks` leaves the engine only that many of the runner's."""
    runner = copy.copy(runner)
    runner.num_blocks = num_blocks or runner.num_blocks
    return Engine(runner, runner.memory.block_size, ComputeOptions(step_tokens=step_tokens))


def answers(engine, *prompts, max_tokens=4):
    """Runs the prompts beside each other."""
    requests = [_submit(engine, prompt, max_tokens) for prompt in prompts]

    async def run():
        for _ in range(_MAX_STEPS):
            if all(request.done for request in requests):
                return
            await engine.step()

    asyncio.run(run())
    for request in requests:
        assert request.finish_reason and not request.refusal, request.refusal
    return [
        Answer(prompt, list(each.tokens[len(prompt) :]), each.logprobs, each.cached_tokens)
        for prompt, each in zip(prompts, requests, strict=True)
    ]


def varied_answers(runner):
    """Cold, warm, at a branch, in chunks beside others, and preempted."""
    engine, prompt = engine_on(runner, step_tokens=40), random_tokens(150)
    branches = [prompt[:70] + random_tokens(20 + seed, seed) for seed in (1, 2)]
    first = answers(engine, prompt) + answers(engine, branches[0])
    batch = answers(engine, prompt + random_tokens(30, 3), branches[1], random_tokens(2, 4))
    assert [each.cached_tokens for each in (first[0], *batch)] == [0, 144, 64, 0]
    return first + batch + _preempted_answers(runner)


def answers_after(runner, num_tokens):
    """An answer to a long prompt, and one that resumes from that prompt's end."""
    engine, prompt = engine_on(runner, step_tokens=500), random_tokens(num_tokens + 1)
    cold = answers(engine, prompt, max_tokens=8)
    warm = answers(engine, prompt + random_tokens(5, 1), max_tokens=8)
    assert warm[0].cached_tokens == num_tokens
    return cold + warm


def _preempted_answers(runner):
    """Looks for a pool in which two requests can start together, but not end together."""
    prompts = random_tokens(30, 5), random_tokens(30, 6)
    sample = _submit(engine_on(runner, 32), prompts[0], 1)
    least = 2 * (sample.num_blocks_needed + sample.num_pages_needed)
    for num_blocks in range(least, 2 * least):
        if (engine := engine_on(runner, 32, num_blocks)).context_tokens < 30 + 40:
            continue
        result = answers(engine, *prompts, max_tokens=40)
        if engine.stats.preemptions:
            return result
    raise AssertionError("no request was preempted")


def _submit(engine, prompt, max_tokens):
    engine.submit(request := make_request("a", prompt, max_tokens, engine.block_size))
    return request
