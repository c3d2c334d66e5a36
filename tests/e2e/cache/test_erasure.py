"""Purge, idle TTL and pins."""

import asyncio
import re
from types import SimpleNamespace

import grpc
import httpx
import pytest
import redis
import structlog

from prefixgate import Client, Error
from prefixgate.internal.rpc.refusals import purged
from prefixgate.v1.gateway_pb2 import PurgeRequest
from tests.support.system import GREEDY, B, auth, cached, eventually, key_of, tokens, write_tenants


async def hit(client, prompt, **options):
    answer = await client.generate(token_ids=prompt, max_tokens=20, **GREEDY, **options)
    return answer.usage.cached_tokens


def nonzero_blocks(system):
    engine = system.engine
    return {n for n in range(engine.kv.pool.num_blocks) if engine.runner.block(n).any()}


async def test_after_a_purge_the_pool_holds_nothing_of_the_tenant(start, redis_url):
    system = await start(model_free=False, threads=1, kv_blocks=40)
    a, b, prompt = system.client("a"), system.client("b"), tokens(100, 1)
    for seed in range(8):  # Evicted blocks, partial ones and bypassed ones held its KV too.
        await hit(a, tokens(90, seed + 10), bypass_cache=seed == 3)
    await hit(b, prompt)
    await hit(a, prompt)
    await a.warm(token_ids=prompt, pin_seconds=600)
    of_a, of_b = ({x.id for x in system.engine.kv.pool.cached(t).values()} for t in "ab")
    assert len(of_a) > 20 and of_a <= nonzero_blocks(system)

    assert await a.purge() == len(of_a) * B
    assert nonzero_blocks(system) == of_b
    assert await a.purge() == 0

    inventories = system.outbox.num_inventories
    with redis.Redis.from_url(redis_url) as server:
        server.flushall()
    await eventually(lambda: system.outbox.num_inventories > inventories)
    await system.settled()
    assert (await system.admin("CheckIndex")).entries == len(of_b)
    assert [await hit(a, prompt), await hit(b, prompt)] == [0, 96]


async def test_a_purge_ends_running_and_queued_requests_and_zeroes_their_blocks(start):
    system = await start(model_free=False, threads=1, max_running_requests=2, kv_blocks=1024)
    a = system.client("a")
    requests = [a.generate(token_ids=tokens(50, n), max_tokens=4000, **GREEDY) for n in range(4)]
    ended = asyncio.gather(*requests, return_exceptions=True)
    await eventually(
        lambda: len(system.engine.requests()) == 4 and system.engine.stats.generated_tokens
    )
    await a.purge()
    assert nonzero_blocks(system) == set()
    assert [error.code for error in await ended] == [grpc.StatusCode.ABORTED] * 4


async def test_a_purge_catches_a_request_on_its_way_to_a_worker(start):
    system = await start()
    index, routing, go_on = system.cache_services[0].inner, asyncio.Event(), asyncio.Event()
    acquire = index.acquire

    async def slow_acquire(request, store_id):
        routing.set()
        await go_on.wait()
        return await acquire(request)

    index.acquire = slow_acquire
    request = asyncio.create_task(cached(system.client(), tokens(50, 1)))
    await routing.wait()
    await system.client().purge()
    go_on.set()
    with pytest.raises(Error, match="ABORTED"):
        await request
    assert system.engine.kv.quotas.held("a") == 0


async def test_a_purge_that_meets_the_first_message_still_ends_the_call(start, monkeypatch):
    system = await start()
    generation = system.gateway.inner.generation
    generate = generation.generate

    def purging(caller, request, outlet):
        def purge_and_send(message):
            caller.job.interrupt(purged())
            return outlet.send(message)

        return generate(caller, request, SimpleNamespace(send=purge_and_send, drain=outlet.drain))

    monkeypatch.setattr(generation, "generate", purging)
    for _ in range(10):
        with pytest.raises(Error, match="ABORTED"):
            await hit(system.client(), tokens(50, 1), timeout=10)


async def test_a_run_that_another_gateways_purge_overtakes_is_refused(start):
    system = await start(gateways=2)
    [worker] = system.gateway.model.fleet.serving.values()
    await cached(system.client("b"), tokens(50, 1))  # This opens the stream to the worker.
    computed = system.engine.stats.computed_tokens
    sender, on_the_way = worker.runs._stream.sender, []
    sender.send = lambda *call: on_the_way.append(call) or SimpleNamespace()
    request = asyncio.create_task(cached(system.client(), tokens(50, 1)))
    await eventually(lambda: on_the_way)
    await system.client(gateway=1).purge()
    del sender.send
    for call in on_the_way:
        sender.send(*call)
    with pytest.raises(Error, match="ABORTED"):
        await asyncio.wait_for(request, 10)
    assert system.engine.stats.computed_tokens == computed


async def test_a_scope_is_purged_alone_on_every_worker(start):
    system = await start(workers=2)
    a, prompts = system.client("a"), [tokens(33, seed) for seed in range(12)]

    async def hits(scope):
        return sum([await cached(a, prompt, cache_scope=scope) for prompt in prompts])

    for scope in ("", "alice", "bob"):
        await hits(scope)
    assert all(worker.engine.kv.quotas.held("a") for worker in system.workers)
    assert await a.purge("alice") == 12 * 32
    assert [await hits(scope) for scope in ("", "alice", "bob")] == [12 * 32, 0, 12 * 32]
    reply = await system.admin("PurgeTenantCache", tenant="a")
    assert reply.purged_tokens == 3 * 12 * 32


