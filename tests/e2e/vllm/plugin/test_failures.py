"""What happens when vLLM or the worker goes, and who else may reach a vLLM with the plug-in."""

import asyncio
import base64
import contextlib
import json
import os
import signal
import uuid

import aiohttp
import httpx
import psutil
import pytest
from structlog.testing import capture_logs

from prefixgate import Error
from prefixgate.internal.config.errors import ConfigError
from prefixgate_worker.vllm.client import Client
from prefixgate_worker.vllm.session.connection import Connection
from prefixgate_worker.vllm_plugin import protocol as p
from tests.support.process_system import ProcessSystem
from tests.support.system import GREEDY, B, eventually, key_of, tokens
from tests.support.vllm.real import Vllm

pytestmark = pytest.mark.slow

ALONE = {"gateways": 0, "cache_services": 0}
PROMPT = tokens(4 * B + 1, 0)
POLICY = {"role": "system", "content": "Answer kindly. " * 4}
PUBLIC = [{"name": "policy", "messages": [POLICY]}]
CHAT = [POLICY, {"role": "user", "content": "Hello"}]
TENANTS = {"a": {}, "b": {}, "capped": {"max_cached_tokens_per_worker": B}}


@pytest.fixture(scope="module")
async def vllm(tiny_model, release):
    """A test that stops it starts it again."""
    async with Vllm(tiny_model, "--enable-log-requests", release=release).running() as vllm:
        yield vllm


async def cached(client, **options):
    options = options or {"token_ids": PROMPT}
    return (await client.generate(**options, max_tokens=1, timeout=60)).usage.cached_tokens


async def long_answer(client):
    """Returns a task that reads the rest of an answer, once the answer has begun."""
    stream = client.stream(token_ids=PROMPT, max_tokens=4000, **GREEDY)
    await anext(stream)

    async def read():
        return [chunk async for chunk in stream]

    return asyncio.create_task(read())


async def check_is_back(system):
    """Tenants' KV is gone. The public prefix and the quotas are there again."""
    client = system.client("b")

    async def hits_the_public_prefix():
        """The gateway may not yet have heard that vLLM was away."""
        with contextlib.suppress(Error):
            return await cached(client, messages=CHAT, cache_scope=uuid.uuid4().hex) == 4 * B

    await eventually(hits_the_public_prefix, 40)
    assert await cached(system.client()) == 0
    await cached(capped := system.client("capped"))

    async def is_at_its_ceiling():
        return (await capped.cache_status()).held_tokens == B

    await eventually(is_at_its_ceiling)
    await system.settled()


async def test_a_killed_vllm_holds_nothing_to_purge_and_comes_back(vllm, start):
    system = await start(**vllm.settings, tenants=TENANTS, public_prefixes=PUBLIC)
    answering = await long_answer(system.client())
    await vllm.kill()
    try:
        with pytest.raises(Error, match="UNAVAILABLE"):
            await answering
        assert await system.client().purge() == 0
    finally:
        await vllm.start()
    await check_is_back(system)


async def test_the_engine_does_not_outlive_a_killed_api_server(vllm, start):
    """A purge takes a closed port to mean that the KV has gone."""
    system = await start(**vllm.settings)
    await cached(system.client())
    api = psutil.Process(vllm.process.pid)
    [engine] = [each for each in api.children() if "EngineCore" in each.name()]
    (supervisor := api.parent()).suspend()  # Or it would kill the engine itself.
    try:
        api.kill()
        await eventually(lambda: not engine.is_running() or engine.status() == psutil.STATUS_ZOMBIE)
    finally:
        supervisor.resume()
        await vllm.kill()
        await vllm.start()


async def test_a_session_that_breaks_during_a_call_is_opened_again(vllm, start, monkeypatch):
    system = await start(**vllm.settings, tenants=TENANTS, public_prefixes=PUBLIC)
    await cached(system.client())
    send, engine = Connection.send, system.workers[0].inner.engine

    def break_off(connection, command):
        if isinstance(command, p.Ask):
            monkeypatch.setattr(Connection, "send", send)
            connection._socket._response.connection.transport.abort()
        else:
            send(connection, command)

    monkeypatch.setattr(Connection, "send", break_off)
    await eventually(lambda: engine.resets["away"] and not engine.problem)
    await check_is_back(system)


async def test_a_frozen_vllm_fails_a_purge_and_erases_all_when_it_thaws(vllm, start, monkeypatch):
    system = await start(**vllm.settings, tenants=TENANTS, public_prefixes=PUBLIC)
    answering = await long_answer(system.client())
    monkeypatch.setattr(Client.fetch, "__defaults__", (None, 0.5))  # the patience for /health
    vllm.send_signal(signal.SIGSTOP)
    try:
        for _ in range(2):  # while the session lasts, and after the worker has ended it
            with pytest.raises(Error, match="UNAVAILABLE"):
                await system.client("b").purge()
        with pytest.raises(Error, match="UNAVAILABLE"):
            await answering
    finally:
        monkeypatch.undo()
        vllm.send_signal(signal.SIGCONT)
    await check_is_back(system)


