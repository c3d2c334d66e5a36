"""A first token through prefixgate and the plug-in, against one straight from a stock vLLM.

It measures what prefixgate costs on a warm prompt, and what a quiet tenant gains beside a flood.
Both servers start here, unless their URLs are given. Each needs a pool of 80,000 tokens.
"""

import argparse
import asyncio
import contextlib
import random
import secrets
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from pydantic import TypeAdapter

from benchmarks.lib.harness import (
    GREEDY,
    NEW_TOKENS,
    SHARED_TOKENS,
    Targets,
    fresh_tokens,
    milliseconds,
    serving,
)
from benchmarks.lib.pairs import Ratios
from benchmarks.lib.turns import turns
from benchmarks.vllm.servers import server
from prefixgate import AsyncClient
from prefixgate.internal.config.vllm import ServerUrl
from prefixgate.internal.settings.fields import DEFAULT_MODEL
from prefixgate_cli.common.output import print_table
from prefixgate_worker.vllm import completion, survey
from prefixgate_worker.vllm.client import Client

_QUEUED = 32
_STRAIGHT, _THROUGH = "stock vLLM", "through prefixgate"

# Takes a tenant and a prompt. Returns the seconds to the first token, and the cached tokens.
Ask = Callable[[str, list[int]], Awaitable[tuple[float, int]]]


@contextlib.asynccontextmanager
async def straight(url: str, model: str) -> AsyncIterator[Ask]:
    """With the least that a caller could send: token ids and a salt."""
    run = secrets.token_hex(8)
    async with Client(url, None) as client:
        name = (await survey.describe(client, model, None)).model

        async def ask(tenant: str, prompt: list[int]) -> tuple[float, int]:
            started = time.perf_counter()
            body = completion.greedy(name, prompt, run + tenant) | {"return_token_ids": False}
            async with client.complete(body) as chunks:
                await anext(chunks)
                seconds = time.perf_counter() - started
                usage = [chunk async for chunk in chunks][-1].usage
            assert usage and usage.prompt_tokens_details
            return seconds, usage.prompt_tokens_details.cached_tokens

        yield ask


@contextlib.asynccontextmanager
async def through(address: str) -> AsyncIterator[Ask]:
    async with AsyncClient(address, "quiet") as quiet, AsyncClient(address, "loud") as loud:

        async def ask(tenant: str, prompt: list[int]) -> tuple[float, int]:
            started = time.perf_counter()
            client = quiet if tenant == "quiet" else loud
            chunks = client.stream(token_ids=prompt, max_tokens=1, **GREEDY)
            first = await anext(chunks)
            seconds = time.perf_counter() - started
            usage = [first, *[chunk async for chunk in chunks]][-1].usage
            assert usage
            return seconds, usage.cached_tokens

        yield ask


async def warm(ask: Ask, prefix: list[int]) -> float:
    seconds, cached_tokens = await ask("quiet", prefix + fresh_tokens(NEW_TOKENS))
    assert cached_tokens == SHARED_TOKENS, f"{cached_tokens} tokens were cached"
    return seconds


async def beside_a_flood(ask: Ask, prefix: list[int], count: int) -> list[float]:
    """Probes come at random, and do not wait for each other."""

    async def flood() -> None:
        while True:
            await ask("loud", fresh_tokens(SHARED_TOKENS + NEW_TOKENS))

    cold_seconds, _ = await ask("loud", fresh_tokens(SHARED_TOKENS + NEW_TOKENS))
    await ask("quiet", prefix + fresh_tokens(NEW_TOKENS))  # The other side's flood may evict it.
    flooders = [asyncio.create_task(flood()) for _ in range(_QUEUED)]
    probes, rng = [], random.Random(0)
    for _ in range(count):
        await asyncio.sleep(cold_seconds * rng.uniform(0.5, 1.5))
        probes.append(asyncio.create_task(warm(ask, prefix)))
    waits = await asyncio.gather(*probes)
    for task in flooders:
        assert task.cancel(), "the flood ended early"
    await asyncio.wait(flooders)
    return waits


async def measure(stock_url: str, address: str, arguments: argparse.Namespace) -> None:
    prefix, ratios, targets = fresh_tokens(SHARED_TOKENS), Ratios(_STRAIGHT, _THROUGH), Targets()
    async with straight(stock_url, arguments.model) as direct, through(address) as ours:
        sides = {_STRAIGHT: direct, _THROUGH: ours}
        for ask in sides.values():
            await ask("quiet", prefix + fresh_tokens(NEW_TOKENS))
            await warm(ask, prefix)
        pairs = []
        for number in range(arguments.rounds):
            seconds = {name: await warm(sides[name], prefix) for name in turns(sides, number)}
            pairs.append((seconds[_STRAIGHT], seconds[_THROUGH]))
        ratio = ratios.add("warm first token", pairs)
        ratios.print()
        targets.at_most("warm first token, through / straight", ratio, 1.1)
        if arguments.probes:
            waits = {
                name: await beside_a_flood(sides[name], prefix, arguments.probes)
                for name in (_THROUGH, _STRAIGHT)
            }
            p95 = {
                n: statistics.quantiles(w, n=20, method="inclusive")[-1] for n, w in waits.items()
            }
            rows = [(n, *map(milliseconds, (statistics.median(waits[n]), p95[n]))) for n in sides]
            print_table(("beside a flood", "median", "p95"), rows)
            targets.at_least("its p95, straight / through", p95[_STRAIGHT] / p95[_THROUGH], 50)
    targets.conclude()


def run(arguments: argparse.Namespace) -> None:
    with contextlib.ExitStack() as stack:
        flags = ("--max-num-batched-tokens", arguments.step_tokens)
        stock_url = arguments.stock_url or stack.enter_context(server(*flags, plugin=False))
        vllm_url = arguments.vllm_url or stack.enter_context(server(*flags, plugin=True))
        options = {"vllm_url": vllm_url, "model": arguments.model, "speculative_tokens": None}
        system = stack.enter_context(serving({"quiet": {}, "loud": {}}, **options))
        asyncio.run(measure(stock_url, system.address, arguments))


def main() -> None:
    parser, url = argparse.ArgumentParser(description=__doc__), TypeAdapter(ServerUrl)
    parser.add_argument("--stock-url", type=url.validate_python)
    parser.add_argument("--vllm-url", type=url.validate_python, help="the server behind prefixgate")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="that of the servers given")
    parser.add_argument("--step-tokens", type=int, default=256, help="of the servers started here")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--probes", type=int, default=20, help="beside the flood; 0 skips it")
    run(parser.parse_args())


if __name__ == "__main__":
    main()
