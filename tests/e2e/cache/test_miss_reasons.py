"""Each miss reason, provoked; and that a reason tells nothing of anyone else's prompts."""

import asyncio
import random
import tempfile
from collections import Counter

import pytest

from prefixgate import Misses
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.telemetry.metrics import miss_reason_name
from prefixgate_worker.kv import miss_reasons
from tests.support.logs import RULES, chat, moment, question
from tests.support.stores import PROMPT, Files, store_prompt
from tests.support.system import GREEDY, B, eventually, tokens

BODY = tokens(12 * B, "body")


async def reason(client, token_ids, **options):
    answer = await client.generate(token_ids=token_ids, max_tokens=1, **GREEDY, **options)
    return answer.miss_reason


async def counted(system, tenant):
    return {
        sample.labels["reason"]: sample.value
        for sample in await system.gateway.samples()
        if sample.name == "prefixgate_miss_reasons_total" and sample.labels["tenant"] == tenant
    }


async def in_status(system, tenant):
    status = await system.client(tenant).cache_status()
    return Counter({each.reason: each.requests for each in status.recent_misses})


async def idle(system):
    await eventually(lambda: not system.engine.kv.pool.cached("a"))


# Each of these sets the scene for one reason, and returns the system and the request to send.
async def none(start):
    system = await start()
    await reason(system.client(), BODY)
    return system, {"token_ids": BODY}


async def new_content(start):
    system = await start()
    await reason(system.client(), BODY)
    return system, {"token_ids": BODY[: 4 * B + 5] + tokens(8 * B, 1)}


async def shorter_than_block(start):
    return await start(), {"token_ids": BODY[:B]}


async def evicted(start):
    system = await start(kv_blocks=20)
    for prompt in (BODY, tokens(12 * B, 1)):
        await reason(system.client(), prompt)
    return system, {"token_ids": BODY}


async def expired_or_purged(start):
    system = await start(tenants={"a": {"idle_ttl_seconds": 1}, "b": {}})
    await reason(system.client(), BODY)
    await idle(system)
    return system, {"token_ids": BODY}


async def cached_on_busier_worker(start):
    system = await start(workers=2, kv_blocks=4096, model_free_step_seconds=0.02)
    await reason(system.client(), BODY[: 2 * B + 1])
    await system.settled()
    busy = system.client().stream(token_ids=BODY[: 2 * B + 1], max_tokens=60_000, **GREEDY)
    await anext(busy)
    system.busy = busy  # Dropping the stream would cancel it.
    return system, {"token_ids": BODY[: 2 * B + 1]}


async def early_divergence(start):
    system = await start()
    await reason(system.client(), tokens(5, 1) + BODY)
    return system, {"token_ids": tokens(8, 2) + BODY}


async def bypassed(start):
    system, request = await none(start)
    return system, request | {"bypass_cache": True}


async def not_loaded(start):
    folder = tempfile.TemporaryDirectory()
    store = Files(folder.name)
    system = await start(**store.settings())
    system.folder = folder  # Dropping it would delete it.
    await store_prompt(system)
    store.write(dict.fromkeys(store.objects(), b"damaged"))
    return system, {"token_ids": PROMPT}


async def unknown(start):
    return await start(workers=2, cache_services=0), {"token_ids": BODY}


REASONS = [miss_reason_name(value) for value in pb.MissReason.values()[1:]]


# A native worker can resume at every block. tests/worker/vllm/ has the remaining reason.
@pytest.mark.parametrize("expected", [each for each in REASONS if each != "not_resumable"])
async def test_each_reason_is_reported_and_counted_for_its_tenant(start, expected):
    system, request = await globals()[expected](start)
    before, shown = await counted(system, "a"), await in_status(system, "a")
    assert await reason(system.client(), **request) == expected
    assert await counted(system, "a") == before | {expected: before[expected] + 1}
    assert await counted(system, "b") == dict.fromkeys(REASONS, 0)
    assert await in_status(system, "a") - shown == ({} if expected == "none" else {expected: 1})
    assert await in_status(system, "b") == {}


async def test_the_status_sums_all_gateways_and_workers_with_the_costliest_reason_first(start):
    system = await start(gateways=2, workers=2)
    clients = [system.client("a", gateway) for gateway in range(2)]
    await clients[0].warm(token_ids=tokens(4 * B, "warmed"))
    for i in range(20):
        assert await reason(clients[i % 2], tokens(5, i)) == "shorter_than_block"
    await clients[0].generate(token_ids=BODY, max_tokens=1, n=3)
    await system.settled()
    assert await reason(clients[1], BODY) == "none"
    for client in clients:
        status = await client.cache_status()
        expected = (Misses("new_content", 1, 12 * B), Misses("shorter_than_block", 20, 100))
        assert status.recent_misses == status.models[0].recent_misses == expected
        assert (status.recent_prompt_tokens, status.recent_cached_tokens) == (100 + 24 * B, 11 * B)


