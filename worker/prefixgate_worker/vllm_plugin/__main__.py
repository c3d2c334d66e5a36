"""Runs `prefixgate-vllm` where the package is on the path but has not been installed."""

from prefixgate_worker.vllm_plugin.launcher import main

if __name__ == "__main__":  # vLLM's child processes import this module too.
    main()
