"""Alembic's scripts. Gateways of the release before go on running, so a script may only add."""
