"""An engine that serves through a vLLM server. It needs no torch, and loads no weights."""
