"""Tenants and keys through the API."""

import asyncio
from datetime import UTC, datetime, timedelta

import grpc
import httpx
import pytest
from structlog.testing import capture_logs

from prefixgate import Quotas
from prefixgate.internal.config.quotas import Quota
from prefixgate.internal.config.tenants import key_digest
from prefixgate.v1 import admin_pb2
from prefixgate_gateway.database import directory, tenant_writes
from tests.support.admin import Admin, client_with, fails, refusal, sign_up, works
from tests.support.system import (
    ADMIN,
    B,
    cached,
    eventually,
    key_of,
    reaches,
    tokens,
    write_tenants,
)

PROMPT = tokens(3 * B + 1, 1)
slow = pytest.mark.slow


def test_every_form_of_the_quotas_has_the_same_fields():
    in_proto = [field.name for field in admin_pb2.Quotas.DESCRIPTOR.fields]
    assert [*Quota.model_fields] == [*Quotas.__annotations__] == in_proto


async def test_a_key_works_at_once_and_outlives_a_restart_of_everything(
    serve, database, monkeypatch
):
    monkeypatch.setattr(directory, "POLL_SECONDS", 3600)  # So no poll can be what makes it work.
    system = await serve()
    admin = Admin(system)
    made = await admin.create_tenant("acme", weight=2, max_concurrent_requests_per_gateway=None)
    key, revoked = await admin.create_key("acme"), await admin.create_key("acme")
    client = client_with(system, key.secret)
    assert [await cached(client, PROMPT) for _ in range(2)] == [0, 3 * B]
    assert await cached(client_with(system, revoked.secret), PROMPT) == 3 * B
    assert await cached(system.client("a"), PROMPT) == 0
    await admin.revoke_key("acme", revoked.id)
    assert await fails(client_with(system, revoked.secret))
    before = await admin.get_tenant("acme")
    await system.stop()

    system = await serve()
    assert await Admin(system).get_tenant("acme") == before
    assert (before.id, before.weight, [k.id for k in before.keys]) == (made.id, 2, [key.id])
    assert before.max_concurrent_requests_per_gateway is None
    assert abs(before.created_at - datetime.now(UTC)) < timedelta(minutes=5)
    assert await cached(client_with(system, key.secret), PROMPT) == 0
    assert await fails(client_with(system, revoked.secret))
    stored = database.dump()
    assert key_digest(key.secret) in stored
    assert key.secret not in stored + repr(key)


@slow
async def test_a_retried_create_is_safe_and_another_sign_up_is_not_a_retry(serve):
    system = await serve(gateways=2)
    admins = [Admin(system, n % 2) for n in range(8)]
    made = await asyncio.gather(*(a.create_tenant("acme", request_id="order 7") for a in admins))
    assert len({tenant.id for tenant in made}) == 1
    admin, key = admins[0], await admins[0].create_key("acme", key_id="first")
    retried = await admin.create_tenant("acme", request_id="order 7")
    assert [k.id for k in retried.keys] == ["first"]
    for other in ({"request_id": "order 8"}, {}):
        assert "ALREADY_EXISTS" in await refusal(admin.create_tenant("acme", **other))
    assert "ALREADY_EXISTS" in await refusal(admin.create_key("acme", key_id="first"))
    assert await works(client_with(system, key.secret))
    assert [c.action for c in await admin.changes("acme")] == ["CreateTenant", "CreateKey"]


@slow
async def test_each_change_is_recorded_with_its_admin_key_and_no_secret_is_logged(serve):
    admin = Admin(await serve())
    with capture_logs() as lines:
        await admin.create_tenant("acme")
        key = await admin.create_key("acme")
        for _ in range(2):  # The second changes nothing.
            await admin.update_tenant("acme", weight=3, suspended=True, idle_ttl_seconds=None)
            await admin.revoke_key("acme", key.id)
        problem = await refusal(admin.revoke_key("acme", key.secret))
    changes = await admin.changes("acme")
    assert [(c.action, c.details) for c in changes[1:]] == [
        ("CreateKey", {"key_id": key.id, "expires_at": None}),
        ("UpdateTenant", {"weight": 3, "idle_ttl_seconds": None, "suspended": True}),
        ("RevokeKey", {"key_id": key.id}),
    ]
    admin_key = "k1", key_digest(key_of(ADMIN))
    assert {(c.admin_key_id, c.admin_key_sha256) for c in changes} == {admin_key}
    assert problem.startswith("NOT_FOUND") and key.secret not in problem + str(lines)
    logged = [line["action"] for line in lines if line["event"] == "tenant changed"]
    assert logged == [c.action for c in changes]