async def test_with_a_worker_unreachable_a_purge_fails_and_only_operators_learn_which(start):
    system = await start(workers=2)
    gone = system.workers[1]
    named = f"worker {system.gateway.model.fleet.workers[gone.address].id} at {gone.address}"
    await gone.stop()
    await system.serving(1)
    await cached(system.client(), tokens(50, 1))
    with structlog.testing.capture_logs() as logs, pytest.raises(Error) as caught:
        await system.client().purge()
    assert re.fullmatch(r"UNAVAILABLE\D*the purge is incomplete\D*", str(caught.value))
    [logged] = [each["error"] for each in logs if each["event"] == "purge incomplete"]
    assert named in logged and "Connection refused" in logged
    async with httpx.AsyncClient(headers=auth("a"), trust_env=False) as http:
        reply = await http.post(f"{system.http_url}/v1/cache/purge")
    assert (reply.status_code, reply.json()["error"]["message"]) == (503, caught.value.message)
    with pytest.raises(grpc.aio.AioRpcError, match=named):
        await system.admin("PurgeTenantCache", tenant="a")
    assert system.engine.kv.quotas.held("a") == 0, "the reachable worker should have purged"

    await gone.start()
    await system.serving(2)
    assert await system.client().purge() == 0


async def test_an_empty_scope_is_refused_and_erases_nothing(start):
    system = await start()
    client, prompt = system.client(), tokens(50, 1)
    await cached(client, prompt, cache_scope="alice")
    with Client(system.gateway.address, key_of("a")) as blocking:
        for scope, error in (("", ValueError), (b"", ValueError), (0, TypeError)):
            with pytest.raises(error, match="cache_scope"):
                await client.purge(scope)
            with pytest.raises(error, match="cache_scope"):
                blocking.purge(scope, timeout=1)
    for call in (
        system.stub().Purge(PurgeRequest(cache_scope=""), metadata=auth("a")),
        system.admin("PurgeTenantCache", tenant="a", cache_scope=""),
    ):
        with pytest.raises(grpc.aio.AioRpcError, match=r"(?s)INVALID_ARGUMENT.*scope is empty"):
            await call
    assert await cached(client, prompt, cache_scope="alice") == 48


async def test_removing_a_tenant_purges_it_even_without_a_gateway(start):
    system = await start()
    for tenant in "ab":
        await cached(system.client(tenant), tokens(50, 1))
    await system.gateway.stop()
    write_tenants(system.tenants_file, {"b": {}})
    await eventually(lambda: sum(map(bool, system.engine.runner.blocks)) == 3)
    assert [system.engine.kv.quotas.held(tenant) for tenant in "ab"] == [0, 3]


async def test_idle_blocks_expire_unless_pinned_and_a_pin_expires_too(start):
    system = await start(tenants={"a": {"idle_ttl_seconds": 0.2}, "b": {}})
    a, pinned = system.client("a"), tokens(4 * B + 3, 2)
    await cached(system.client("b"), tokens(50, 1))
    await cached(a, tokens(50, 1))
    warmed = await a.warm(token_ids=pinned, pin_seconds=3)
    assert (warmed.warmed_tokens, warmed.usage.cached_tokens) == (4 * B, 0)

    await eventually(lambda: system.engine.kv.quotas.held("a") == 4)
    await asyncio.sleep(0.6)
    assert await cached(a, pinned) == 4 * B
    await eventually(lambda: sum(map(bool, system.engine.runner.blocks)) == 3)
    assert await system.workers[0].metric("prefixgate_evicted_blocks_total", cause="ttl") == 7
    assert await cached(system.client("b"), tokens(50, 1)) == 48


async def test_a_pin_survives_its_own_tenants_flood_and_counts_against_its_share(start):
    system = await start(kv_blocks=60)
    a, pinned = system.client("a"), tokens(20 * B, 1)
    await cached(system.client("b"), tokens(50, 1))
    await a.warm(token_ids=pinned, pin_seconds=600)
    assert (await a.warm(token_ids=pinned, pin_seconds=600)).usage.cached_tokens == 20 * B
    for seed in range(20):
        await cached(a, tokens(10 * B, seed + 10))
    assert await cached(a, [*pinned, 5]) == 20 * B
    status = await a.cache_status()
    assert (status.pinned_tokens, status.share_tokens) == (20 * B, 30 * B)
    with pytest.raises(Error, match=f"RESOURCE_EXHAUSTED.*{31 * B} tokens.*share.*{30 * B}"):
        await a.warm(token_ids=tokens(11 * B, 2), pin_seconds=600)


async def test_warming_the_first_messages_makes_a_longer_chat_hit(start):
    client = (await start()).client()
    rules = [{"role": "system", "content": "Be brief. " * 20}]
    warmed = await client.warm(messages=rules, cache_scope="s")
    chat = [*rules, {"role": "user", "content": "Hello"}]
    answer = await client.generate(messages=chat, max_tokens=1, cache_scope="s")
    assert answer.usage.cached_tokens == warmed.warmed_tokens == 208
    assert (await client.warm("short", pin_seconds=5)).warmed_tokens == 0
