"""Serves through a vLLM without the plug-in, by its public routes and its KV events."""