@pytest.mark.long
async def test_sigterm_ends_vllm_with_a_session_open(start_vllm, start):
    """It spawns its engine, as in production. A forked engine has the port, and upsets the exit."""
    vllm = await start_vllm(variables={"VLLM_WORKER_MULTIPROC_METHOD": "spawn"})
    system = await start(**vllm.settings)
    answering = await long_answer(system.client())
    before = vllm.log.read_text()
    os.kill(vllm.process.pid, signal.SIGTERM)
    await eventually(lambda: vllm.process.has_ended)
    assert vllm.process.returncode == 0
    assert "prefixgate_worker/" not in vllm.log.read_text().removeprefix(before)
    with pytest.raises(Error, match="UNAVAILABLE"):
        await answering


@pytest.mark.long
async def test_a_killed_worker_leaves_no_kv_in_any_rank(start_vllm, group, redis_url, folder_store):
    vllm = await start_vllm("--tensor-parallel-size", 2)
    await check_a_killed_worker_leaves_no_kv(vllm, group, redis_url, folder_store)


async def test_a_killed_worker_leaves_no_kv(vllm, group, redis_url, folder_store):
    await check_a_killed_worker_leaves_no_kv(vllm, group, redis_url, folder_store)


async def check_a_killed_worker_leaves_no_kv(vllm, group, redis_url, store):
    settings = {"model": vllm.model, "redis_url": redis_url, "kv_store": store.location}
    system = ProcessSystem(group, ["workers"], public_prefixes=PUBLIC, **vllm.settings, **settings)
    try:
        await system.start(1, 1, 1)
        await system.client("b").warm(token_ids=PROMPT, pin_seconds=600)
        answering = await long_answer(system.client())
        assert all(await vllm.memory.nonzero_bytes())
        assert await asyncio.to_thread(staging_mappings_of, vllm)
        await system.workers[0].stop()

        async def is_erased():
            return not any(await vllm.memory.nonzero_bytes()) and not staging_mappings_of(vllm)

        await eventually(is_erased)
        await asyncio.gather(answering, return_exceptions=True)
    finally:
        await system.stop()


def staging_mappings_of(vllm):
    ranks = psutil.Process(vllm.process.pid).children(recursive=True)
    return [m.path for each in ranks for m in each.memory_maps() if "shm/prefixgate-" in m.path]


async def test_a_second_worker_waits_quietly_and_says_why(vllm, start):
    first = await start(**vllm.settings)
    await cached(first.client())
    with capture_logs() as logs:
        starting = asyncio.create_task(start(**vllm.settings))
        await eventually(lambda: any("another worker is using it" in str(log) for log in logs))
        await asyncio.sleep(1.5)
    assert [log["event"] for log in logs if "vLLM" in log["event"]] == [
        "vLLM found",
        "waiting for vLLM",
    ]
    assert not starting.done() and await cached(first.client()) == 4 * B
    await first.workers.pop().stop()
    assert await cached((await starting).client()) == 0


async def test_a_plugin_of_another_release_is_refused_by_name(vllm, start, monkeypatch):
    monkeypatch.setattr(p, "VERSION", p.VERSION + 1)
    with pytest.raises(ConfigError, match="is from another release of prefixgate"):
        await start(**vllm.settings, **ALONE)


async def handshake(vllm, **headers):
    """Returns the status with which vLLM answers a request for the session."""
    async with aiohttp.ClientSession(headers=headers) as http:
        try:
            async with http.ws_connect(vllm.url + p.PATH):
                return 101
        except aiohttp.WSServerHandshakeError as error:
            return error.status


async def test_a_web_page_cannot_open_a_session(vllm):
    assert [await handshake(vllm, Origin="http://page.test"), await handshake(vllm)] == [403, 101]


async def test_vllms_api_key_guards_both_routes(start_vllm, start):
    vllm = await start_vllm("--api-key", "the-key-of-vllm")
    for headers in [{}, {"Authorization": "Bearer wrong"}]:
        assert await handshake(vllm, **headers) == 401
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            await vllm.fetch(p.PATH, headers=headers)
    with pytest.raises(ConfigError, match="give that as --vllm-api-key"):
        await start(**vllm.settings, **ALONE)
    with capture_logs() as logs:
        system = await start(**vllm.settings, vllm_api_key="the-key-of-vllm")
        assert [await cached(system.client()) for _ in range(2)] == [0, 4 * B]
    assert "the-key-of-vllm" not in vllm.log.read_text() + str(logs)


