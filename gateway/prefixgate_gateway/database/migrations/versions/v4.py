"""Plans, the limits over all gateways, keys' own quotas, and money."""

import sqlalchemy as sa
from alembic import op

revision = "4"
down_revision = "3"

_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")


def upgrade() -> None:
    for table in ("prefixgate_tenants", "prefixgate_keys"):
        op.add_column(table, sa.Column("models", _TEXT))
        op.add_column(table, sa.Column("requests_per_minute", sa.BigInteger))
        op.add_column(table, sa.Column("tokens_per_minute", sa.BigInteger))
        op.add_column(table, sa.Column("monthly_budget", _TEXT))
    for name in ("max_concurrent_requests", "max_output_tokens"):
        op.add_column("prefixgate_tenants", sa.Column(name, sa.BigInteger))
    for table, name in (("tenants", "plan"), ("tenants", "overrides"), ("keys", "label")):
        column = sa.Column(name, _TEXT, nullable=False, server_default="")
        op.add_column(f"prefixgate_{table}", column)
    for name in ("cost_micros", "cost_picos", "saved_micros", "saved_picos"):
        amount = sa.Column(name, sa.BigInteger, nullable=False, server_default="0")
        op.add_column("prefixgate_usage", amount)
    # The restore of an older backup replaces the other tables, and leaves this one behind.
    op.execute("DROP TABLE IF EXISTS prefixgate_spending")
    op.create_table(
        "prefixgate_spending",
        *(sa.Column(name, _TEXT, primary_key=True) for name in ("month", "tenant", "key_id")),
        *(
            sa.Column(name, sa.BigInteger, nullable=False)
            for name in ("cost_micros", "cost_picos", "revision")
        ),
    )
    op.create_index("prefixgate_spending_revision", "prefixgate_spending", ["revision"])
