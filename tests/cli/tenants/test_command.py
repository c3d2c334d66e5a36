import json
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.tenants import TenantsFile, key_digest
from prefixgate_cli.tenants import editor
from tests.support.cli import run, run_process
from tests.support.needs import ROOT

A, B, C = (digit * 64 for digit in "abc")
BLOCK = f"""\
# top
tenants:
    # about one
    one:
        keys:
        -   id: k1
            sha256: {A}
        # below the keys
        weight: 2   # beside the weight

    # about two
    two:
        keys: [{{id: k1, sha256: {B}}}, {{id: old, sha256: {C}}}]  # beside the keys

# about admins
admin_keys: []  # none yet
public_prefixes:
  - name: p
    messages:
      - role: system
        content: |
          text
# bottom"""
LAYOUTS = {
    "block": BLOCK,
    "windows": "\ufeff" + BLOCK.replace("\n", "\r\n"),
    "json": json.dumps(
        {"tenants": {n: {"keys": [{"id": "k1", "sha256": d}]} for n, d in [("one", A), ("two", B)]}}
    ),
    "anchors": "tenants:\n  two: &base\n    keys: []\n    weight: 3\n"
    f"  one:\n    keys: [{{id: k1, sha256: {A}}}]\n    <<: *base\n",
}


def load(path):
    return TenantsFile(path).current


def comments(path):
    return [line.partition("#")[2] for line in path.read_text().splitlines() if "#" in line]


def test_adding_a_tenant_to_the_first_released_format_gives_no_other_an_id(tmp_path):
    released, path = ROOT / "tests/core/config/released/tenants-1.yaml", tmp_path / "tenants.yaml"
    path.write_bytes(released.read_bytes())
    editor.add_tenant(path, "initech")
    added = load(path).tenants["initech"]
    assert [*load(path).by_full_name()] == ["acme", "globex", f"initech.{added.id}"]
    editor.remove_tenant(path, "initech")
    assert path.read_bytes() == released.read_bytes()


def test_the_commands_from_an_empty_folder(tmp_path):
    path = tmp_path / "new/tenants.yaml"
    added = run("tenant", "add", "acme", "--tenants", path)
    [key] = added.stdout.splitlines()
    assert load(path).tenants["acme"].keys[0].sha256 == key_digest(key)
    assert key not in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600

    where = {"PREFIXGATE_TENANTS": str(path)}
    admin = run("admin-key", "add", **where).stdout.strip()
    new = run("tenant", "rotate", "acme", "--keep-old", **where).stdout.strip()
    tenant_id = load(path).tenants["acme"].id
    listed = run("tenant", "list", **where).stdout
    assert "acme    k1\nacme    k2\n" in listed and tenant_id in listed
    run("tenant", "revoke", "acme", "k1", **where)
    assert [k.sha256 for k in load(path).tenants["acme"].keys] == [key_digest(new)]
    assert [k.sha256 for k in load(path).admin_keys] == [key_digest(admin)]
    run("tenant", "remove", "acme", "--tenant-id", tenant_id, **where)
    run("admin-key", "remove", "k1", **where)
    assert (load(path).tenants, load(path).admin_keys) == ({}, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "one"], "already has the tenant one"),
        (["add", "Not/A Name"], "NAME: must be 1 to 63"),
        (["remove", "three"], "has no tenant three"),
        (["remove", "one", "--tenant-id", f"f{0:016}"], "has no tenant one with that id"),
        (["revoke", "two", "k9"], "the ids are: k1, old"),
    ],
)
def test_a_refused_edit_says_why_and_changes_nothing(tmp_path, arguments, message):
    (path := tmp_path / "t.yaml").write_text(BLOCK)
    result = run("tenant", *arguments, "--tenants", path)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr and "Traceback" not in result.stderr
    assert path.read_text() == BLOCK


