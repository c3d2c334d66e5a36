"""The client's exception."""

from typing import Any

import grpc

RETRY_HEADER = "retry-after-ms"


class Error(Exception):
    """A call that the gateway refused or that did not reach it."""

    def __init__(
        self, code: grpc.StatusCode, message: str, retry_after: float | None = None
    ) -> None:
        super().__init__(code, message, retry_after)
        self.code = code
        self.message = message
        self.retry_after = retry_after
        """Seconds after which a RESOURCE_EXHAUSTED request may succeed."""

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def retry_hint(error: Any) -> float | None:
    """Returns the seconds to wait that a failed gRPC call carries, if any."""
    for key, value in error.trailing_metadata() or ():
        if key == RETRY_HEADER:
            return int(value) / 1000
    return None
