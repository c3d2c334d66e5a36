"""A count of the requests whose cached tokens are an estimate."""

import sqlalchemy as sa
from alembic import op

revision = "3"
down_revision = "2"


def upgrade() -> None:
    column = sa.Column("estimated_requests", sa.BigInteger, nullable=False, server_default="0")
    op.add_column("prefixgate_usage", column)