@pytest.mark.parametrize("layout", LAYOUTS)
def test_edits_keep_the_comments_and_the_other_fields(tmp_path, layout):
    (path := tmp_path / "t.yaml").write_bytes(LAYOUTS[layout].encode())
    before, kept = load(path), comments(path)
    keys = {name: editor.add_tenant(path, name) for name in ("three", "007", "no")}
    keys |= {name: editor.rotate_key(path, name, keep_old=False) for name in ("one", "two")}
    admin_key = editor.add_admin_key(path)
    editor.remove_tenant(path, "three")
    del keys["three"]

    after = load(path)
    assert {n: [k.sha256 for k in t.keys] for n, t in after.tenants.items()} == {
        name: [key_digest(key)] for name, key in keys.items()
    }
    assert after.admin_keys[0].sha256 == key_digest(admin_key)
    assert after.tenants["one"].weight == before.tenants["one"].weight
    assert after.public_prefixes == before.public_prefixes
    assert comments(path) == kept
    assert list(tmp_path.iterdir()) == [path]


def test_removing_a_tenant_keeps_its_neighbours_comments(tmp_path):
    (path := tmp_path / "t.yaml").write_text(BLOCK)
    editor.remove_tenant(path, "one")
    assert "    # about two\n    two:" in path.read_text()
    editor.remove_tenant(path, "two")
    assert "# about admins\nadmin_keys" in path.read_text()
    editor.add_tenant(path, "again")
    assert list(load(path).tenants) == ["again"]


def test_an_edit_that_would_change_another_tenant_is_refused(tmp_path):
    (path := tmp_path / "t.yaml").write_text(LAYOUTS["anchors"])
    with pytest.raises(ConfigError, match="is unchanged"):
        editor.remove_tenant(path, "two")
    assert path.read_text() == LAYOUTS["anchors"]


def test_edits_made_at_once_are_all_kept_and_a_symlink_stays(tmp_path):
    (link := tmp_path / "link.yaml").symlink_to(tmp_path / "t.yaml")
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda n: editor.add_tenant(link, f"t{n}"), range(16)))
    assert len(load(link).tenants) == 16
    assert link.is_symlink()


def test_a_name_prints_in_an_ascii_locale(tmp_path):
    (path := tmp_path / "t.yaml").write_text(BLOCK.replace("name: p", "name: café"))
    assert (
        "caf\\xe9"
        in run_process("tenant", "list", "--tenants", path, PYTHONIOENCODING="ascii").stdout
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_quotas_are_set_in_place(tmp_path, layout):
    (path := tmp_path / "t.yaml").write_text(LAYOUTS[layout], newline="")
    before, said = load(path), comments(path)
    quotas = {"weight": 0.5, "idle_ttl_seconds": 60.0, "max_concurrent_requests_per_gateway": None}
    editor.set_quotas(path, "one", quotas)
    editor.set_quotas(path, "one", {"idle_ttl_seconds": 1e-05})
    editor.add_tenant(path, "three", {"tokens_per_minute_per_gateway": 10**6})
    after = load(path).tenants
    expected = before.tenants["one"].model_copy(update=quotas | {"idle_ttl_seconds": 1e-05})
    assert (after["one"], after["two"]) == (expected, before.tenants["two"])
    assert after["three"].tokens_per_minute_per_gateway == 10**6 and comments(path) == said


def test_a_blank_quota_is_filled_and_a_ceiling_below_the_reservation_is_refused(tmp_path):
    text = "tenants:\n  a:\n    max_cached_tokens_per_worker:  # for now\n    keys: []\n"
    (path := tmp_path / "t.yaml").write_text(text)
    editor.set_quotas(path, "a", {"max_cached_tokens_per_worker": 5})
    with pytest.raises(ConfigError, match="is below reserved_tokens_per_worker"):
        editor.set_quotas(path, "a", {"reserved_tokens_per_worker": 6})
    assert path.read_text() == text.replace(":  #", ": 5  #")


def test_services_of_another_user_can_still_read_the_file_after_a_revocation(tmp_path):
    path = tmp_path / "tenants.yaml"
    run("tenant", "add", "acme", "--tenants", path)
    path.chmod(0o640)
    before = load(path).tenants["acme"].keys
    run("tenant", "rotate", "acme", "--tenants", path)
    assert load(path).tenants["acme"].keys != before
    assert stat.S_IMODE(path.stat().st_mode) == 0o640


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_first_tenant_is_added_to_a_file_of_comments_from_windows(tmp_path, encoding):
    (path := tmp_path / "tenants.yaml").write_bytes("# Our tenants\r\n".encode(encoding))
    assert run("tenant", "add", "acme", "--tenants", path).returncode == 0
    assert path.read_text().startswith("# Our tenants\ntenants:\n  acme:\n")
