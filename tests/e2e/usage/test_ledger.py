"""The ledger."""

import asyncio
import json
from datetime import UTC, date, datetime, timedelta, timezone
from types import SimpleNamespace

import httpx
import pytest

from prefixgate import Error
from prefixgate.internal.config.tenants import key_digest
from prefixgate.v1 import admin_pb2, admin_pb2_grpc
from prefixgate_gateway.database import upserts
from prefixgate_gateway.grpc_api import admin_requests
from prefixgate_gateway.tenants import meter, throttle
from tests.support.admin import (
    COUNTS,
    Admin,
    client_with,
    refusal,
    seen,
    sign_up,
    succeeds,
    total,
    works,
)
from tests.support.load import ask
from tests.support.system import ADMIN, GREEDY, B, auth, eventually, key_of, tokens

PROMPT = tokens(3 * B + 1, 1)
slow = pytest.mark.slow


@pytest.fixture
def clock(monkeypatch):
    """Sets the time that the meter reads."""
    return lambda now: monkeypatch.setattr(meter, "time", SimpleNamespace(time=now.timestamp))


async def test_a_row_for_each_hour_tenant_key_and_model(serve, tiny_model, clock):
    system = await serve(models={"one": tiny_model, "two": tiny_model}, model_alias=["best=two"])
    admin, late = Admin(system), datetime(2026, 3, 31, 23, 59, 59, tzinfo=UTC)
    tenant = await admin.create_tenant("acme")
    first, second = [
        client_with(system, (await admin.create_key("acme", key_id=name)).secret) for name in "xy"
    ]
    clock(late)
    await ask(first, PROMPT, 2)
    await ask(first, PROMPT, 3)
    await ask(second, PROMPT, 1, model="best")
    await ask(system.client("a"), PROMPT, 4)
    clock(late + timedelta(seconds=1))
    await ask(first, PROMPT, 5)

    march, april = datetime(2026, 3, 31, 23, tzinfo=UTC), datetime(2026, 4, 1, tzinfo=UTC)
    rows = await admin.usage()
    assert [tuple(vars(row).values()) for row in rows] == [
        (march, "a", "", "k1", "one", 1, 49, 0, 4, 0, 0, 0, 0),
        (march, "acme", tenant.id, "x", "one", 2, 98, 48, 5, 0, 0, 0, 0),
        (march, "acme", tenant.id, "y", "two", 1, 49, 0, 1, 0, 0, 0, 0),
        (april, "acme", tenant.id, "x", "one", 1, 49, 48, 5, 0, 0, 0, 0),
    ]
    assert await admin.usage("acme") == rows[1:]
    assert await admin.usage(end=date(2026, 4, 1)) == rows[:3]
    assert await admin.usage(start=date(2026, 4, 1)) == rows[3:]
    cut = late.astimezone(timezone(timedelta(hours=5, minutes=30)))  # Each row is on one side.
    assert await admin.usage(end=cut) + await admin.usage(start=cut) == rows


@slow
async def test_a_tenants_key_reads_its_own_rows_and_changes_nothing(serve):
    system = await serve()
    answer = await ask(system.client("a"), PROMPT)
    full_name, client = await sign_up(system)
    await ask(client, PROMPT, 7)
    own = Admin(system, key=key_of("a"))
    assert total(await own.usage()) == total(await own.usage("a")) == seen(answer)
    for other in ({"tenant": "acme"}, {"tenant": "nobody"}, {"tenant_id": full_name[5:]}):
        assert "PERMISSION_DENIED" in await refusal(own.usage(**other))
    assert "PERMISSION_DENIED" in await refusal(own.create_key("a"))


@slow
async def test_choices_batches_http_warms_and_refusals(serve):
    system = await serve()
    client, admin = system.client(), Admin(system)
    for bad in ({"token_ids": [10**6]}, {"prompt": "x", "model": "none"}):
        await refusal(client.generate(**bad))
    assert await admin.usage() == []
    warms = [await client.warm(token_ids=PROMPT[: n * B]) for n in (2, 3)]
    answers = [
        await client.generate(token_ids=PROMPT, n=3, max_tokens=4, ignore_eos=True),
        await client.generate(prompts=[PROMPT, PROMPT[:20]], max_tokens=2, **GREEDY),
    ]
    async with httpx.AsyncClient(trust_env=False) as http:
        body = {"prompt": PROMPT, "max_tokens": 3}
        headers = {"authorization": f"Bearer {key_of('a')}"}
        reply = await http.post(f"{system.http_url}/v1/completions", json=body, headers=headers)
    usage = reply.json()["usage"]
    answers.append(
        SimpleNamespace(usage=SimpleNamespace(**usage, **usage["prompt_tokens_details"]))
    )
    rows = await admin.usage()
    assert total(rows) == seen(*answers)
    assert [warm.usage.cached_tokens for warm in warms] == [0, 2 * B]
    assert sum(row.warm_tokens for row in rows) == 3 * B


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
async def test_pinned_warms_at_once_are_billed_as_computed_though_some_are_refused(serve):
    tenants = {"a": {"max_cached_tokens_per_worker": 50 * B}}
    system = await serve(workers=2, tenants=tenants, model_free_step_seconds=0.05)
    client = system.client()
    warms = (client.warm(token_ids=tokens(20 * B, seed), pin_seconds=60) for seed in range(6))
    outcomes = await asyncio.gather(*warms, return_exceptions=True)
    computed = sum(worker.engine.stats.computed_tokens for worker in system.workers)
    assert computed > sum(each.warmed_tokens for each in outcomes if not isinstance(each, Error))
    assert sum(row.warm_tokens for row in await Admin(system).usage()) == computed


