"""A tenants file in the chart's values: the hook judges it, and the pods get it unchanged."""

import json

import pytest

from tests.deploy.chart import Failed, decoded, load_yaml, render
from tests.deploy.hook import check
from tests.support.needs import ROOT

pytestmark = pytest.mark.slow

RELEASED = [path.read_text() for path in sorted(ROOT.glob("tests/core/config/released/*.yaml"))]
DATABASE = ("--set", "database.url=postgresql://llm@db.test/llm")
DIGEST = "ab" * 32
KEY = f"{{id: k1, sha256: {DIGEST}}}"
LOOK_TYPED = "007 7 no off on y null true 1e3 1e30 0x1f 0b1 2024-01-01 99999999999999999999"


def named(*names):
    return "tenants:\n" + "".join(f"  {name}: {{keys: []}}\n" for name in names)


def quota(text):
    return f"tenants:\n  a: {{keys: [], {text}}}\n"


def prefixes(*texts):
    return f"tenants:\npublic_prefixes: [{', '.join(texts)}]"


def saying(content):
    return f"{{name: p, messages: [{{role: system, content: {content}}}]}}"


GOOD = [
    *RELEASED,
    "\ufeff" + RELEASED[0].replace("\n", "\r\n"),
    "%YAML 1.2\n---\n" + RELEASED[0] + "...\n",
    json.dumps(load_yaml(RELEASED[0].replace("poliment", "😀")), separators=(",", ":")),
    json.dumps(load_yaml(RELEASED[0]), indent="\t"),
    named(*LOOK_TYPED.split()),
    "tenants:\nadmin_keys: ~\npublic_prefixes: null # none",
    f"tenants:\nadmin_keys:\n- {{id: 01, sha256: {'1' * 31}e{'2' * 32}}}\n"
    f"- {{id: 1, sha256: {'0' * 64}}}",
    f"tenants:\n  a: &1 {{keys: [{KEY}], weight: 2}}\n  b: {{keys: [], <<: *1}}",
    "tenants:\n  a: &a {keys: }\n  b: &b {keys: [], weight: 2}\n  c: {<<: [*a, *b]}",
    "tenants:\n  a: &tier.big {keys: []}\n  b: *tier.big",
    quota("reserved_tokens_per_worker: 9, max_cached_tokens_per_worker: 010"),
    quota("weight: '1e-3', idle_ttl_seconds: .5, tokens_per_minute_per_gateway: +1_000.0"),
    quota("weight: !!int 2"),
    prefixes(saying("Why? Say :-) or no")),
    prefixes(saying("''")),
    "tenants:\n\n\t a: {keys: []}",
    prefixes(saying(r'"a\/b"')),
    prefixes(saying("\n  Why?")),
    named("a").replace(": {", ": \u2028{"),
]
BAD = [
    *(
        (named(name), f"tenants.{name}: a tenant's name must")
        for name in ("Bad_Name", "No", "1_000", "1.0", "-a", "a" * 64)
    ),
    ("\ufeff" + named("Bad_Name").replace("\n", "\r\n"), "tenants.Bad_Name: a tenant's name must"),
    ('{"tenants": {"\\ud83d\\ude00": {"keys": []}}}', "a tenant's name must"),
    (
        named("Bad_Name") + "# Why? Ask R&D, it's urgent! Q & A",
        "tenants.Bad_Name: a tenant's name must",
    ),
    (named("a", "a"), "tenants.a: appears twice"),
    ("tenants:\n\ta: {keys: []}", "line 2: found character"),
    ("tenants:\n  a: {keys: [}", "line 2: expected"),
    ("tenants: [a]", "tenants: must be a mapping"),
    ("tenants:\n  a:", "tenants.a: must be a mapping"),
    ("tenants:\n  a: {weight: 1}", "tenants.a.keys: missing"),
    ("tenants:\nadmins: []", "admins: unknown key"),
    (quota("wieght: 2"), "tenants.a.wieght: unknown key"),
    *((quota(f"id: {bad}"), "a.id: must be the letter f") for bad in ("7", "''", f"t{0:016}")),
    (f"tenants:\n  a: &a {{keys: [], id: f{0:016}}}\n  b: *a", "b.id: repeats .*tenants.a.id"),
    (quota("<<: 1"), "only mappings can be merged"),
    *((quota(f"weight: {n}"), "weight: must be") for n in ("0", "2e6", ".nan", "null", "[1]")),
    (quota("idle_ttl_seconds: 0"), "idle_ttl_seconds: must be"),
    (quota("max_concurrent_requests_per_gateway: 0"), "gateway: must be"),
    *(
        (quota(f"reserved_tokens_per_worker: {n}"), "worker: must be")
        for n in ("-1", "1.5", "1e3", "0x10", "4k", 2**53)
    ),
    (quota("reserved_tokens_per_worker: 9, max_cached_tokens_per_worker: 0"), "is below"),
    (f"tenants:\nadmin_keys: {KEY}", "admin_keys: must be a list"),
    ("tenants:\nadmin_keys: [{id: k1, sha256: abc}]", "admin_keys.0.sha256: must be the SHA-256"),
    (f"tenants:\nadmin_keys: [{{pg-{'0' * 48}}}]", r"admin_keys.0.\(an API key\): unknown key"),
    (f"tenants:\nadmin_keys: [{KEY}, {KEY.replace('ab', 'cd')}]", "repeats .*admin_keys.0.id"),
    (
        f"tenants: {{a: {{keys: [{KEY}]}}}}\nadmin_keys: [{KEY.replace('ab', 'AB')}]",
        "tenants.a.keys.0.sha256: repeats .*admin_keys.0.sha256",
    ),
    (prefixes("{name: p, messages: []}"), "messages: must not be empty"),
    (prefixes(saying("a"), saying("b")), "repeats .*public_prefixes.0.name"),
]


@pytest.fixture
def values(tmp_path):
    def values(text):
        (file := tmp_path / "tenants.yaml").write_bytes(text.encode())
        return "--set-file", f"tenants.file={file}"

    return values


@pytest.mark.parametrize("text", GOOD, ids=range(len(GOOD)))
def test_a_file_that_loads_is_installed_as_it_is(values, text):
    check(*values(text), *(DATABASE if "monthly_budget" in text else ()))
    secrets = {e["metadata"]["name"]: e for e in render(*values(text)) if e["kind"] == "Secret"}
    assert decoded(secrets["pg-prefixgate-tenants"]) == {"tenants.yaml": text}


@pytest.mark.parametrize(("text", "message"), BAD, ids=[message for _, message in BAD])
def test_a_file_that_would_not_load_is_refused_with_its_place(values, text, message):
    with pytest.raises(Failed, match=f"tenants.yaml: .*{message}"):
        check(*values(text))
