"""Alembic runs this, inside the transaction that holds the lock."""

from alembic import context

from prefixgate_gateway.database.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()
