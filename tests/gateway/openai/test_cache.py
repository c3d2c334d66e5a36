"""Warm, purge and status over HTTP."""

import asyncio
import json
from dataclasses import asdict

import pytest

from prefixgate_gateway.tenants.caller import CallKind
from tests.gateway.openai.bodies import WEATHER, user
from tests.support.system import ADMIN, auth, cached, eventually, tokens

WARM, PURGE = "/v1/cache/warm", "/v1/cache/purge"


async def test_a_chat_hits_the_tools_and_messages_that_were_warmed(http):
    rules = {"role": "system", "content": "Warm. " * 20}
    shared = {"tools": [{"type": "function", "function": WEATHER}], "cache_salt": "w"}
    warmed = (await http.post(WARM, json={"messages": [rules], **shared})).json()
    assert warmed.keys() == {"usage", "warmed_tokens", "worker_id"}
    chat = {"messages": [rules, user("Hi")], "max_tokens": 1, **shared}
    usage = (await http.post("/v1/chat/completions", json=chat)).json()["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == warmed["warmed_tokens"] > 250


async def test_the_status_is_that_of_grpc_with_numbers_as_numbers(system, http):
    await http.post(WARM, json={"token_ids": tokens(40, 1), "pin_seconds": 60})
    await system.client().generate(token_ids=tokens(40, 1), max_tokens=1, bypass_cache=True)
    status = (await http.get("/v1/cache")).json()
    assert status == json.loads(json.dumps(asdict(await system.client().cache_status())))
    assert {"reason": "bypassed", "requests": 1, "missed_tokens": 40} in status["recent_misses"]
    assert (status["pinned_tokens"], status["missing_workers"]) == (32, 0)
    assert (await http.get("/v1/cache", headers=dict(auth("b")))).json()["pinned_tokens"] == 0
    assert (await http.get("/v1/cache", headers=dict(auth(ADMIN)))).status_code == 403


@pytest.mark.parametrize("everything", [b"{}", b""])
async def test_a_purge_takes_one_scope_or_all_of_its_own_tenant(system, http, everything):
    prompt = tokens(33, 2)
    await http.post(PURGE)
    await system.client("b").warm(token_ids=prompt)
    for scope in "xyz":
        await http.post(WARM, json={"prompt": prompt, "cache_scope": scope})
    for body in ({"cache_scope": "x"}, {"cache_salt": "y"}):
        assert (await http.post(PURGE, json=body)).json() == {"purged_tokens": 32}
    assert (await http.post(PURGE, content=everything)).json() == {"purged_tokens": 32}
    assert await cached(system.client("b"), prompt) == 32


async def test_no_slip_widens_a_purge(system, http):
    await http.post(WARM, json={"token_ids": tokens(33, 3)})
    for slip in (
        *({"json": {"scope": value}} for value in ("x", "", None)),
        *({"json": {"cache_scope": value}} for value in ("", None, 0, ["x"])),
        {"json": {"cache_scope": "x", "cache_salt": "y"}},
        {"json": {"cache_scope": "x", "model": "tiny"}},
        {"params": {"cache_scope": "x"}},
        {"data": {"cache_scope": "x"}},
        {"content": b"null"},
    ):
        assert (await http.post(PURGE, **slip)).status_code == 400, slip
    assert await cached(system.client(), tokens(33, 3)) == 32


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ({}, "exactly one of"),
        ({"prompt": "x", "pin": 5}, "pin_seconds"),
        ({"prompt": "x", "pin_seconds": -1}, "pin_seconds is out of range"),
        ({"prompt": "x", "pin_seconds": 10**6}, "at most 86400"),
        ({"prompt": [5], "token_ids": [5]}, "send one of them"),
    ],
)
async def test_a_bad_warm_is_refused_by_name(http, body, says):
    reply = await http.post(WARM, json=body)
    assert reply.status_code == 400
    assert says in reply.json()["error"]["message"]


async def test_each_call_takes_the_place_that_it_takes_over_grpc(start, http):
    system = await start(
        tenants={"a": {"max_concurrent_requests_per_gateway": 1}}, max_cache_calls=1
    )
    slots, url, go = (
        system.gateway.inner.access.accounts["a"].slots,
        system.http_url,
        asyncio.Event(),
    )

    async def slowly(body):
        yield body[:1]
        await go.wait()
        yield body[1:]

    held = [asyncio.create_task(http.post(url + WARM, content=slowly(b'{"prompt": "x"}')))]
    await eventually(lambda: slots[CallKind.GENERATE])
    assert (await http.post(f"{url}/v1/completions", json={"prompt": "x"})).status_code == 429
    assert (await http.post(url + PURGE)).is_success
    held.append(asyncio.create_task(http.post(url + PURGE, content=slowly(b"{}"))))
    await eventually(lambda: slots[CallKind.PURGE])
    assert (await http.post(url + PURGE)).status_code == 429
    assert (await http.get(f"{url}/v1/cache")).is_success
    go.set()
    assert (await asyncio.gather(*held))[1].is_success
