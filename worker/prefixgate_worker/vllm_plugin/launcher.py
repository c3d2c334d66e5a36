"""`prefixgate-vllm serve`, which is `vllm serve` with the plug-in."""

import importlib.util
import os
import signal
import sys

_USAGE = "usage: prefixgate-vllm serve MODEL [any option of vllm serve]"


def main() -> None:
    _exit_on_signals()
    if sys.argv[1:2] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if sys.argv[1:2] != ["serve"]:
        sys.exit(_USAGE)
    if not importlib.util.find_spec("vllm"):
        sys.exit("prefixgate-vllm: vLLM is not installed here; run this in vLLM's environment")
    from prefixgate_worker.vllm_plugin.adapter import command
    from prefixgate_worker.vllm_plugin.host import Unsupported

    try:
        command.serve()
    except Unsupported as error:
        sys.exit(f"prefixgate-vllm: {error}")
    except KeyboardInterrupt:  # vLLM raises it at SIGTERM, until it serves.
        return


def _exit_on_signals() -> None:
    """Covers vLLM's imports, during which the kernel drops a signal to a container's first process.

    vLLM takes SIGTERM over before it starts other processes, so SIGINT is passed on as SIGTERM.
    """
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    signal.signal(signal.SIGINT, lambda *_: signal.raise_signal(signal.SIGTERM))
