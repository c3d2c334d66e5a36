"""Plans, quotas and keys' terms in a tenants file."""

import json
from decimal import Decimal

import pytest

from prefixgate.internal.config.tenants import TenantsFile
from tests.support.cli import run

A, B = (digit * 64 for digit in "ab")
FILE = f"""\
prices:
  small: {{input: 0.2, output: 0.8}}
  large: {{input: 1, output: 2}}
plans:
  free: {{models: [small], weight: 3, requests_per_minute: 20}}
  "2027 Pro": {{max_concurrent_requests: 200}}
tenants:
  acme:
    plan: free  # until June
    # about the models
    models:  # by contract
      - small  # the usual one
      - old
    monthly_budget: null
    keys:
      - {{id: k1, sha256: {A}}}
"""
CI_KEY = f"      - {{id: ci, sha256: {B}, label: ci, models: [small], requests_per_minute: 5}}\n"


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "t.yaml").write_text(FILE)
    return path


@pytest.fixture
def tenant(path):
    """Runs `prefixgate tenant` on the file."""

    def tenant(words, *more, status=0, **variables):
        result = run("tenant", *words.split(), *more, "--tenants", path, **variables)
        assert result.returncode == status, result.stderr
        return result

    return tenant


def in_force(path, name="acme"):
    return TenantsFile(path).current.in_force[name]


def terms(path):
    return [key.model_dump(exclude={"sha256"}, exclude_none=True) for key in in_force(path).keys]


def test_a_new_tenant_has_its_plan_and_only_the_quotas_that_were_given(path, tenant):
    flags = "--models small,large --models small --monthly-budget 1e-7 --weight plan"
    tenant(f"add new --requests-per-minute none {flags} --plan", "2027 Pro")
    assert path.read_text().partition("  new:\n")[2].splitlines()[1:-2] == [
        '    plan: "2027 Pro"',
        "    models: [small, large]",
        "    requests_per_minute: null",
        "    monthly_budget: 0.0000001",
    ]


def test_an_own_value_wins_even_at_the_default_and_plan_drops_it(path, tenant):
    tenant("set acme --weight 1 --requests-per-minute none")
    assert (in_force(path).weight, in_force(path).requests_per_minute) == (1, None)
    tenant("set acme --weight plan --requests-per-minute PLAN --idle-ttl-seconds plan")
    assert (in_force(path).weight, in_force(path).requests_per_minute) == (3, 20)
    assert path.read_text() == FILE


def test_models_and_a_budget_are_edited_in_place(path, tenant):
    tenant("set acme --models large,small --monthly-budget 999999999999.000000000010")
    edited = FILE.replace("- old", "- large").replace("null", "999999999999.000000000010")
    assert path.read_text() == edited
    assert in_force(path).monthly_budget == Decimal("999999999999.00000000001")
    tenant("set acme --models none --plan", "2027 Pro")
    assert in_force(path).models is None and "models: null  # by contract\n" in path.read_text()
    assert 'plan: "2027 Pro"  # until June\n' in path.read_text()
    tenant("set acme --models small")
    tenant("set acme --models large")
    assert "models: [large]  # by contract\n" in path.read_text()
    tenant("set acme --models plan --plan none --monthly-budget plan")
    assert "  acme:\n    # about the models\n    keys:\n" in path.read_text()


def test_a_json_file_stays_json(path, tenant):
    content = TenantsFile(path).current.model_dump(mode="json", exclude_unset=True)
    path.write_text(json.dumps(content))
    tenant("set acme --models large --monthly-budget 2.50 --plan free --weight 2")
    tenant("rotate acme --label ci --models large")
    tenant("set acme --weight plan")
    acme = json.loads(path.read_text())["tenants"]["acme"]
    assert acme.pop("keys")[0]["models"] == ["large"]
    assert acme == {"plan": "free", "models": ["large"], "monthly_budget": 2.5}


