"""Where a request's messages go: to a socket, to a gRPC call, or into a whole reply."""

from collections.abc import Awaitable
from typing import Protocol

from prefixgate.v1 import gateway_pb2 as pb


class Outlet(Protocol):
    def send(self, message: pb.GenerateResponse) -> bool:
        """Takes a message without waiting. If it returns False, await `drain` once."""

    def drain(self) -> Awaitable[None]:
        """Waits until the caller has room for more. Only one such call may run at a time."""
