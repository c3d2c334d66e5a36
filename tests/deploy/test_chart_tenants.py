"""The chart and the services agree on which tenants files are good."""

import base64
import json
import re
import typing

import pytest
from pydantic import BaseModel

from prefixgate.internal.config import tenants
from prefixgate.internal.config.errors import ConfigError
from tests.deploy.chart import CHART, Failed, load_yaml, run
from tests.support.needs import ROOT

RELEASED = [path.read_text() for path in sorted(ROOT.glob("tests/core/config/released/*.yaml"))]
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
        (named(name), f"tenants.{name}: a name must")
        for name in ("Bad_Name", "No", "1_000", "1.0", "-a", "a" * 64)
    ),
    ("\ufeff" + named("Bad_Name").replace("\n", "\r\n"), "tenants.Bad_Name: a name must"),
    ('{"tenants": {"\\ud83d\\ude00": {"keys": []}}}', "a name must"),
    (named("Bad_Name") + "# Why? Ask R&D, it's urgent! Q & A", "tenants.Bad_Name: a name must"),
    (named("a", "a"), "tenants.a: appears twice"),
    ("tenants:\n\ta: {keys: []}", "line 2: found character"),
    ("tenants:\n  a: {keys: [}", "did not find expected"),
    ("tenants: [a]", "tenants: must be a mapping"),
    ("tenants:\n  a:", "tenants.a: must be a mapping"),
    ("tenants:\n  a: {weight: 1}", "tenants.a.keys: missing"),
    ("tenants:\nadmins: []", "admins: unknown key"),
    (quota("wieght: 2"), "tenants.a.wieght: unknown key"),
    *((quota(f"id: {bad}"), "a.id: must be the letter f") for bad in ("7", "''", f"t{0:016}")),
    (f"tenants:\n  a: &a {{keys: [], id: f{0:016}}}\n  b: *a", "b.id: repeats tenants.a.id"),
    (quota("<<: 1"), "only mappings can be merged"),
    *((quota(f"weight: {n}"), "weight: must be") for n in ("0", "2e6", ".nan", "null", "[1]")),
    (quota("idle_ttl_seconds: 0"), "idle_ttl_seconds: must be"),
    (quota("max_concurrent_requests_per_gateway: 0"), "gateway: must be"),
    *(
        (quota(f"reserved_tokens_per_worker: {n}"), "worker: must be a whole number")
        for n in ("-1", "1.5", "1e3", "0x10", "4k", 2**53)
    ),
    (quota("reserved_tokens_per_worker: 9, max_cached_tokens_per_worker: 0"), "is below"),
    (f"tenants:\nadmin_keys: {KEY}", "admin_keys: must be a list"),
    ("tenants:\nadmin_keys: [{id: k1, sha256: abc}]", "admin_keys.0.sha256: must be the SHA-256"),
    (f"tenants:\nadmin_keys: [{{pg-{'0' * 48}}}]", "admin_keys.0.(an API key): unknown key"),
    (f"tenants:\nadmin_keys: [{KEY}, {KEY.replace('ab', 'cd')}]", "repeats admin_keys.0.id"),
    (
        f"tenants: {{a: {{keys: [{KEY}]}}}}\nadmin_keys: [{KEY.replace('ab', 'AB')}]",
        "tenants.a.keys.0.sha256: repeats admin_keys.0.sha256",
    ),
    (prefixes("{name: p, messages: []}"), "messages: must not be empty"),
    (prefixes(saying("a"), saying("b")), "repeats public_prefixes.0.name"),
]


@pytest.fixture
def installed(tmp_path):
    """Returns the tenants file that the pods would get."""

    def installed(text):
        (file := tmp_path / "tenants.yaml").write_bytes(text.encode())
        options = ["--set-file", f"tenants.file={file}", "--show-only", "templates/tenants.yaml"]
        secret = load_yaml(run("helm", "template", "pg", CHART, *options))
        return base64.b64decode(secret["data"]["tenants.yaml"]).decode()

    return installed


@pytest.mark.slow
@pytest.mark.parametrize("text", GOOD, ids=range(len(GOOD)))
def test_a_file_that_loads_is_installed_as_it_is(installed, text):
    tenants.parse(text.encode(), "")
    assert installed(text) == text


@pytest.mark.slow
@pytest.mark.parametrize(("text", "message"), BAD, ids=[message for _, message in BAD])
def test_a_file_that_would_not_load_is_refused_with_its_place(installed, text, message):
    with pytest.raises(ConfigError):
        tenants.parse(text.encode(), "")
    with pytest.raises(Failed, match=f"tenants.file: .*{re.escape(message)}"):
        installed(text)


def models_in(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from models_in(argument)


def test_the_chart_knows_every_field():
    def compare(model, described):
        fields = model.model_fields
        assert described["fields"].keys() == fields.keys()
        assert set(described["required"]) == {n for n in fields if fields[n].is_required()}
        for name, field in described["fields"].items():
            for inner in models_in(fields[name].annotation):
                compare(inner, field.get("items") or field["each"])

    described = load_yaml(CHART / "tenants-format.yaml")
    compare(tenants.Tenants, described)
    assert described["fields"]["tenants"]["names"] == tenants.NAME_PATTERN
