"""`prefixgate-vllm serve`, which is `vllm serve` with the plug-in."""

import importlib.util
import sys

from prefixgate_worker.vllm_plugin.host import Unsupported

_USAGE = "usage: prefixgate-vllm serve MODEL [any option of vllm serve]"


def main() -> None:
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if sys.argv[1:2] != ["serve"]:
        sys.exit(_USAGE)
    if not importlib.util.find_spec("vllm"):
        sys.exit("prefixgate-vllm: vLLM is not installed here; run this in vLLM's environment")
    from prefixgate_worker.vllm_plugin.adapter import command

    try:
        command.serve()
    except Unsupported as error:
        sys.exit(f"prefixgate-vllm: {error}")
