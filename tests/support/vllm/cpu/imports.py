"""Imports what a server will need, which is most of the cost of its start."""

import vllm.entrypoints.cli.serve
import vllm.v1.engine.async_llm
import vllm.v1.worker.cpu_worker  # noqa: F401
