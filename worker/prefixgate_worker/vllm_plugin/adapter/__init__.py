"""Every name of vLLM's that the plug-in uses. A new release of vLLM should change only this folder.

The plug-in needs no KV connector. It reaches the ranks through the executor's `collective_rpc`,
whose calls are in order with the steps.
"""
