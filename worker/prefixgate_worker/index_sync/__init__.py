"""Keeps the index in step with the pool, by following the KV manager's events."""