async def test_a_suspended_tenant_is_refused_everywhere_and_keeps_its_cache(serve):
    system = await serve(gateways=2)
    admin = Admin(system)
    await admin.create_tenant("acme", weight=2)
    key = await admin.create_key("acme")
    here, there = (client_with(system, key.secret, n) for n in range(2))
    await cached(here, PROMPT)
    await eventually(lambda: works(there))
    assert (await admin.update_tenant("acme", suspended=True)).weight == 2
    assert await refusal(here.generate("hi")) == "PERMISSION_DENIED: the tenant is suspended"
    await eventually(lambda: fails(there))
    async with httpx.AsyncClient(trust_env=False) as http:
        headers = {"authorization": f"Bearer {key.secret}"}
        assert (await http.get(f"{system.http_url}/v1/models", headers=headers)).status_code == 403
    await admin.update_tenant("acme", suspended=False)
    assert await cached(here, PROMPT) == 3 * B


@slow
async def test_a_key_stops_at_its_expiry_even_while_the_database_is_away(serve, database):
    system = await serve()
    admin, soon = Admin(system), datetime.now(UTC) + timedelta(seconds=3)
    await admin.create_tenant("acme")
    key = await admin.create_key("acme", expires_at=soon.astimezone())
    client = client_with(system, key.secret)
    assert key.expires_at == soon and await works(client)
    never = await admin.create_key("acme", expires_at=datetime.max.replace(tzinfo=UTC))
    assert (await admin.get_tenant("acme")).keys[1].expires_at == never.expires_at
    assert await works(client_with(system, never.secret))
    async with database.away():
        await eventually(lambda: fails(client))
        assert datetime.now(UTC) >= soon
        assert await refusal(client.models()) == "UNAUTHENTICATED: the API key has expired"


@slow
async def test_quotas_reach_the_gateway_the_worker_and_a_worker_that_restarts(serve):
    system = await serve()
    admin = Admin(system)
    _, client = await sign_up(system, reserved_tokens_per_worker=5 * B)
    await cached(client, PROMPT)
    assert (await client.cache_status()).tenant == "acme"
    assert (await client.cache_status()).reserved_tokens == 5 * B
    await reaches(system.workers[0], 3 * B, "prefixgate_tenant_held_tokens", tenant="acme")
    assert await system.workers[0].metric("prefixgate_tenant_share_tokens", tenant="acme") > 5 * B
    assert await system.gateway.metric("prefixgate_prompt_tokens_total", tenant="acme") == 3 * B + 1

    await admin.update_tenant("acme", reserved_tokens_per_worker=0, max_cached_tokens_per_worker=0)
    await reaches(system.workers[0], 0, "prefixgate_tenant_held_tokens", tenant="acme")
    await system.workers[0].stop()
    await system.serving(0)
    await system.workers[0].start()
    await system.serving(1)
    assert [await cached(client, PROMPT) for _ in range(2)] == [0, 0]

    await admin.update_tenant("acme", tokens_per_minute_per_gateway=1)
    await cached(client, PROMPT)
    assert "over tokens_per_minute" in await refusal(cached(client, PROMPT))


@slow
async def test_pages_hold_each_tenant_once_and_no_page_size_means_all(serve):
    system = await serve()
    admin, names = Admin(system), ["a", "a-1", "a0", "b", "c", "c-"]
    for name in set(names) - {"a", "b"}:
        await admin.create_tenant(name)
    whole = await system.admin("ListTenants")
    assert ([t.tenant for t in whole.tenants], whole.next_page_token) == (names, "")
    assert not whole.descriptions
    first = await system.admin("ListTenants", page_size=2)
    await admin.delete_tenant("a-1")  # The one that the token names.
    rest = await system.admin("ListTenants", page_size=4, page_token=first.next_page_token)
    assert [t.tenant for t in (*first.tenants, *rest.tenants)] == names
    assert not rest.next_page_token
    listed = [(t.name, bool(t.id)) for t in await admin.list_tenants(page_size=1)]
    assert listed == [("a", False), ("a0", True), ("b", False), ("c", True), ("c-", True)]


@slow
async def test_a_name_in_both_is_an_error_that_takes_nobodys_access_away(serve):
    system = await serve()
    admin = Admin(system)
    assert await refusal(admin.create_tenant("a")) == (
        "ALREADY_EXISTS: tenant a is in the tenants file; change it there"
    )
    for call in (
        admin.update_tenant("a", weight=2),
        admin.delete_tenant("a"),
        admin.create_key("a"),
    ):
        assert "FAILED_PRECONDITION: tenant a is in the tenants file" in await refusal(call)
    _, of_database = await sign_up(system)
    await cached(of_database, PROMPT)

    with capture_logs() as lines:
        write_tenants(system.tenants_file, {"a": {}, "acme": {}})
        await reaches(system.gateway, 1, "prefixgate_tenant_name_clashes")
    assert [line["tenant"] for line in lines if line["event"] == "tenant name clash"] == ["acme"]
    await system.gateway.stop()
    await system.gateway.start()
    await system.serving(1)
    await eventually(lambda: works(of_database))
    assert await cached(system.client("acme"), PROMPT) == 0
    own = await Admin(system, key=key_of("acme")).usage()
    assert [(row.tenant_id, row.requests) for row in own] == [("", 1)]

    write_tenants(system.tenants_file, {"a": {}})
    await reaches(system.gateway, 0, "prefixgate_tenant_name_clashes")
    await eventually(lambda: "acme" not in system.outbox.holders())
    assert await cached(of_database, PROMPT) == 3 * B
    purged = await system.admin("PurgeTenantCache", tenant="acme")
    assert (purged.purged_tokens, await cached(of_database, PROMPT)) == (3 * B, 0)

    write_tenants(system.tenants_file, {"acme": {}})
    await reaches(system.gateway, 1, "prefixgate_tenant_name_clashes")
    tenant_id = (await admin.get_tenant("acme")).id
    for _ in range(2):
        assert (await admin.delete_tenant("acme", tenant_id=tenant_id)).erased
    assert await works(system.client("acme")) and await fails(of_database)


