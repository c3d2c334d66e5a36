"""A new quota takes three source files and a migration."""

import os
import shutil
import subprocess
import sys

import pytest

from prefixgate.internal.config.quotas import Quota
from tests.support.needs import ROOT

PACKAGES = ("core", "gateway", "cache_service", "worker", "cli")
_USE = """
import sys
from prefixgate import Tenant
from prefixgate.internal.config.tenants import parse
from prefixgate_cli.main import main
from prefixgate_gateway.database.schema import tenants

for command in "add a --max-rooms 7", "list":
    sys.argv = ["prefixgate", "tenant", *command.split(), "--tenants", "t.yaml"]
    try:
        main()
    except SystemExit as end:
        assert not end.code
assert parse(open("t.yaml", "rb").read(), "t").tenants["a"].max_rooms == 7
assert Tenant("a", "", False, None, [], max_rooms=7).max_rooms == 7
assert tenants.c.max_rooms.nullable
"""


def test_only_the_declaration_and_the_proto_list_the_quotas():
    sources = [
        path for folder in (*PACKAGES, "proto", "deploy") for path in (ROOT / folder).rglob("*")
    ]
    texts = {
        path: path.read_text()
        for path in sources
        if path.suffix in (".py", ".proto", ".tpl", ".json", ".yaml") and "_pb2" not in path.name
    }
    most = len(Quota.model_fields) - 1
    listing = [
        p.name for p, text in texts.items() if sum(n in text for n in Quota.model_fields) >= most
    ]
    assert sorted(listing) == ["admin.proto", "quotas.py"]


@pytest.mark.slow
def test_a_declared_quota_reaches_the_file_the_cli_the_client_and_the_schema(tmp_path):
    shutil.copytree(ROOT / "core/prefixgate", tmp_path / "prefixgate")
    declaration = tmp_path / "prefixgate/quotas.py"
    new = (
        '    max_rooms: Annotated[int | None, _LIMIT, _about("rooms", "The most rooms.")] = None\n'
    )
    declaration.write_text(
        declaration.read_text().replace("\n\nclass Quotas", f"{new}\n\nclass Quotas")
    )
    env = os.environ | {"COLUMNS": "200"}
    output = subprocess.check_output([sys.executable, "-c", _USE], cwd=tmp_path, env=env, text=True)
    assert "rooms=7" in output