@pytest.fixture
def submits(monkeypatch):
    """Every `Submit` that workers in this process have sent."""
    sent, send = [], Connection.send

    def note_and_send(connection, command):
        sent.extend([command] * isinstance(command, p.Submit))
        send(connection, command)

    monkeypatch.setattr(Connection, "send", note_and_send)
    return sent


async def complete(vllm, **fields):
    body = {"prompt": PROMPT, "max_tokens": 2} | fields
    return json.loads(await vllm.fetch("/v1/completions", "POST", json=body))


async def test_vllms_own_routes_work_beside_the_session(vllm, start):
    system = await start(**vllm.settings)
    answer = await system.client().generate(token_ids=PROMPT, max_tokens=8, **GREEDY)
    answering = await long_answer(system.client("b"))
    own = await complete(vllm, max_tokens=8, return_token_ids=True, **GREEDY)
    assert own["choices"][0]["token_ids"] == answer.token_ids
    for fields in [
        {"n": 3},
        {"prompt": [PROMPT, PROMPT[:5]]},
        {"prompt_logprobs": 1},
        {"echo": True, "logprobs": 1, "max_tokens": 0},
        {"use_beam_search": True, "n": 2},
        {"structured_outputs": {"choice": ["x", "y"]}},
    ]:
        assert (await complete(vllm, **fields))["choices"]
    chat = {"messages": CHAT, "max_tokens": 2, "stream": True}
    assert "[DONE]" in await vllm.fetch("/v1/chat/completions", "POST", json=chat)
    answering.cancel()
    assert await cached(system.client()) == 4 * B
    await system.settled()


async def test_vllms_own_routes_cannot_reach_a_tenant_or_pose_as_one(vllm, start, submits):
    system = await start(**vllm.settings)
    await cached(system.client())
    [submit] = submits
    tag = p.encode(submit.tag)
    salts = [None, submit.salt.hex(), f"-{submit.tag.tenant}-{submit.tag.scope_id.hex()}-"]
    for salt in salts:
        usage = (await complete(vllm, cache_salt=salt))["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 0
    for n, forged in enumerate([tag.decode("latin-1"), base64.b64encode(tag).decode(), [*tag]]):
        await complete(vllm, prompt=tokens(4 * B + 1, n + 1), vllm_xargs={"prefixgate": forged})
    assert (await system.client().cache_status()).held_tokens == 4 * B
    assert await cached(system.client(), token_ids=tokens(4 * B + 1, 1)) == 0


async def test_a_reset_of_vllms_cache_reaches_the_index_and_the_memory(vllm, start):
    system = await start(**vllm.settings)
    client = system.client()
    await client.warm(token_ids=PROMPT, pin_seconds=600)
    await vllm.clear_cache()
    status = await client.cache_status()
    assert (status.held_tokens, status.pinned_tokens) == (0, 0)
    await system.settled()
    assert not system.workers[0].inner.engine.cache.pool.holdings
    assert await vllm.memory.nonzero_bytes() == [0]

    options = {"token_ids": PROMPT, "max_tokens": 60, **GREEDY}
    stream = client.stream(**options)
    token_ids = [*(await anext(stream)).token_ids]
    for query in ("", "?reset_running_requests=true"):
        await vllm.fetch(f"/reset_prefix_cache{query}", "POST")
    token_ids += [token async for chunk in stream for token in chunk.token_ids]
    assert token_ids == (await client.generate(**options)).token_ids
    await system.settled()


async def test_no_log_has_a_prompt_a_salt_or_a_key_and_vllms_has_no_tenant(
    vllm, start, folder_store, submits
):
    text, tenant, scope = "Zanzibar is the password. " * 12, "hooli-corp", "scope-of-gavin"
    with capture_logs() as logs:
        system = await start(**vllm.settings, tenants={tenant: {}}, kv_store=folder_store.location)
        client = system.client(tenant)
        await client.generate(text, cache_scope=scope, max_tokens=2)
        with pytest.raises(Error):
            await client.generate(text, stop_token_ids=range(200))
        await client.purge(scope)
    submit, theirs = submits[0], vllm.log.read_text()
    assert f"prefixgate-{submit.tag.number}-" in theirs  # --enable-log-requests shows the request.
    first_ids = ", ".join(map(str, memoryview(submit.token_ids).cast("I")[:6]))
    secrets = ["Zanzibar", first_ids, submit.salt.hex(), key_of(tenant), system.settings["secret"]]
    assert not [each for each in secrets if each in theirs + str(logs)]
    assert tenant not in theirs and scope not in theirs
