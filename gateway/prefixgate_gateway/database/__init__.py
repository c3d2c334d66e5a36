"""Tenants made through the API, and the usage ledger. No request ever waits for them."""