async def test_bad_input_names_its_cause_and_changes_nothing(serve, monkeypatch):
    system = await serve(workers=0, cache_services=0)
    admin = Admin(system)
    await admin.create_tenant("acme", reserved_tokens_per_worker=100)
    monkeypatch.setattr(tenant_writes, "MAX_KEYS", 1)
    await admin.create_key("acme")
    before, past = await admin.list_tenants(), datetime(2020, 1, 1, tzinfo=UTC)
    for call, expected in [
        (admin.create_tenant("Acme"), "INVALID_ARGUMENT: name must be 1 to 63 lower-case"),
        (admin.create_tenant("acme.t0123456789abcdef"), "INVALID_ARGUMENT: name must"),
        (admin.create_tenant("x\n"), "INVALID_ARGUMENT: name must"),
        (admin.create_tenant("x", weight=0), "weight must be greater than or equal to 0.001"),
        (admin.create_tenant("x", weight=float("nan")), "weight must be a finite number"),
        (admin.create_tenant("x", weight=None), "the quotas that can be unlimited are max_cached"),
        (admin.create_tenant("x", reserved_tokens_per_worker=-1), "reserved_tokens_per_worker"),
        (admin.create_tenant("x", request_id="\0"), "request_id must be at most 128 printable"),
        (admin.update_tenant("acme", max_cached_tokens_per_worker=99), "is below reserved"),
        (admin.update_tenant("x", weight=2), "NOT_FOUND: there is no tenant x"),
        (admin.get_tenant("x"), "NOT_FOUND: there is no tenant x"),
        (admin.delete_tenant("x"), "NOT_FOUND: there is no tenant x"),
        (admin.delete_tenant("acme", tenant_id="t" + "0" * 16), "no tenant acme with that id"),
        (admin.delete_tenant("acme", tenant_id="7"), "id must be a tenant's id"),
        (admin.create_key("acme", expires_at=past), "the expiry is in the past"),
        (admin.create_key("acme", key_id="k" * 129), "key_id must be at most 128"),
        (admin.create_key("acme"), "has 1 keys, expired ones included; revoke some"),
        (admin.usage(start=past, end=past), "the start must be before the end"),
    ]:
        assert expected in await refusal(call)
    for method, fields in [
        ("ListTenants", {"page_token": "%"}),
        *(("GetUsage", {"page_token": token}) for token in ("%", "é", "W10=", "WzFd", "e30=")),
        ("GetUsage", {"start_time": {"seconds": 2**60}}),
        (
            "CreateTenant",
            {"name": "x", "quotas": {"idle_ttl_seconds": 1}, "unlimited": ["idle_ttl_seconds"]},
        ),
    ]:
        with pytest.raises(grpc.aio.AioRpcError) as caught:
            await system.admin(method, **fields)
        assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    with pytest.raises(TypeError, match="wieght is not a quota; they are weight,"):
        await admin.create_tenant("x", wieght=2)
    with pytest.raises(ValueError, match="start has no time zone"):
        await admin.usage(start=datetime(2026, 1, 1))
    for call in admin.usage(tenant=""), admin.delete_tenant("acme", tenant_id=""):
        with pytest.raises(ValueError, match="must not be empty"):
            await call
    with pytest.raises(TypeError, match="request_id must be a str"):
        await admin.create_tenant("x", request_id=1042)
    assert await admin.list_tenants() == before


async def test_without_a_database_the_file_can_be_read_and_a_change_says_what_is_missing(start):
    admin = Admin(await start(workers=0, cache_services=0, tenants={"a": {"weight": 3}}))
    [tenant] = await admin.list_tenants()
    assert (tenant.name, tenant.id, tenant.weight, tenant.keys[0].id) == ("a", "", 3, "k1")
    assert await admin.get_tenant("a") == tenant
    for call in (admin.create_tenant("acme"), admin.usage()):
        assert "FAILED_PRECONDITION: this gateway has no database" in await refusal(call)
