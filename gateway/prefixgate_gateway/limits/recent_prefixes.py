"""Guesses how much of a prompt is cached while Redis is unavailable, so that it stays free."""

from collections.abc import Sequence

_MAX_HASHES = 256  # for each tenant
_STEP = 1.125  # A shared prefix is known to within an eighth of its length.


class RecentPrefixes:
    """Some of the block hashes of a tenant's latest large prompts on this gateway."""

    def __init__(self) -> None:
        self._hashes: dict[bytes, None] = {}  # oldest first

    def remember(self, hashes: Sequence[bytes]) -> None:
        """Keeps the last hash, for the chat's next turn, and others at fixed depths."""
        depth = 1
        while depth < len(hashes):
            self._keep(hashes[depth - 1])
            depth = int(depth * _STEP) + 1
        if hashes:
            self._keep(hashes[-1])
        while len(self._hashes) > _MAX_HASHES:
            del self._hashes[next(iter(self._hashes))]

    def num_known(self, hashes: Sequence[bytes]) -> int:
        """Returns how many leading blocks an earlier prompt had too."""
        return next((n for n in range(len(hashes), 0, -1) if hashes[n - 1] in self._hashes), 0)

    def clear(self) -> None:
        self._hashes.clear()

    def _keep(self, block_hash: bytes) -> None:
        self._hashes.pop(block_hash, None)
        self._hashes[block_hash] = None
