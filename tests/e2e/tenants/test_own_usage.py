"""`GET /v1/usage`."""

import asyncio
from datetime import UTC, datetime
from decimal import Decimal
from types import SimpleNamespace

import httpx
import pytest

from prefixgate_gateway.tenants import meter, throttle, usage_pages
from tests.support.admin import Admin, client_with, refusal
from tests.support.load import ask
from tests.support.system import ADMIN, B, eventually, key_of, tokens

PROMPT = tokens(3 * B + 1, 1)
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


async def get(system, key, query=""):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        url = f"{system.http_url}/v1/usage?{query}"
        return await http.get(url, headers={"authorization": f"Bearer {key}"})


async def test_a_tenant_reads_its_own_rows_and_its_month_also_with_its_budget_spent(selling):
    system = await selling()
    admin = Admin(system)
    tenant = await admin.create_tenant("acme", plan="free")
    first = await admin.create_key("acme", key_id="first", monthly_budget="0.00001")
    second = await admin.create_key("acme", key_id="second")
    for key in first, second:
        await ask(client_with(system, key.secret), PROMPT, 2)
    await ask(system.client("a"), PROMPT, 2)

    body = (await get(system, first.secret)).json()
    hours = [row.hour for row in await admin.usage("acme")]
    assert [row.pop("hour") for row in body["data"]] == [f"{h:%Y-%m-%dT%H}:00:00Z" for h in hours]
    same = {"tenant": "acme", "tenant_id": tenant.id, "model": "small", "requests": 1}
    same |= {"prompt_tokens": 49, "completion_tokens": 2, "warm_tokens": 0, "estimated_requests": 0}
    hit = {"cached_tokens": 48, "cost": "0.00000276", "saved": "0.00000864"}
    assert body == {
        "object": "list",
        "data": [
            same | {"key_id": "first", "cached_tokens": 0, "cost": "0.0000114", "saved": "0"},
            same | {"key_id": "second"} | hit,
        ],
        "has_more": False,
        "next_page": None,
        "this_month": {
            "month": f"{hours[0]:%Y-%m}",
            "tenant": {"budget": "5.5", "spent": "0.00001416"},
            "key": {"id": "first", "budget": "0.00001", "spent": "0.0000114"},
        },
    }
    assert "budget" in await refusal(ask(client_with(system, first.secret), PROMPT))
    month = (await get(system, second.secret)).json()["this_month"]
    assert month["key"] == {"id": "second", "budget": None, "spent": "0.00000276"}
    over_grpc = await Admin(system, key=first.secret).usage()
    assert [row.cost for row in over_grpc] == [Decimal(row["cost"]) for row in body["data"]]


async def test_a_period_and_its_pages(serve, monkeypatch):
    monkeypatch.setattr(throttle, "_LEAST_USAGE_SECONDS", 0)
    monkeypatch.setattr(usage_pages, "MAX_OWN_ROWS", 3)
    system = await serve()
    moments = [datetime(2026, 12, 1, hour, tzinfo=UTC) for hour in range(4)]
    for moment in moments:
        monkeypatch.setattr(meter, "time", SimpleNamespace(time=moment.timestamp))
        for name in "ab":
            await ask(system.client(name), PROMPT)

    async def pages(query, tenant="a"):
        hours, token = [], ""
        while token is not None:
            body = (await get(system, key_of(tenant), f"{query}&page={token}")).json()
            assert {row["tenant"] for row in body["data"]} <= {tenant}
            token = body["next_page"]
            assert body["has_more"] == bool(token)
            hours.append([int(row["hour"][11:13]) for row in body["data"]])
        return hours

    assert await pages("") == await pages("limit=1000") == [[0, 1, 2], [3]]
    assert await pages("limit=2", "b") == [[0, 1], [2, 3]]
    assert await pages("start_time=2026-12-01T02:00%2B01:00&limit=2") == [[1, 2], [3]]
    seconds = int(moments[2].timestamp())
    assert await pages(f"start_time=2026-12-01&end_time={seconds}") == [[0, 1]]
    assert await pages("end_time=2026-12-01") == [[]]


@only_sqlite
async def test_a_bad_call_is_refused_and_names_its_parameter(serve):
    system = await serve()
    problems = {
        "tenant=b": "is not supported; the parameters are start_time, end_time, limit, page",
        "limit=1&limit=2": "is given twice",
        "limit=0": "must be a number of rows, from 1 to 500",
        "limit=%D9%A3": "must be a number of rows",
        "page=abc": "must be the next_page of an earlier reply",
        "start_time=": "must be a date",
        "start_time=20261201": "must be a date",
        "end_time=1801011200000": "Unix seconds",
        "end_time=2026-12-01T09:00+01:00": "a zone's + is written %2B",
        "end_time=0001-01-01T00:00%2B01:00": "must be a date",
        "start_time=2026-12-01&end_time=2026-12-01": "must be before end_time",
    }
    for query, problem in problems.items():
        reply = await get(system, key_of("a"), query)
        error = reply.json()["error"]
        assert (reply.status_code, error["param"]) == (400, query.partition("=")[0])
        assert problem in error["message"]
    assert [(await get(system, key)).status_code for key in ("x", key_of(ADMIN))] == [401, 403]


async def test_without_a_database_the_error_says_so(start):
    reply = await get(await start(), key_of("a"))
    assert reply.status_code == 503 and "has no database" in reply.json()["error"]["message"]


@only_sqlite
async def test_http_waits_for_the_time_that_grpc_took_and_a_disconnect_frees_its_slot(
    serve, monkeypatch
):
    monkeypatch.setattr(throttle, "_LEAST_USAGE_SECONDS", 600)
    system = await serve()
    slots = system.gateway.inner.access.accounts["a"].slots
    await Admin(system, key=key_of("a")).usage()
    waiting = asyncio.create_task(get(system, key_of("a")))
    await eventually(lambda: slots["usage"])
    assert (await get(system, key_of("b"))).status_code == 200 and not waiting.done()
    waiting.cancel()
    await eventually(lambda: not slots["usage"])
