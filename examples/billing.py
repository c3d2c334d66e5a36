"""From a customer's sign-up to their invoice. docs/tenants-and-billing.md explains each step.

    PREFIXGATE_API_KEY=ADMIN_KEY python examples/billing.py [PLAN]

The gateway needs a database, as under `prefixgate up --state-dir state`. The plan and the prices
are those of its tenants file. A model without a price costs nothing.
"""

import sys
from datetime import UTC, datetime

import prefixgate

PLAN = sys.argv[1] if sys.argv[1:] else None
INSTRUCTIONS = (
    "You answer questions about geography for a travel magazine. Reply in one short sentence, "
    "use metric units, and say so when you are not sure."
)

with prefixgate.AdminClient() as admin:
    # Sign-up. Keep the tenant's id with the customer, and show them the secret once.
    tenant = admin.create_tenant("riverside", plan=PLAN, request_id="customer-1042")
    key = admin.create_key(tenant.name, tenant_id=tenant.id)

    # The customer's own application.
    with prefixgate.Client(api_key=key.secret) as client:
        for question in ("Which river runs through Vienna?", "What is the capital of Peru?"):
            messages = [
                {"role": "system", "content": INSTRUCTIONS},
                {"role": "user", "content": question},
            ]
            client.generate(messages=messages, max_tokens=24)

    # The invoice, for this month so far.
    rows = admin.usage(tenant_id=tenant.id, start=datetime.now(UTC).date().replace(day=1))
    cached = sum(row.cached_tokens for row in rows)
    print(f"input        {sum(row.prompt_tokens for row in rows) - cached:>8,} tokens")
    print(f"cached input {cached:>8,} tokens")
    print(f"output       {sum(row.completion_tokens for row in rows):>8,} tokens")
    print(f"Due: {sum(row.cost for row in rows):f}")
    print(f"The cache saved you: {sum(row.saved for row in rows):f}")

    admin.revoke_key(tenant.name, key.id, tenant_id=tenant.id)
