"""The test's side of `cpu/fork_server.py`."""

import asyncio
import atexit
import contextlib
import functools
import json
import socket
import subprocess

from tests.support.vllm.releases import PYTHON, environment


class Process:
    """A server and its children. They are killed when this process ends, however it ends."""

    def __init__(self, release, triton, **order):
        self._lifeline, theirs = socket.socketpair()
        self._lifeline.setblocking(False)
        self._report = b""
        orders = _fork_server(release, triton)
        with theirs:
            socket.send_fds(orders, [json.dumps(order).encode()], [theirs.fileno()])

    @property
    def has_ended(self):
        with contextlib.suppress(BlockingIOError):
            while received := self._lifeline.recv(64):
                self._report += received
            return True
        return False

    @property
    def pid(self):
        return self._reported(0)

    @property
    def returncode(self):
        return self._reported(1)

    async def kill(self):
        self._lifeline.shutdown(socket.SHUT_WR)
        while not self.has_ended:
            await asyncio.sleep(0.01)
        self._lifeline.close()

    def _reported(self, index):
        _ = self.has_ended
        numbers = self._report.split()
        return int(numbers[index]) if index < len(numbers) else None


@functools.cache
def _fork_server(release, triton):
    """Starts one for each environment and test process, and returns the socket for its orders."""
    orders, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    command = [PYTHON, "-m", "tests.support.vllm.cpu.fork_server"]
    with theirs:
        process = subprocess.Popen(
            command,
            env=environment(release, triton),
            stdin=theirs,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
    atexit.register(process.wait)
    atexit.register(process.kill)
    atexit.register(orders.close)
    return orders