def test_a_value_that_is_merged_in_cannot_be_dropped(path, tenant):
    text = f"{FILE}  base: &base {{keys: [], weight: 1}}\n  heir: {{<<: *base, plan: free}}\n"
    path.write_text(text)
    for name in "heir", "base":  # The second would give `heir` its plan's weight.
        assert "make it by hand" in tenant(f"set {name} --weight plan", status=1).stderr
    assert path.read_text() == text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("add new --plan gold", "tenants.new.plan: 'gold' is not in the tenants file, which has"),
        ("set acme --plan=", "--plan: String should have at least 1"),
        ("set acme --monthly-budget 5", "monthly_budget: needs a price for old"),
        ("rotate acme --monthly-budget 5", "monthly_budget: needs a price for old"),
        ("set acme --monthly-budget nan", "--monthly-budget: must be a finite number"),
        ("set acme --monthly-budget 1,5", "--monthly-budget: must be a plain number with a"),
        ("set acme --tokens-per-minute 40,000", "whole number without separators, as in 40000"),
        ("set acme --models=", "--models: must be names of models"),
        ("set acme --models small,none", "--models: must be names of models"),
        ("rotate acme --models plan", "--models: must be names of models"),
        ("rotate acme --tokens-per-minute 0", "--tokens-per-minute: must be greater than 0"),
        ("rotate acme --key-id k9", "no key has that id; the ids are: k1"),
        (f"rotate acme --label {'x' * 129}", "--label: String should have at most 128"),
    ],
)
def test_a_refused_edit_says_why_and_changes_nothing(path, tenant, words, message):
    result = tenant(words, status=1)
    assert message in result.stderr and not result.stdout
    assert path.read_text() == FILE


def test_a_new_key_takes_over_the_terms_of_the_key_that_it_replaces(path, tenant):
    tenant("rotate acme --label ci --models small --monthly-budget 0.50 --tokens-per-minute 9")
    said = tenant("rotate acme --tokens-per-minute none --requests-per-minute 5").stderr
    narrow = {"label": "ci", "models": ("small",), "monthly_budget": Decimal("0.5")}
    assert terms(path) == [{"id": "k3", "requests_per_minute": 5} | narrow]
    assert 'The new key, k3, has label="ci" models=small requests/min=5 budget=0.50\n' in said
    assert "counts only what is spent this month under the id k3" in said
    tenant("rotate acme --keep-old")
    tenant("rotate acme --label none")
    del narrow["label"]
    assert terms(path) == [{"id": "k5", "requests_per_minute": 5} | narrow]


def test_keys_that_differ_are_not_rotated_by_a_guess(path, tenant):
    path.write_text(FILE + CI_KEY)
    for words in "rotate acme", "rotate acme --keep-old":
        problem = tenant(words, status=1).stderr
        assert "Give --key-id" in problem and "--label, --models, --requests-per-minute" in problem
    problem = tenant("rotate acme --label x --models none", status=1).stderr
    assert "or give --requests-per-minute (" in problem and path.read_text() == FILE + CI_KEY

    before = terms(path)
    tenant("rotate acme --key-id ci")
    assert terms(path) == [before[0], before[1] | {"id": "k2"}]
    tenant("rotate acme --label none --models none --requests-per-minute 7")
    assert terms(path) == [{"id": "k3", "requests_per_minute": 7}]


def test_variables_for_tenants_and_services_do_not_reach_a_key(path, tenant):
    tenant("rotate acme", PREFIXGATE_KEY_REQUESTS_PER_MINUTE="5", PREFIXGATE_KEY_MODELS="small")
    others = {"PREFIXGATE_REQUESTS_PER_MINUTE": "900", "PREFIXGATE_TENANT_MODELS": "large"}
    others |= {"PREFIXGATE_MODEL": "x", "PREFIXGATE_MODELS": "y"}
    tenant("rotate acme", **others)
    assert terms(path) == [{"id": "k3", "requests_per_minute": 5, "models": ("small",)}]
    tenant("add new", **others)
    new = in_force(path, "new")
    assert (new.models, new.requests_per_minute) == (("large",), 900)


@pytest.mark.parametrize("label", ["no", "007", 'a: "b", #c}', "東京 🙂", "\x1b[2J\n\x85\\ 🙂"])
def test_a_label_stays_text(path, tenant, label):
    said = tenant("rotate acme --label", label).stderr
    assert terms(path) == [{"id": "k2", "label": label}]
    assert "\x1b" not in said + tenant("list").stdout + tenant("show acme").stdout


def test_a_file_is_listed_with_the_quotas_in_force(path, tenant):
    path.write_text(FILE + CI_KEY + '  pro: {plan: "2027 Pro", idle_ttl_seconds: 60, keys: []}\n')
    listed = [" ".join(line.split()) for line in tenant("list").stdout.splitlines()]
    assert "acme models=small,old budget=none weight=3 requests/min=20" in listed
    assert "pro idle-TTL=60s concurrent=200" in listed
    assert "acme ci ci models=small requests/min=5" in listed
    shown = [line.split() for line in tenant("show pro").stdout.splitlines()]
    assert shown[7:-1] == [
        ["weight", "1", "default"],
        ["idle_ttl_seconds", "60", "own"],
        ["max_concurrent_requests_per_gateway", "200", "default"],
        ["max_concurrent_requests", "200", "plan"],
    ]
