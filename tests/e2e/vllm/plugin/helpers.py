"""A gateway and a worker in front of `prefixgate-vllm serve`, and what tests ask of them."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pytest

from prefixgate_worker.vllm_plugin import protocol as p
from tests.support.checkpoints import make_checkpoint
from tests.support.readers import grpc_reader
from tests.support.system import GREEDY, B, eventually, tokens, write_tenants
from tests.support.vllm.layouts import LAYOUTS
from tests.support.vllm.variants import VARIANTS

POOL, WATERMARK, SLOTS = 202, 2, 8
CAPACITY = POOL - WATERMARK  # the blocks that tenants divide
FLAGS = [
    *("--num-gpu-blocks-override", POOL + 1, "--max-model-len", 2048),
    *("--max-num-seqs", SLOTS, "--max-num-batched-tokens", 512),
]
_SHORT = ["--max-model-len", 1024, "--max-num-batched-tokens", 128]


class Server(NamedTuple):
    make: Callable  # writes the checkpoint
    flags: list
    block_size: int = B


def _layout(name):
    block_size, _, make = LAYOUTS[name]
    return Server(make, _SHORT, block_size)


KINDS_OF_BLOCKS = ("plain", "windows", "mamba")
QUICK = (*KINDS_OF_BLOCKS, "two-ranks")  # A step with n-gram drafts takes 20 times as long here.
SERVERS = {name: Server(*VARIANTS[name]) for name in (*QUICK, *VARIANTS)} | {
    "not-async": Server(make_checkpoint, ["--no-async-scheduling"]),
    "two-stages": Server(make_checkpoint, ["--pipeline-parallel-size", 2]),
    "only-windows": Server(partial(make_checkpoint, family="mistral", sliding_window=40), _SHORT),
    "full-64": _layout("full-64"),
    "windows-32": _layout("windows-32"),
    "part-blocks": Server(
        VARIANTS["mamba"][0],
        ["--block-size", 64, "--prefix-match-unit", B, "--num-gpu-blocks-override", 70],
        64,
    ),
}
GROUP = "tests/e2e/vllm/plugin"  # These tests go to one process, and share its servers.
TENANTS = {name: {} for name in "abc"}
SECONDS = 60  # for a wait that takes many steps, on a busy machine
# Batches of other shapes round differently by about 1e-5. A wrong block moves far more.
TOLERANCE = 1e-3
# What a cached prompt holds beside its full-attention blocks: its last window, or one state.
_STATE_BLOCKS = {"windows": 3, "mamba": 1}


def on(*in_ci, also=QUICK):
    """Runs a test on the servers `in_ci`, and as a `long` test on the others of `also`."""
    # Pytest groups tests by the position of a parameter, so every list starts alike.
    names = [name for name in SERVERS if name in in_ci or name in also]
    assert names == [*SERVERS][: len(names)]
    parameters = [pytest.param(n, marks=() if n in in_ci else pytest.mark.long) for n in names]

    def mark(test):
        test = pytest.mark.parametrize("vllm", parameters, indirect=True, scope="session")(test)
        return pytest.mark.slow(pytest.mark.xdist_group(GROUP)(test))

    return mark


def is_same(ours, theirs):
    """Compares two greedy answers. They may part only where two tokens are equally likely."""
    pairs = zip(ours.token_ids, theirs.token_ids, strict=True)
    end = len([*itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]) + 1
    return [*ours.logprobs[:end]] == pytest.approx([*theirs.logprobs[:end]], abs=TOLERANCE)


class Served:
    """A running system. It also records what the plug-in reports of each step."""

    def __init__(self, system, vllm):
        self.system, self.vllm, self.memory = system, vllm, vllm.memory
        self.worker = system.workers[0]
        self.engine = self.worker.inner.engine
        self.state_blocks = _STATE_BLOCKS.get(vllm.name, 0)
        self.steps = []  # for each step with a prompt in it: the prompt tokens, by tenant
        self.preempted = []  # requests
        self.promised = None  # the tokens that the index has promised to the latest request
        self._clients, self._computed = {}, {}

    def client(self, tenant):
        if tenant not in self._clients:
            self._clients[tenant] = self.system.client(tenant)
        return self._clients[tenant]

    def prompt(self, num_blocks, seed):
        """Returns a prompt that holds this many of the pool's blocks once it is cached."""
        return tokens((num_blocks - self.state_blocks) * B + 1, seed)

    async def ask(self, tenant, prompt, max_tokens=1, **options):
        options |= {"max_tokens": max_tokens, "logprobs": True, **GREEDY}
        return await self.client(tenant).generate(token_ids=prompt, **options)

    async def hit(self, tenant, prompt, **options):
        return (await self.ask(tenant, prompt, **options)).usage.cached_tokens

    async def hits_whole(self, tenant, prompt, **options):
        return await self.hit(tenant, prompt, **options) == (len(prompt) - 1) // B * B

    async def flood(self, tenant, num_pools, at_once=1):
        """Sends new prompts that fill the pool this many times."""
        prompts = [tokens(30 * B + 1, f"flood {n}") for n in range(-(-num_pools * POOL // 30))]
        for first in range(0, len(prompts), at_once):
            await asyncio.gather(*(self.ask(tenant, x) for x in prompts[first : first + at_once]))

    def slow_reader(self, tenant, prompt, max_tokens, **fields):
        """Starts a call whose large messages soon fill its buffers, so that its answer pauses."""
        fields |= {"max_tokens": max_tokens, "logprobs": True, "top_logprobs": 20}
        return grpc_reader(self.system, tenant, token_ids=prompt, **GREEDY | fields)

    async def paused(self, count):
        """Waits until this many answers are paused, and vLLM has stopped computing."""

        async def is_still():
            before = await self.counted("steps")
            await asyncio.sleep(0.2)
            num_paused = sum(each.is_paused for each in self.engine.requests())
            return num_paused == count and await self.counted("steps") == before

        await eventually(is_still, SECONDS)

    async def blocks_held(self, tenant):
        return (await self.client(tenant).cache_status()).held_tokens // B

    async def holds(self, tenant, num_blocks):
        async def is_there():
            return await self.blocks_held(tenant) == num_blocks

        await eventually(is_there)

    async def is_empty(self):
        """Whether every byte of every rank's KV is zero."""
        return not any(await self.memory.nonzero_bytes())

    async def counted(self, name):
        """Returns one of the worker's counts, with all that vLLM has done so far."""
        await self.engine.refresh([])
        return getattr(self.engine.stats, name)

    def edit_tenants(self, tenants, public_prefixes=()):
        write_tenants(self.system.tenants_file, tenants, public_prefixes)

    @contextlib.asynccontextmanager
    async def frozen(self):
        """Has vLLM compute nothing inside an `async with` statement, so that requests queue up."""
        await self.vllm.fetch("/pause?mode=keep&clear_cache=false", "POST")
        try:
            yield
        finally:
            await self.vllm.fetch("/resume", "POST")

    async def queue(self, *calls):
        """Starts calls while vLLM is frozen, and returns their tasks once vLLM has them all."""
        expected = len(self.engine.requests()) + len(calls)
        tasks = [*map(asyncio.ensure_future, calls)]
        await eventually(lambda: len(self.engine.requests()) == expected, SECONDS)
        await asyncio.sleep(0)  # The last request's task sends it.
        await self.engine.refresh([])  # Commands arrive in order.
        return tasks

    def record(self, reports, flights):
        step = Counter()
        for report in reports:
            flight = flights.get(getattr(report, "number", None))
            if flight and isinstance(report, p.Started):
                self._computed[flight] = report.cached_tokens
            elif flight and isinstance(report, p.Progress):
                step[flight.request.tenant] += report.num_tokens - self._computed[flight]
                self._computed[flight] = report.num_tokens
            elif flight and isinstance(report, p.Preempted):
                self.preempted.append(flight.request)
        if step:
            self.steps.append(step)


async def cancel(tasks):
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
