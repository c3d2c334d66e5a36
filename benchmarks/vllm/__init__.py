"""Benchmarks of the plug-in against a stock vLLM."""
