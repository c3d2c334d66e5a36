"""Keeps capacity on a gRPC port for new callers.

gRPC caps its connections, but then turns newcomers away, so whoever came first could keep the port
for good. It cannot list or close a connection, so this finds them among the process's files.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterator
from urllib.parse import unquote

from prefixgate.internal.config.addresses import join_address
from prefixgate.internal.runtime.connections import Connections

_FILES = "/proc/self/fd"
_SWEEP_SECONDS = 0.2
_KEPT_PART = 0.75
_FILES_PER_TURN = 64


class GrpcConnections:
    def __init__(self, port: int, limit: int) -> None:
        self._port = port
        self._num_kept = int(limit * _KEPT_PART)
        self._by_peer: Connections[str] = Connections()

    def in_use(self, peer: str, tenant: str) -> contextlib.AbstractContextManager[None]:
        """`peer` is as gRPC names it, such as ipv4:10.0.0.1:40000."""
        return self._by_peer.in_use(unquote(peer.partition(":")[2]), tenant)

    async def keep_capacity(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            with contextlib.suppress(OSError):  # No file is left to list them with.
                if max(_num_files(), len(self._by_peer)) > self._num_kept:
                    files = sorted(map(int, os.listdir(_FILES)))  # noqa: PTH208
                    await self._sweep(set(self._by_peer), files)

    async def _sweep(self, known: set[str], files: list[int]) -> None:
        found: dict[str, list[int]] = {}
        for n, file in enumerate(files):
            with contextlib.suppress(OSError), _borrowed(file) as connection:
                if peer := self._peer(connection):
                    found.setdefault(peer, []).append(file)
            if n % _FILES_PER_TURN == 0:
                await asyncio.sleep(0)
        for peer in known - found.keys():
            self._by_peer.discard(peer)
        for peer in found:
            self._by_peer.add(peer)

        excess = sum(map(len, found.values())) - self._num_kept
        while excess > 0 and (peer := self._by_peer.pop_least_needed()):
            for file in found.get(peer, ()):
                self._close(file, peer)
                excess -= 1
                if excess % _FILES_PER_TURN == 0:
                    await asyncio.sleep(0)

    def _close(self, file: int, peer: str) -> None:
        """Through a copy, because gRPC's threads can give the number to another at any time."""
        with contextlib.suppress(OSError), _copied(file) as copy:
            if self._peer(copy) == peer:
                copy.shutdown(socket.SHUT_RDWR)  # gRPC sees that, and closes it.

    def _peer(self, connection: socket.socket) -> str | None:
        if connection.getsockname()[1:2] != (self._port,):
            return None
        host, port = connection.getpeername()[:2]
        return join_address(host.removeprefix("::ffff:"), port)


def _num_files() -> int:
    """Since Linux 6.2, the folder's size is the count. Listing it takes time for each file."""
    return os.stat(_FILES).st_size or len(os.listdir(_FILES))  # noqa: PTH116, PTH208


@contextlib.contextmanager
def _borrowed(file: int) -> Iterator[socket.socket]:
    """Raises OSError unless the file is a socket."""
    connection = socket.socket(fileno=file)
    try:
        yield connection
    finally:
        connection.detach()


def _copied(file: int) -> socket.socket:
    """Not socket.dup(), which makes the original blocking."""
    copy = os.dup(file)
    try:
        return socket.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
