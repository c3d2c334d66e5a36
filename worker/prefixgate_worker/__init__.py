"""Internal: the worker. It holds the KV blocks and runs the model."""
