"""The recording rules and alerts, and their runbook."""

from pathlib import Path

import pytest

from tests.deploy.chart import RULES, load_yaml, run
from tests.support.needs import ROOT

CASES = Path(__file__).with_name("alerts.yaml")
ALERTS = [rule for rule in load_yaml(RULES)["groups"][0]["rules"] if "alert" in rule]


@pytest.mark.slow
def test_promtool_accepts_the_rules_and_passes_their_cases():
    run("promtool", "check", "rules", RULES)
    run("promtool", "test", "rules", CASES)


@pytest.mark.parametrize("rule", ALERTS, ids=lambda rule: rule["alert"])
def test_each_alert_has_cases_on_both_sides_and_a_runbook_entry(rule):
    cases = [case for test in load_yaml(CASES)["tests"] for case in test["alert_rule_test"]]
    assert {bool(c["exp_alerts"]) for c in cases if c["alertname"] == rule["alert"]} == {
        True,
        False,
    }
    page, anchor = rule["annotations"]["runbook_url"].split("#")
    assert anchor == rule["alert"].lower()
    assert f"\n### {rule['alert']}\n" in (ROOT / page).read_text()
