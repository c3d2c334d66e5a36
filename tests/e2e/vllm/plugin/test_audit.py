"""`prefixgate audit` finds no timing signal across tenants."""

import asyncio
import json
import random

import pytest

from tests.e2e.vllm.plugin.helpers import Served, is_same, on
from tests.support.checkpoints import REAL_MODEL
from tests.support.cli import run_against
from tests.support.system import B, key_of
from tests.support.vllm.variants import VARIANTS


async def check_audit(system, rounds, words):
    options = ("--other-api-key", key_of("b"), "--rounds", rounds, "--words", words, "--json")
    result = await run_against(system, key_of("a"), "audit", *options)
    report = json.loads(result.stdout)
    assert (result.returncode, report["result"]) == (0, "pass"), report
    assert [arm["hits"] for arm in report["arms"].values()] == [rounds, 0, 0, 0]


@on("plain", also=VARIANTS)
async def test_the_audit_passes_and_leaves_nothing(serve):
    served = await serve(step_tokens=64)  # A cold prompt takes several steps, and a hit takes one.
    await check_audit(served.system, 20, 64)
    assert await served.is_empty()


@pytest.mark.slow
@pytest.mark.long
async def test_a_real_model_passes_the_audit_a_flood_and_a_purge(start_vllm, start):
    pool, share = 40, 20
    flags = ("--num-gpu-blocks-override", pool + 1, "--max-model-len", 256)
    vllm = await start_vllm(*flags, model=REAL_MODEL)
    vllm.name = "plain"
    served = Served(await start(model=REAL_MODEL, **vllm.settings), vllm)
    await check_audit(served.system, 12, 64)

    def prompt(seed, first_id):
        return random.Random(seed).choices(range(first_id, first_id + 1000), k=share // 2 * B + 1)

    quiet = [prompt(seed, 1000) for seed in range(2)]
    before = [await served.ask("a", each, 8) for each in quiet]
    await served.holds("a", share)
    of_a = await vllm.memory.remember()
    await asyncio.gather(*(served.ask("b", prompt(n, 40_000)) for n in range(pool)))
    assert await served.blocks_held("a") == share
    after = await served.ask("a", quiet[0], 8)
    assert after.usage.cached_tokens == len(quiet[0]) - 1
    assert is_same(after, before[0])

    assert all(await vllm.memory.remaining(of_a))
    await served.client("a").purge()
    assert not any(await vllm.memory.remaining(of_a))
    assert not await served.is_empty()
    await served.system.settled()
