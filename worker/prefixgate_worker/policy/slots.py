"""Divides a batch's slots among tenants by weight. A sequence needs a slot to be in a step.

When the batch is full, a tenant with several slots loses one to a tenant with fewer. When no tenant
has more than one, the tenants can take turns: a sequence skips a step, and keeps its blocks.
"""

import heapq
from collections.abc import Callable
from typing import Generic

from prefixgate_worker.policy.prefix_cache import PrefixCache
from prefixgate_worker.policy.protocols import Seq
from prefixgate_worker.policy.queues import Queues, TenantQueue


class Slots(Generic[Seq]):
    def __init__(
        self, queues: Queues[Seq], cache: PrefixCache, num_slots: int, *, take_turns: bool = True
    ) -> None:
        """Without `take_turns`, every running sequence has a slot, and `assign` is not needed."""
        self.num_slots = num_slots
        self.holders: set[TenantQueue[Seq]] = set()  # whose running sequences are in this step
        self._queues = queues
        self._cache = cache
        self._take_turns = take_turns
        self._largest: tuple[int, TenantQueue[Seq] | None] = (-1, None)  # with the queues' version

    def is_held_by(self, queue: TenantQueue[Seq]) -> bool:
        """Returns whether the tenant's running sequences are in this step."""
        return not self._take_turns or queue in self.holders

    def assign(self, is_stalled: Callable[[Seq], bool]) -> None:
        """Sets `holders` for a new step, to the running tenants that have had the fewest steps.

        A tenant whose running sequences are all stalled could not use a slot, so it comes last.
        """

        def priority(queue: TenantQueue[Seq]) -> tuple[bool, float]:
            return all(map(is_stalled, queue.running)), queue.steps_served

        running = [queue for queue in self._queues if queue.running]
        if len(running) > self.num_slots:
            running = heapq.nsmallest(self.num_slots, running, key=priority)
        self.holders, self._largest = set(running), (-1, None)

    def tenant_to_preempt(self, queue: TenantQueue[Seq]) -> TenantQueue[Seq] | None:
        """Returns the tenant that must give up a slot so that `queue` can start a sequence.

        The result is `queue` itself if a slot is vacant, and None if `queue` has to wait.
        """
        if self._queues.num_running < self.num_slots:
            return queue
        weight = self._queues.weight
        largest = self._largest_holder()
        if queue.running:
            keeps = (len(largest.running) - 1) / weight(largest) if largest else 0
            return largest if keeps >= (len(queue.running) + 1) / weight(queue) else None
        if largest:
            return largest
        if not (self._take_turns and self._pool_fits_another_sequence()):
            return None
        holders = [each for each in self.holders if each.running]
        if len(holders) < self.num_slots:
            return queue
        most_served = max(holders, key=lambda each: each.steps_served)
        return most_served if most_served.steps_served > queue.steps_served else None

    def _largest_holder(self) -> TenantQueue[Seq] | None:
        """Returns the tenant that would keep the most slots for its weight after losing one."""
        queues = self._queues
        if self._largest[0] != queues.version:
            several = (each for each in queues if len(each.running) > 1 and self.is_held_by(each))
            largest = max(
                several, key=lambda q: (len(q.running) - 1) / queues.weight(q), default=None
            )
            self._largest = (queues.version, largest)
        return self._largest[1]

    def _pool_fits_another_sequence(self) -> bool:
        """Returns whether one more sequence may run beyond the number of slots.

        A sequence that skips steps keeps its blocks, and every running sequence must have room to
        grow.
        """
        num_extra = self._queues.num_running - self.num_slots
        if num_extra <= self.num_slots // 8:
            return True
        return self._cache.quotas.num_referenced() < self._cache.pool.num_blocks // 2
