"""The entry point of `prefixgate`. It handles signals before the imports, which take seconds.

The kernel drops a signal to a container's first process, unless that process has a handler for it.
"""

import os
import signal
import sys

_SERVICES = (["gateway"], ["cache-service"], ["worker"])


def main() -> None:
    if sys.argv[1:2] in _SERVICES:
        # A service has nothing to drain until it has started, and then replaces these handlers.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(0))
    elif os.getpid() == 1:
        signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    from prefixgate_cli.main import main as run_command

    run_command()


if __name__ == "__main__":
    main()
