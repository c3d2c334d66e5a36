"""Tenants files with plans and prices, and the ledger's money as its tables have it."""

import json
from collections import Counter
from decimal import Decimal

from prefixgate import Error
from prefixgate.internal.config.tenants import key_digest
from tests.support.system import GREEDY, eventually, key_of, write_tenants

# An output token costs 1 and input is free, so that amounts are easy to follow.
BY_THE_TOKEN = {"input": 0, "output": 1_000_000}


def key(name, **quotas):
    """A key of the tenants file, with which `system.client(name)` calls."""
    return {"id": name, "sha256": key_digest(key_of(name)), **quotas}


def write_offer(system, tenants=None, **sections):
    """Writes the tenants file, with sections such as `plans` and `prices`."""
    draft = system.tenants_file.with_suffix(".draft")
    write_tenants(draft, tenants or {})
    draft.write_text(json.dumps(json.loads(draft.read_text()) | sections, indent=1))
    draft.replace(system.tenants_file)


async def edit_offer(system, tenants=None, **sections):
    """As `write_offer`, and waits until every gateway has applied it."""
    before = {gateway: gateway.inner.access.catalog for gateway in system.gateways}
    write_offer(system, tenants, **sections)
    await eventually(lambda: all(g.inner.access.catalog is not old for g, old in before.items()))


async def spend(client, amount, **request):
    """Generates `amount` tokens. Returns "", or the refusal."""
    try:
        await client.generate(token_ids=[5], max_tokens=amount, **GREEDY, **request)
    except Error as error:
        return str(error)
    return ""


def is_spent(refusal):
    return refusal.startswith("RESOURCE_EXHAUSTED") and "monthly budget" in refusal


def spending_rows(database):
    """Returns the totals that budgets go by, by month, tenant and key."""
    query = "SELECT month, tenant, key_id, cost_micros, cost_picos FROM prefixgate_spending"
    return {
        tuple(labels): Decimal(f"{micros * 10**6 + picos}e-12")
        for *labels, micros, picos in database.execute(query)
    }


def costs_in(rows):
    """Adds up rows of usage, in the form of `spending_rows`."""
    costs = Counter()
    for row in rows:
        tenant = f"{row.tenant}.{row.tenant_id}".removesuffix(".")
        costs[f"{row.hour:%Y-%m}", tenant, row.key_id] += row.cost
    return dict(+costs)
