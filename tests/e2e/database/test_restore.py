"""A backup is restored under running gateways, with the manual's own commands."""

import asyncio
import os
import re
import subprocess
from datetime import UTC, datetime, timedelta

import pytest
from structlog.testing import capture_logs

from prefixgate_gateway.database import directory, tenant_writes
from prefixgate_gateway.database.connection import DatabaseUnavailable
from tests.support.admin import Admin, client_with, fails, refusal, sign_up, works
from tests.support.databases import Sqlite
from tests.support.needs import ROOT, program
from tests.support.system import eventually

NO_WORKERS = {"workers": 0, "cache_services": 0}

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def poll_often(monkeypatch):
    monkeypatch.setattr(directory, "POLL_SECONDS", 0.1)


@pytest.fixture
def sqlite(tmp_path):
    """Where the manual has it."""
    (tmp_path / "state").mkdir()
    return Sqlite(tmp_path / "state/prefixgate.db")


@pytest.fixture
def manual(database, tmp_path):
    """Runs the command that docs/running.md marks with the comment `action`."""
    programs = ["sqlite3"] if isinstance(database, Sqlite) else ["pg_dump", "pg_restore"]
    page = (ROOT / "docs/running.md").read_text()
    env = os.environ | {"PREFIXGATE_DATABASE_URL": database.url}

    async def run(action, *, succeeds=True):
        pattern = rf"^(?:{'|'.join(programs)}) .*# {action}$"
        [command] = re.findall(pattern, page, re.MULTILINE)
        program(command.split()[0])
        for _ in range(3):  # The manual says to repeat a restore that meets a deadlock.
            result = await asyncio.to_thread(
                subprocess.run, ["sh", "-c", command], cwd=tmp_path, env=env, capture_output=True
            )
            if b"deadlock detected" not in result.stderr:
                break
        assert (result.returncode == 0) == succeeds, result.stderr

    return run


def written_back(lines):
    found = (line for line in lines if line["event"] == "change written back")
    return sorted((line["tenant"], line["action"]) for line in found)


async def test_revocations_deletions_and_suspensions_are_written_back_once(serve, manual):
    system = await serve(gateways=2, **NO_WORKERS)
    admin, keys = Admin(system), {}
    for name in ("revoked", "deleted", "suspended", "resumed", "expired"):
        await admin.create_tenant(name)
        soon = datetime.now(UTC) + timedelta(seconds=2) if name == "expired" else None
        keys[name] = await admin.create_key(name, expires_at=soon)
    keys["kept"] = await admin.create_key("revoked")
    await manual("restore", succeeds=False)  # There is no such file yet, and nothing is lost.
    await manual("back up")

    await admin.revoke_key("revoked", keys["revoked"].id)
    await admin.delete_tenant("deleted")
    for name, suspended in ("suspended", True), ("resumed", True), ("resumed", False):
        await admin.update_tenant(name, suspended=suspended)
    _, newer = await sign_up(system, "newer")
    await system.gateway.stop()
    await system.gateway.start()  # It now knows only what it has read at its start.
    await eventually(lambda: fails(client_with(system, keys["expired"].secret)))

    with capture_logs() as lines:
        await manual("restore")
        await eventually(lambda: len(written_back(lines)) >= 3)
        await eventually(lambda: fails(newer))
        await system.add("gateways")  # It knows only what the restored database says.
    assert written_back(lines) == [
        ("deleted", "DeleteTenant"),
        ("revoked", "RevokeKey"),
        ("suspended", "UpdateTenant"),
    ]
    for gateway in range(3):
        await Admin(system, gateway).list_tenants()  # It reads the database first.
        working = [
            n for n, k in keys.items() if await works(client_with(system, k.secret, gateway))
        ]
        assert working == ["resumed", "kept"]
    last = (await Admin(system).changes("revoked"))[-1]
    assert last.details == {"key_id": keys["revoked"].id, "written_back": True}

    await Admin(system).update_tenant("suspended", suspended=False)
    for gateway in range(3):
        assert not (await Admin(system, gateway).get_tenant("suspended")).suspended


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
class TestOnOneDatabase:
    async def test_a_gateway_that_started_later_refuses_them_even_before_it_can_write(
        self, serve, manual, monkeypatch
    ):
        system = await serve(**NO_WORKERS)
        names = ("revoked", "deleted", "suspended")
        admin, clients = Admin(system), [(await sign_up(system, name))[1] for name in names]
        await manual("back up")
        await admin.revoke_key("revoked", (await admin.get_tenant("revoked")).keys[0].id)
        await admin.delete_tenant("deleted")
        await admin.update_tenant("suspended", suspended=True)
        await system.gateway.stop()
        await system.gateway.start()

        def refuse(*_):
            raise DatabaseUnavailable

        with capture_logs() as lines:
            with monkeypatch.context() as patch:
                patch.setattr(tenant_writes.TenantWriter, "write_back", refuse)
                await manual("restore")
                await eventually(lambda: any(e["event"] == "database replaced" for e in lines))
                causes = [(await refusal(each.models())).partition(":")[0] for each in clients]
                assert causes == ["UNAUTHENTICATED", "UNAUTHENTICATED", "PERMISSION_DENIED"]
            await eventually(lambda: len(written_back(lines)) == 3)

    async def test_a_late_gateway_does_not_undo_what_was_done_after_the_restore(
        self, serve, manual, monkeypatch
    ):
        monkeypatch.setattr(directory, "POLL_SECONDS", 3600)
        system = await serve(gateways=2, **NO_WORKERS)
        prompt, late = Admin(system, 0), Admin(system, 1)
        await prompt.create_tenant("acme")
        await manual("back up")
        await late.revoke_key("acme", (await late.create_key("acme", key_id="main")).id)
        await late.update_tenant("acme", suspended=True)
        await prompt.list_tenants()
        await manual("restore")

        assert (await prompt.get_tenant("acme")).suspended
        await prompt.update_tenant("acme", suspended=False)
        key = await prompt.create_key("acme", key_id="main")
        await late.create_tenant("globex")
        await late.create_tenant("initech")  # Any write-back would come before this change.
        for gateway in range(2):
            await Admin(system, gateway).list_tenants()
            assert await works(client_with(system, key.secret, gateway))

    async def test_a_tenant_newer_than_the_backup_still_awaits_its_erasure(self, serve, manual):
        system = await serve(**NO_WORKERS)
        await manual("back up")
        made = await Admin(system).create_tenant("acme")
        assert not (await Admin(system).delete_tenant("acme")).erased
        with capture_logs() as lines:
            await manual("restore")
            await eventually(lambda: written_back(lines))
        await system.gateway.stop()
        await system.gateway.start()
        [pending] = (await system.admin("ListTenants")).pending_erasures
        assert (pending.tenant, pending.tenant_id) == ("acme", made.id)
