"""An index for one tenant's usage by its id."""

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"


def upgrade() -> None:
    has_id = sa.text("tenant_id <> ''")
    op.create_index(
        "prefixgate_usage_tenant_id",
        "prefixgate_usage",
        ["tenant_id", "hour"],
        sqlite_where=has_id,
        postgresql_where=has_id,
    )
