"""The snapshots that a worker would keep for a log, if it never had to evict."""

from collections.abc import Sequence

from prefixgate.internal.cache import snapshots
from prefixgate.internal.cache.hashing import reusable_blocks
from prefixgate.internal.cache.snapshots import Hints, Role, Snapshot


class SimulatedSnapshots:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._interval = snapshots.interval_blocks(block_size)
        self._by_hash: dict[bytes, Snapshot] = {}

    def __len__(self) -> int:
        return len(self._by_hash)

    def serve(self, num_tokens: int, hashes: Sequence[bytes], hints: Hints, num_cached: int) -> int:
        """Takes a prompt's snapshots. Returns how many of its `num_cached` blocks it can reuse."""
        before = self._along(hashes[:num_cached])
        depth = max(before, default=0)
        plan = snapshots.plan_for(num_tokens, self._block_size, hints, self._interval, False)
        plan.add(len(hashes), Role.TURN)  # It stands for the answer's, which a log does not have.
        if num_cached > depth:
            plan.add_branch(num_cached, before.get(depth))
        if 0 < depth < reusable_blocks(num_tokens, self._block_size):
            before[depth].use(hints.is_question)
        for planned, role in plan.items():
            if planned >= depth:
                snapshot = self._by_hash.setdefault(hashes[planned - 1], Snapshot(role))
                snapshot.role = max(snapshot.role, role)
        for each in snapshots.superseded(self._along(hashes), depth):
            del self._by_hash[hashes[each - 1]]
        return depth

    def _along(self, hashes: Sequence[bytes]) -> dict[int, Snapshot]:
        """Returns the snapshots of a chain, by depth."""
        return {n: self._by_hash[each] for n, each in enumerate(hashes, 1) if each in self._by_hash}
