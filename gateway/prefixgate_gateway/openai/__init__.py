"""The OpenAI-compatible HTTP API: a translation to and from the gRPC messages."""
