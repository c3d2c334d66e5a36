"""Imports vLLM once, and forks a server for each order. The imports are most of a start's cost.

Standard input is a socket. An order on it comes with a socket of its own, the server's lifeline.
The server's pid is written there, and later its exit status. When the other end stops writing or
closes, the server and its children are killed. The lifeline closes once all of them are gone.
"""

import atexit
import contextlib
import ctypes
import gc
import json
import os
import pkgutil
import select
import signal
import socket
import sys
from multiprocessing import resource_tracker

from tests.support.vllm.cpu import adjustments

_PR_SET_CHILD_SUBREAPER = 36


def wait_for_order():
    """Returns only in a new server's process, with the order that it was forked for."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as orders:
        while True:
            order, descriptors, *_ = socket.recv_fds(orders, 1 << 20, 1)
            if not order:
                os._exit(0)
            if not os.fork():
                break
            os.close(descriptors[0])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    os.dup2(nothing, 0)
    os.dup2(nothing, 2)
    resource_tracker.ensure_running()  # It outlives a kill, and removes the ranks' shared memory.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if pid := os.fork():
        _supervise(pid, descriptors[0])
        os._exit(0)
    os.close(descriptors[0])
    os.setpgid(0, 0)
    return json.loads(order)


def _supervise(pid, lifeline):
    with contextlib.suppress(OSError):
        os.setpgid(pid, pid)
        os.write(lifeline, b"%d\n" % pid)
        while not select.select([lifeline], [], [], 0.1)[0]:
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                break
    os.killpg(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(ChildProcessError):
        while True:
            os.waitpid(-pid, 0)
    with contextlib.suppress(OSError):
        os.write(lifeline, b"%d\n" % status)


def run(main, argv, variables, log):
    descriptor = os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(variables)
    sys.argv = argv
    sys.exit(pkgutil.resolve_name(main)())


if __name__ == "__main__":
    gc.disable()
    import tests.support.vllm.cpu.imports  # noqa: F401

    adjustments.before_start()
    gc.freeze()
    gc.enable()
    atexit.register(gc.unfreeze)  # Or Triton reports its objects as leaked.
    run(**wait_for_order())