@slow
async def test_a_stream_is_written_as_it_goes_and_counted_once_however_it_ends(serve, database):
    system = await serve(model_free_step_seconds=0.01)
    admin, client = Admin(system), system.client()
    cancelled, failed = (client.stream(token_ids=PROMPT, max_tokens=1500, **GREEDY) for _ in "12")
    await anext(cancelled), await anext(failed)
    query = "SELECT coalesce(sum(completion_tokens), 0) FROM prefixgate_usage"
    await eventually(lambda: database.execute(query)[0][0] > 100)
    await cancelled.aclose()
    await eventually(lambda: system.gateway.metric("prefixgate_requests_total", code="CANCELLED"))
    await client.purge()
    with pytest.raises(Error, match="ABORTED"):
        async for _ in failed:
            pass
    counters = {name: await system.gateway.metric(f"prefixgate_{name}_total") for name in COUNTS}
    assert total(await admin.usage()) == counters and counters["requests"] == 2


@slow
async def test_a_backlog_goes_in_parts_and_comes_back_in_pages(serve, database, clock, monkeypatch):
    monkeypatch.setattr(upserts, "ROWS_PER_STATEMENT", 2)
    monkeypatch.setattr(admin_requests, "MAX_USAGE_ROWS", 2)
    names = ["a", "a-z", "a0", "b"]
    system = await serve(tenants={name: {} for name in names})
    hours = [datetime(2026, 1, 1, hour, tzinfo=UTC) for hour in range(3)]
    async with database.away():
        for hour in hours:
            clock(hour)
            for name in reversed(names):
                await ask(system.client(name), PROMPT)
    await eventually(lambda: succeeds(Admin(system).usage()))
    rows = [(row.hour, row.tenant, row.requests) for row in await Admin(system).usage()]
    assert rows == [(hour, name, 1) for hour in hours for name in names]
    assert len((await system.admin("GetUsage", page_size=100)).rows) == 2


@slow
async def test_no_key_id_of_the_file_can_block_the_ledger(serve):
    system = await serve()
    ids = ["nul\0", "'; DROP TABLE prefixgate_usage; --", "キー", *("x" * 9000 + n for n in "12")]
    keys = [{"id": each, "sha256": key_digest(f"key-{n}")} for n, each in enumerate(ids)]
    admins = [{"id": "ad\0min", "sha256": key_digest(key_of(ADMIN))}]
    system.tenants_file.write_text(
        json.dumps({"tenants": {"a": {"keys": keys}}, "admin_keys": admins})
    )
    clients = [client_with(system, f"key-{n}") for n in range(len(ids))]
    await eventually(lambda: works(clients[0]))
    for client in clients:
        await ask(client, PROMPT)
    admin = Admin(system)
    written = {row.key_id: row.requests for row in await admin.usage()}
    shortened = [f"{'x' * 239}~{key_digest(each)[:16]}" for each in ids[3:]]
    assert written == dict.fromkeys(["nul\\0", ids[1], "キー", *shortened], 1)
    await admin.create_tenant("acme")
    assert (await admin.changes("acme"))[0].admin_key_id == "ad\\0min"


@slow
async def test_a_tenant_that_has_read_for_too_long_waits_and_nobody_else_does(serve, monkeypatch):
    monkeypatch.setattr(throttle, "_LEAST_USAGE_SECONDS", 60)
    system = await serve()
    greedy = Admin(system, key=key_of("a"))
    await greedy.usage()
    second = admin_pb2_grpc.AdminServiceStub(system.channel()).GetUsage(
        admin_pb2.GetUsageRequest(), metadata=auth("a")
    )
    await eventually(lambda: system.gateway.inner.access.accounts["a"].slots["usage"])
    answer = await ask(system.client("a"), PROMPT)
    assert await Admin(system, key=key_of("b")).usage() == []
    assert total(await Admin(system).usage()) == seen(answer) and not second.done()
    second.cancel()
