"""Serves through a vLLM that has the plug-in, over one session with it."""
