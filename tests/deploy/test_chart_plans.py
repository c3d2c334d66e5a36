"""Plans, prices and budgets in the chart's tenants file, which the hook judges as gateways do."""

import json
from decimal import Decimal

import pytest

from prefixgate.internal.config.tenants import TenantsFile
from tests.deploy.chart import Failed, decoded, example, load_yaml, render
from tests.deploy.hook import check

pytestmark = pytest.mark.slow

SECRETS = {"llm-database": {"url": "postgresql://db.test/llm"}}
FILE = load_yaml(example("Plans and prices"))["tenants"]["file"]
NO_SECRET = ("--set", "database.urlSecret.name=")
SECOND_MODEL = ("--set-json", 'extraModels=[{"name": "tuned", "id": "acme/tuned"}]')
KEY = f"{{id: k1, sha256: {'ab' * 32}, label: staging, tokens_per_minute: 40000000}}"


@pytest.fixture
def values(tmp_path):
    """The manual's example."""
    (path := tmp_path / "values.yaml").write_text(example("Plans and prices"))
    return ("-f", path)


def with_file(text):
    return ("--set-json", f"tenants.file={json.dumps(text)}")


def test_numbers_reach_the_pods_exactly(values, tmp_path):
    values[1].write_text(values[1].read_text().replace("keys: []", f"keys: [{KEY}]"))
    check(*values, secrets=SECRETS)
    [secret] = [
        each
        for each in render(*values)
        if each["metadata"]["name"].endswith("-tenants") and each["kind"] == "Secret"
    ]
    (path := tmp_path / "tenants.yaml").write_text(decoded(secret)["tenants.yaml"])
    file = TenantsFile(path).current
    price, acme = file.prices["small"], file.in_force["acme"]
    assert (price.input, price.cached_input) == (Decimal("0.0375"), Decimal("0.00001"))
    assert (acme.tokens_per_minute, acme.monthly_budget) == (1_000_000, 500)
    assert (acme.keys[0].label, acme.keys[0].tokens_per_minute) == ("staging", 40_000_000)


def test_a_budget_needs_a_database_from_either_value(values):
    check(*values, *NO_SECRET, "--set", "database.url=postgresql://db.test/llm")
    with pytest.raises(Failed, match=r"gateway: error: .*monthly_budget: needs a database"):
        check(*values, *NO_SECRET)


def test_a_new_model_that_a_budget_covers_needs_a_price(values):
    with pytest.raises(Failed, match=r"gateway: error: .*monthly_budget: needs a price for tuned"):
        check(*values, *SECOND_MODEL, secrets=SECRETS)
    check(*values, *SECOND_MODEL, *with_file(f"{FILE}private_models: [tuned]\n"), secrets=SECRETS)


def test_the_operators_own_secret_is_judged_against_the_new_values(values):
    own = (*values, *with_file(""), "--set", "tenants.existingSecret=own")
    secrets = SECRETS | {"own": {"tenants.yaml": FILE}}
    check(*own, secrets=secrets)
    with pytest.raises(Failed, match="needs a price for tuned"):
        check(*own, *SECOND_MODEL, secrets=secrets)
