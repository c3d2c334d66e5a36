"""`tenant list` and `tenant show`, in a terminal of 80 columns."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest
from rich.console import Console

from prefixgate import Key, Tenant, TenantChange
from prefixgate_cli.common import output
from prefixgate_cli.tenants import tables

NOW = datetime(2026, 12, 1, 9, tzinfo=UTC)
NARROW = {"models": ["small"], "monthly_budget": Decimal(2), "spent_this_month": Decimal("4e-5")}
KEYS = [
    Key("k3f9a1c07be42", NOW, None, spent_this_month=Decimal("1234.5")),
    Key("k81d0e6a2c5f7", NOW, NOW, label="staging", **NARROW),
]
NORTHWIND = Tenant(
    *("northwind-traders", "t5c1e0b7a92d4f368", False, NOW, KEYS),
    plan="pro",
    overrides=["models", "tokens_per_minute"],
    spent_this_month=Decimal("1234.50004"),
    weight=4,
    models=["small", "northwind-tuned"],
    requests_per_minute=600,
    monthly_budget=Decimal(2000),
)
GONE = Tenant("acme", "t07d2b9e41a6c8f53", False, NOW, [], plan="trial", plan_is_gone=True)

LISTED = """\
tenant             id                 plan   spent this month  state
─────────────────  ─────────────────  ─────  ────────────────  ────────────
acme               t07d2b9e41a6c8f53  trial                 -  plan is gone
northwind-traders  t5c1e0b7a92d4f368  pro            1,234.50  active

Quotas
tenant             own                              from its plan
─────────────────  ───────────────────────────────  ────────────────────────────
northwind-traders  models=small,northwind-tuned     weight=4 requests/min=600
                   tokens/min=none                  budget=2000

Keys
tenant             key            label    quotas
─────────────────  ─────────────  ───────  ─────────────────────
northwind-traders  k3f9a1c07be42  -        -
northwind-traders  k81d0e6a2c5f7  staging  models=small budget=2

"""
SHOWN = """\
tenant             id                 plan  spent this month
─────────────────  ─────────────────  ────  ────────────────
northwind-traders  t5c1e0b7a92d4f368  pro           1,234.50

Quotas
quota                                value                  from
───────────────────────────────────  ─────────────────────  ───────
weight                               4                      plan
max_concurrent_requests_per_gateway  64                     default
models                               small,northwind-tuned  own
requests_per_minute                  600                    plan
tokens_per_minute                    none                   own
monthly_budget                       2000                   plan

Keys
key            label    created (UTC)     expires (UTC)     spent this month
─────────────  ───────  ────────────────  ────────────────  ────────────────
k3f9a1c07be42  -        2026-12-01 09:00  -                         1,234.50
k81d0e6a2c5f7  staging  2026-12-01 09:00  2026-12-01 09:00          0.000040

Keys' own quotas
key            quotas
─────────────  ─────────────────────
k81d0e6a2c5f7  models=small budget=2

Changes
time (UTC)        admin  change        details
                  key
────────────────  ─────  ────────────  ─────────────────────────────────────────
2026-12-01 09:00  k1     CreateTenant  {"plan": "pro",
                                       "max_concurrent_requests_per_gateway":
                                       64}

"""


@pytest.fixture(autouse=True)
def terminal(monkeypatch):
    console = Console(width=80, force_terminal=True, color_system=None, markup=False)
    monkeypatch.setattr(output, "stdout", console)


def test_list(capsys):
    tables.print_tenants([GONE, NORTHWIND])
    assert capsys.readouterr().out == LISTED


def test_show(capsys):
    details = {"plan": "pro", "max_concurrent_requests_per_gateway": 64}
    tables.print_tenant(NORTHWIND, [TenantChange(NOW, "k1", "", "CreateTenant", details)])
    assert capsys.readouterr().out == SHOWN
