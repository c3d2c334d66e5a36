"""What grammars give up when the worker's memory runs short."""

import asyncio
import ctypes
import gc

import psutil
import pytest

from prefixgate.internal.runtime.serving import background
from prefixgate.internal.v1.worker_pb2 import RunRequest, Sampling
from prefixgate_worker.grammars.matchers import GrammarError
from tests.support.system import eventually
from tests.worker.grammars.helpers import EOS, RECORD, ask, grammar_of

MIB = 1 << 20


def anonymous_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def costly(seed):
    """It keeps about 20 MiB."""
    fields = {
        f"f{n}": {"type": "integer", "minimum": seed, "maximum": 77 * n} for n in range(1, 1500)
    }
    return {"type": "object", "properties": fields, "required": [*fields]}


async def constraint_of(engine, tenant, schema):
    sampling = Sampling(grammar=grammar_of(schema))
    spec = RunRequest(tenant=tenant, namespace_key=tenant.encode(), sampling=sampling)
    constraint = await engine.grammars.constraint(spec, [EOS], [], lambda _: None)
    await asyncio.wait([asyncio.wrap_future(constraint.mask)])
    return constraint


async def next_mask(constraint):
    constraint.add(int(constraint.mask.result().argmax()))
    return await asyncio.wrap_future(constraint.mask)


async def test_the_costliest_tenants_cached_grammars_go_first_and_no_answer_ends(engine):
    cache, is_short = engine.grammars.cache, False

    def free_bytes():
        return 0 if is_short and cache.count("a") else 4096 * MIB

    async with background(engine.grammars.guard_memory(free_bytes)):
        await constraint_of(engine, "b", RECORD)
        running = await constraint_of(engine, "a", costly(0))
        is_short = True
        await eventually(lambda: not cache.count("a"))
        assert cache.count("b") == 1 and (await next_mask(running)).any()


async def test_then_the_answers_of_the_costliest_tenant_alone_end(engine):
    held = []

    def free_bytes():
        return 0 if any(each.is_open for each in held) else 4096 * MIB

    async with background(engine.grammars.guard_memory(free_bytes)):
        modest = await constraint_of(engine, "b", RECORD)
        held.append(await constraint_of(engine, "a", costly(0)))
        await eventually(lambda: not held[0].is_open)
        with pytest.raises(GrammarError, match="short of memory"):
            await next_mask(held[0])
        assert (await next_mask(modest)).any()


@pytest.mark.long
async def test_real_memory_comes_back_from_the_costliest_tenants_answers_alone(engine):
    modest = await constraint_of(engine, "b", RECORD)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or the guard would find what earlier tests have freed.
    before, room = anonymous_bytes(), 4096 * MIB
    async with background(engine.grammars.guard_memory(lambda: before + room - anonymous_bytes())):
        held = [await constraint_of(engine, "a", costly(seed)) for seed in range(3)]
        taken = anonymous_bytes() - before
        assert taken > 30 * MIB
        room = 256 * MIB + taken // 2
        await eventually(lambda: anonymous_bytes() - before < taken // 2)
        for constraint in held:
            with pytest.raises(GrammarError, match="short of memory"):
                await next_mask(constraint)
        assert (await next_mask(modest)).any()
        assert (await ask(engine, grammar_of(RECORD), "b")).finish_reason
