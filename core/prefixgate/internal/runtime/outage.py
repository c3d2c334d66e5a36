"""Decides which of a peer's repeated failures are logged."""

MAX_CAUSES = 8


class Outage:
    """Each cause is logged once, since the first is often not the one that an operator must fix.

    A peer that was still starting may then refuse the token. And when a refusal overtakes a write,
    grpc.aio reports an internal error in its place (grpc/grpc#36066).
    """

    def __init__(self) -> None:
        self._causes: set[str] = set()

    def is_news(self, cause: str) -> bool:
        """Notes the cause, and returns whether to log it."""
        if cause in self._causes or len(self._causes) == MAX_CAUSES:
            return False
        self._causes.add(cause)
        return True

    def end(self) -> None:
        self._causes.clear()
