"""`prefixgate tenant` through the API, and `prefixgate usage`."""

import csv
import json
import re

import pytest

from prefixgate.internal.config.tenants import TenantsFile
from prefixgate_cli.tenants import editor
from tests.support.admin import Admin, client_with, fails, works
from tests.support.cli import run, run_against
from tests.support.load import ask
from tests.support.system import ADMIN, B, eventually, key_of, tokens

pytestmark = pytest.mark.slow


@pytest.fixture
def database(sqlite):
    return sqlite


async def test_a_tenants_life_through_the_api(serve, tmp_path):
    system = await serve()

    async def tenant(*arguments, status=0):
        result = await run_against(system, key_of(ADMIN), "tenant", *arguments)
        assert result.returncode == status, result.stderr
        return result.stderr if status else result.stdout.strip()

    quotas = "--weight", 2, "--max-concurrent-requests-per-gateway", "none"
    first = client_with(system, await tenant("add", "acme", *quotas, "--expires", "2999-01-31"))
    assert await works(first)
    assert "there is already a tenant acme" in await tenant("add", "acme", *quotas, status=1)
    await tenant("set", "acme", "--idle-ttl-seconds", 60)
    await tenant("suspend", "acme")
    assert await fails(first)
    made = await Admin(system).get_tenant("acme")
    listed = [line.split() for line in (await tenant("list")).splitlines()]
    assert ["acme", made.id, "database", "suspended"] in listed
    assert ["acme", "weight=2", "idle-TTL=60s", "concurrent/gateway=none"] in listed
    assert ["acme", made.keys[0].id] in listed
    shown = await tenant("show", "acme")
    assert "2999-01-31 00:00" in shown and re.search(
        r'k1 +UpdateTenant +{"suspended": true}', shown
    )
    await tenant("resume", "acme")

    second = client_with(system, await tenant("rotate", "acme", "--keep-old"))
    assert await works(first) and await works(second)
    await tenant("revoke", "acme", made.keys[0].id)
    third = client_with(system, await tenant("rotate", "acme"))
    assert [await works(each) for each in (first, second, third)] == [False, False, True]
    await tenant("remove", "acme")
    assert await fails(third)

    await tenant("add", "filed", "--tenants", tmp_path / "t.yaml", "--weight", 3)
    assert TenantsFile(tmp_path / "t.yaml").current.tenants["filed"].weight == 3
    exported = {"PREFIXGATE_TENANTS": str(tmp_path / "t.yaml")}
    for name, flags in ("by-variables", ()), ("by-flag", ("--address", system.gateway.address)):
        await run_against(system, key_of(ADMIN), "tenant", "add", name, *flags, **exported)
    assert [*TenantsFile(tmp_path / "t.yaml").current.tenants] == ["filed", "by-variables"]
    assert [each.name for each in await Admin(system).list_tenants()] == ["a", "b", "by-flag"]


async def test_a_removal_with_a_worker_down_fails_and_status_lists_it_until_it_is_erased(serve):
    system = await serve()
    admin, [worker] = Admin(system), system.workers
    await admin.create_tenant("acme")
    filed = client_with(system, editor.add_tenant(system.tenants_file, "filed"))
    await eventually(lambda: works(filed))
    ids = {name: (await admin.get_tenant(name)).id for name in ("acme", "filed")}
    await worker.stop()
    await system.serving(0)

    async def command(*arguments):
        return await run_against(system, key_of(ADMIN), *arguments)

    async def pending():
        return (await system.admin("ListTenants")).pending_erasures

    async def both_have_failed():
        return sum(worker.address in each.problem for each in await pending()) == 2

    async def none_is_pending():
        return not await pending()

    editor.remove_tenant(system.tenants_file, "filed")
    removal = await command("tenant", "remove", "acme")
    assert removal.returncode == 1 and worker.address in removal.stderr
    assert "acme is deleted, but its cache is not erased yet" in removal.stderr
    await eventually(both_have_failed)
    assert await system.gateway.metric("prefixgate_pending_erasures") == 2
    table = (await command("status")).stdout.partition("Pending erasures")[2]
    assert all(re.search(f"{name} +{ids[name]} +\\S", table) for name in ids)
    listed = json.loads((await command("status", "--json")).stdout)["pending_erasures"]
    assert {each["tenant"]: each["tenant_id"] for each in listed} == ids

    await worker.start()
    await eventually(none_is_pending, 30)
    heir = await admin.create_tenant("acme")
    assert (await command("tenant", "remove", "acme", "--tenant-id", ids["acme"])).returncode == 0
    assert await admin.get_tenant("acme") == heir


async def test_usage_as_a_table_as_csv_and_as_json(serve):
    model = '=HYPERLINK("x", "a,b")'
    system = await serve(model_name=model, tenants={"a": {}, "007": {}})
    key = await Admin(system).create_key((await Admin(system).create_tenant("b")).name, key_id="@x")
    for client in system.client("007"), client_with(system, key.secret):
        await ask(client, tokens(2 * B + 1, 1), 5)

    async def usage(*arguments, key=None):
        return (await run_against(system, key or key_of(ADMIN), "usage", *arguments)).stdout

    rows = json.loads(await usage("--json"))
    assert [(r["tenant"], r["key_id"], r["model"]) for r in rows] == [
        ("007", "k1", model),
        ("b", "@x", model),
    ]
    header, *lines = (await usage("--csv")).splitlines()
    assert header.split(",") == [*rows[0]]
    assert [*csv.reader(lines, quoting=csv.QUOTE_NONNUMERIC)] == [
        [rows[0]["hour"], "007", "", "k1", f"'{model}", 1, 33, 0, 5, 0, 0, 0, 0],
        [rows[1]["hour"], "b", rows[1]["tenant_id"], "'@x", f"'{model}", 1, 33, 0, 5, 0, 0, 0, 0],
    ]
    assert (await usage()).split()[-5:] == ["total", "2", "66", "0.0%", "10"]
    assert json.loads(await usage("--json", key=key.secret)) == rows[1:]
    assert (
        json.loads(await usage("--json", "--tenant", "007", "--since", rows[0]["hour"])) == rows[:1]
    )
    assert json.loads(await usage("--json", "--until", rows[0]["hour"])) == []
    assert await usage("--csv", key="unknown") == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tenant list", "--tenants (or PREFIXGATE_TENANTS) is required, or else --address"),
        ("tenant list --address 127.0.0.1:1", "--address needs an admin key in --api-key"),
        ("tenant add x --tenants t --expires 2999-01-01", "--expires needs --address"),
        ("tenant add x --tenants t --weight 1,5", "--weight: must be a valid number"),
        ("tenant add x --tenants t --weight none", "--weight: must be a valid number"),
        ("tenant set x --tenants t", "give at least one quota"),
        ("tenant suspend x --tenants t", "cannot be suspended"),
        ("usage --api-key k --since 01/02/2026", "--since: must be like 2026-12-01"),
        ("usage --api-key k --since 2026-12-01 --until 2026-12-01", "--since must be before"),
        ("usage --api-key k --by week", "--by: must be one or more of month, day"),
        ("usage --api-key k --csv --json", "not both"),
        ("usage --api-key k --tenant=", "--tenant: String should have at least 1"),
    ],
)
def test_a_slip_is_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    result = run(*arguments.split())
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr
    assert not [*tmp_path.iterdir()]