async def test_a_real_timestamp_is_early_divergence_and_a_new_question_is_not(start, real_model):
    client = (await start(model=real_model, kv_blocks=1024)).client()

    async def reasons(make, **options):
        answers = [await client.generate(**make(i), max_tokens=1, **options) for i in range(6)]
        return [answer.miss_reason for answer in answers]

    first = await reasons(lambda i: chat(f"{moment(i)}\n{RULES}", question(i)), cache_scope="1")
    assert first == ["new_content"] + ["early_divergence"] * 5
    last = await reasons(lambda i: chat(RULES, f"{question(i)}\n{moment(i)}"), cache_scope="2")
    assert last == ["new_content"] * 6


@pytest.mark.parametrize(
    ("stranger", "scope"), [("b", ""), ("a", "other")], ids=["tenant", "scope"]
)
async def test_other_traffic_never_turns_new_content_into_anything_else(start, stranger, scope):
    system = await start(workers=2, kv_blocks=40)
    own, other, rng = system.client("a"), system.client(stranger), random.Random(0)
    others_reasons = set()

    async def send(prompt):
        others_reasons.add(await reason(other, prompt, cache_scope=scope))

    async def shift(prompt):
        for _ in range(3):  # Two of them meet on one worker.
            await send(tokens(rng.randrange(1, B), rng.random()) + prompt)

    async def flood(prompt):
        for _ in range(12):
            await send(tokens(30 * B, rng.random()))
        await send(prompt)

    async def purge(prompt):
        await other.purge(scope or None)
        await send(prompt)

    for disturb in (send, shift, flood, purge):
        for start_of_own in ([], tokens(3, 1)):
            prompt = tokens(12 * B, rng.random())
            await send(prompt)
            await disturb(prompt)
            assert await reason(own, start_of_own + prompt) == "new_content"
    assert others_reasons >= {"none", "early_divergence", "evicted", "expired_or_purged"}


async def test_a_neighbours_expiry_or_running_request_leaves_new_content_new(start):
    tenants = {"a": {"idle_ttl_seconds": 1}, "b": {}}
    system = await start(tenants=tenants, model_free_step_seconds=0.005)
    a, b = system.client("a"), system.client("b")
    await reason(a, BODY)
    await idle(system)
    assert await reason(b, BODY) == "new_content"
    prompt = tokens(12 * B, 1)
    assert await asyncio.gather(reason(a, prompt), reason(b, prompt)) == ["new_content"] * 2


@pytest.mark.parametrize("scope", ["", "x"], ids=["tenant", "scope"])
async def test_purge_erases_the_digests_too(start, monkeypatch, scope):
    system = await start(kv_blocks=20)
    a, b, kept = system.client("a"), system.client("b"), tokens(12 * B, 1)
    for client, prompt in ((b, kept), (a, BODY), (a, tokens(12 * B, 2))):
        await reason(client, prompt, cache_scope=scope)
    memory = system.engine.misses._memories["a"]
    assert memory.evicted
    assert memory.passages

    await a.purge(scope or None)
    assert not memory.evicted
    assert not memory.passages
    # Only the time of the purge is left, so what was sent before looks like what never was.
    for prompt in (tokens(12 * B, 2), tokens(12 * B, 3)):
        assert await reason(a, prompt, cache_scope=scope) == "expired_or_purged"
    monkeypatch.setattr(miss_reasons, "PURGE_MEMORY_SECONDS", 0)
    assert await reason(a, BODY, cache_scope=scope) == "new_content"
    assert await reason(b, [5, *kept], cache_scope=scope) == "early_divergence"


async def test_the_memory_is_bounded_and_differs_between_namespaces(start, monkeypatch):
    for name, limit in (("_MAX_EVICTED", 10), ("_MAX_PASSAGES", 15), ("_MAX_TENANTS", 2)):
        monkeypatch.setattr(miss_reasons, name, limit)
    system = await start(kv_blocks=20, tenants={name: {} for name in "abc"})
    for tenant in "abc":
        for seed in range(4):
            await reason(system.client(tenant), tokens(12 * B, seed))
    b, c = system.engine.misses._memories.values()
    assert [(len(each.evicted), len(each.passages)) for each in (b, c)] == [(10, 15)] * 2
    assert not {*b.evicted, *b.passages} & {*c.evicted, *c.passages}


async def test_a_bypassing_request_is_not_remembered(start):
    client = (await start()).client()
    await reason(client, BODY, bypass_cache=True)
    assert await reason(client, [5, *BODY]) == "new_content"
