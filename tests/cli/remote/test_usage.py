"""`prefixgate usage`, from the ledger's rows on."""

import json
import tracemalloc
from dataclasses import replace
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from rich.console import Console

from prefixgate import AdminClient, UsageRow
from prefixgate_cli.common import output
from prefixgate_cli.remote.usage_groups import group
from tests.support.cli import run

OLD, NEW, OTHER = "t07d2b9e41a6c8f53", "t9b44c0d1e2f3a4b5", "t5c1e0b7a92d4f368"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"


def row(month, day, tenant, tenant_id, model, *counts, cost="0", saved="0"):
    labels = datetime(2026, month, day, 9, tzinfo=UTC), tenant, tenant_id, "k1", model
    return UsageRow(*labels, *counts, cost=Decimal(cost), saved=Decimal(saved))


BUSY = 182_400, 912_000_000, 775_200_000, 45_600_000, 0
ROWS = [
    row(11, 30, "acme", OLD, "small", 1, 49, 0, 2, 0, cost="0.0000001"),
    row(12, 1, "acme", NEW, "small", 3, 300, 200, 30, 0, cost="0.048", saved="0.036"),
    row(12, 1, "idle", "", "small", 0, 0, 0, 0, 0),
    row(12, 2, "acme", NEW, LLAMA, 1, 100, 0, 10, 0, cost="0.3"),
    row(12, 2, "northwind-traders", OTHER, LLAMA, *BUSY, cost="793.44", saved="1395.36"),
]


@pytest.fixture
def usage(monkeypatch):
    """Runs the command on these rows, in a terminal of 80 columns."""
    console = Console(width=80, force_terminal=True, color_system=None, markup=False)
    monkeypatch.setattr(output, "stdout", console)

    def usage(flags="", rows=ROWS):
        monkeypatch.setattr(AdminClient, "iter_usage", lambda *_, **__: iter(rows))
        result = run("usage", "--api-key", "k", *flags.split())
        assert result.returncode == 0, result.stderr
        return result.stdout

    return usage


BY_MONTH_AND_TENANT = """\
month 2026-11
tenant                  requests  input  hit rate  output        cost
──────────────────────  ────────  ─────  ────────  ──────  ──────────
acme t07d2b9e41a6c8f53         1     49      0.0%       2  0.00000010

month 2026-12
tenant                          requests  input    hit  output    cost     saved
                                                  rate
──────────────────────────────  ────────  ─────  ─────  ──────  ──────  ────────
acme t9b44c0d1e2f3a4b5                 4    400  50.0%      40    0.35     0.036
northwind-traders                182,400  912 M  85.0%  45.6 M  793.44  1,395.36
t5c1e0b7a92d4f368
total                            182,404  912 M  85.0%  45.6 M  793.79  1,395.40

       requests  input  hit rate  output    cost     saved
─────  ────────  ─────  ────────  ──────  ──────  ────────
total   182,405  912 M     85.0%  45.6 M  793.79  1,395.40

"""


def test_the_last_dimension_makes_the_rows_and_the_others_the_titles(usage):
    assert usage("--by month --by tenant") == usage("--by month,tenant") == BY_MONTH_AND_TENANT


@pytest.mark.parametrize("flags", ["", "--by day", "--by key", "--by model", "--by model,key,day"])
def test_each_table_fits_80_columns_and_has_no_row_of_zeros(usage, flags):
    printed = usage(flags)
    assert max(map(len, printed.splitlines())) <= 80 and "idle" not in printed
    assert "requests:" not in printed  # as in a row that did not fit, and became a list
    *_, last = printed.strip().splitlines()
    assert last.startswith("total") and last.split()[-2:] == ["793.79", "1,395.40"]


def test_a_table_has_only_the_columns_with_figures(usage):
    warm = replace(ROWS[2], warm_tokens=64, estimated_requests=1)
    header, _, line, _, note = usage("--by month", [warm]).splitlines()
    assert (header, line.split()) == ("month (UTC)  warm", ["2026-12", "64"])
    assert note == "Calls whose cached tokens are an estimate: 1"
    assert usage(rows=[ROWS[2]]) == usage(rows=[]) == "There is no usage.\n"


def test_each_row_in_csv_and_json(usage):
    header, first, *others = usage("--csv").splitlines()
    assert header == (
        "hour,tenant,tenant_id,key_id,model,requests,prompt_tokens,cached_tokens,"
        "completion_tokens,warm_tokens,estimated_requests,cost,saved"
    )
    assert first == f'"2026-11-30T09:00:00Z","acme","{OLD}","k1","small",1,49,0,2,0,0,0.0000001,0'
    rows = json.loads(usage("--json"))
    assert ([*rows[0]], len(rows), len(others)) == (header.split(","), 5, 4)
    assert (rows[0]["cost"], rows[0]["saved"]) == ("0.0000001", "0")


def test_a_key_is_grouped_within_its_tenant_and_namesakes_stay_apart(usage):
    assert usage("--by key --csv") == usage("--by key,tenant,key --csv")
    assert usage("--by key --csv").splitlines()[:4] == [
        "tenant,tenant_id,key_id,requests,prompt_tokens,cached_tokens,completion_tokens,"
        "warm_tokens,estimated_requests,hit_rate,cost,saved",
        f'"acme","{OLD}","k1",1,49,0,2,0,0,0.0,0.0000001,0',
        f'"acme","{NEW}","k1",4,400,200,40,0,0,0.5,0.348,0.036',
        '"idle","","k1",0,0,0,0,0,0,"",0,0',
    ]


def test_a_sum_keeps_more_digits_than_decimal_does_and_a_formula_stays_text(usage):
    rows = [replace(ROWS[0], model="=1+1", cost=Decimal(each)) for each in ("1e20", "1e-12")]
    exact = "100000000000000000000.000000000001"
    [total] = json.loads(usage("--by model --json", rows))
    assert (total["model"], total["cost"]) == ("=1+1", exact)
    assert usage("--by model --csv", rows).endswith(f'"\'=1+1",2,98,0,4,0,0,0.0,{exact},0\n')


def test_only_the_groups_are_held_in_memory():
    tracemalloc.start()
    try:
        [(_, totals)] = group((replace(ROWS[0]) for _ in range(5000)), ["month"])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert totals.cost == Decimal("0.0005") and peak < 5000 * 100
