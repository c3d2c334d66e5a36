"""What has left the mirror, and why. The metrics and the miss reasons both come from this."""

from prefixgate_worker.kv.miss_reasons import MissMemory
from prefixgate_worker.policy.events import Dropped
from prefixgate_worker.stats import Stats
from prefixgate_worker.vllm.mirror import Mirror


class History:
    def __init__(self, mirror: Mirror, stats: Stats) -> None:
        self.misses = MissMemory(mirror.clock)
        self.mirror = mirror
        self.stats = stats
        self._events = mirror.events.subscribe()

    def catch_up(self) -> None:
        """Records the blocks that the mirror has dropped since the last call."""
        for event in self._events.take():
            if isinstance(event, Dropped):
                self.misses.dropped(event)
                self.stats.dropped(event)

    def purge(self, tenant: str, scope_id: bytes) -> int:
        """Drops a scope's blocks from the mirror, and returns how many there were."""
        num_blocks = self.mirror.purge(tenant, scope_id)
        self.catch_up()
        self.misses.purged(tenant, scope_id, had_blocks=bool(num_blocks))
        return num_blocks
