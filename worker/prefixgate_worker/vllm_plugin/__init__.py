"""The plug-in that gives an unmodified vLLM the native worker's guarantees.

This package runs in vLLM's environment and in three kinds of vLLM's processes. In the API server,
`session.py` talks to the worker. In the engine, `core.py` applies the cache's policy to vLLM's
blocks and steps. In each rank, `memory.py` zeroes and copies blocks. Only `adapter/` knows vLLM.
"""
