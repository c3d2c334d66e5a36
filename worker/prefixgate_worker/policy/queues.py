"""Weighted fair queueing between tenants.

Each tenant has a queue of sequences and two counters of the service that it has received: tokens
computed, and steps with a slot in the batch. Both are divided by the tenant's weight, and the
tenant with the lowest count goes first. An idle tenant earns no credit.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic

from prefixgate_worker.policy.protocols import Seq
from prefixgate_worker.policy.quotas import Quotas


@dataclass(eq=False)
class TenantQueue(Generic[Seq]):
    tenant: str
    tokens_served: float  # tokens computed, divided by weight
    steps_served: float  # steps with a slot, divided by weight
    running: list[Seq] = field(default_factory=list)  # oldest first
    waiting: deque[Seq] = field(default_factory=deque)


class Queues(Generic[Seq]):
    """The queue of each tenant that has a sequence. Iteration gives the oldest queue first."""

    def __init__(self, quotas: Quotas, *, fair: bool) -> None:
        """Creates empty queues. Unless `fair` is set, all tenants share one queue."""
        self.num_running = 0
        self.version = 0  # changes whenever the running sequences do
        self._quotas = quotas
        self._fair = fair
        self._queues: dict[str, TenantQueue[Seq]] = {}
        # The counters of each tenant that left while others stayed. Leaving must not reset them.
        self._departed: dict[str, tuple[float, float]] = {}
        self._tokens_level = 0.0  # the `tokens_served` that a tenant without a backlog has at least
        self._steps_level = 0.0  # the highest `steps_served` among the latest holders of slots

    def __iter__(self) -> Iterator[TenantQueue[Seq]]:
        return iter(self._queues.values())

    def running(self) -> list[Seq]:
        return [sequence for queue in self for sequence in queue.running]

    def waiting(self) -> list[Seq]:
        return [sequence for queue in self for sequence in queue.waiting]

    def num_waiting(self, tenant: str) -> int:
        queue = self._queues.get(self._key(tenant))
        return len(queue.waiting) if queue else 0

    def of(self, sequence: Seq) -> TenantQueue[Seq]:
        return self._queues[self._key(sequence.tenant)]

    def weight(self, queue: TenantQueue[Seq]) -> float:
        return self._quotas.weight(queue.tenant)

    def add(self, sequence: Seq) -> None:
        """Puts a sequence at the back of its tenant's waiting sequences.

        A tenant that had no queue starts level with the least served tenant that has a backlog.
        """
        key = self._key(sequence.tenant)
        if key not in self._queues:
            tokens, steps = self._departed.pop(key, (0.0, 0.0))
            self._queues[key] = TenantQueue(key, tokens, max(self._steps_level, steps))
        if not (queue := self._queues[key]).waiting:
            queue.tokens_served = max(queue.tokens_served, self._tokens_level)
        queue.waiting.append(sequence)

    def start(self, sequence: Seq) -> None:
        """Moves a sequence from waiting to running."""
        queue = self.of(sequence)
        queue.waiting.remove(sequence)
        queue.running.append(sequence)
        self.num_running += 1
        self.version += 1

    def requeue(self, sequence: Seq) -> None:
        """Moves a running sequence to the front of its tenant's waiting sequences."""
        queue = self.of(sequence)
        queue.running.remove(sequence)
        queue.waiting.appendleft(sequence)
        queue.tokens_served = max(queue.tokens_served, self._tokens_level)
        self.num_running -= 1
        self.version += 1

    def remove(self, sequence: Seq) -> None:
        """Removes a running or waiting sequence, and its tenant's queue if that is then empty."""
        queue = self.of(sequence)
        if sequence in queue.running:
            queue.running.remove(sequence)
            self.num_running -= 1
            self.version += 1
        else:
            queue.waiting.remove(sequence)
        if not queue.running and not queue.waiting:
            del self._queues[queue.tenant]
            self._departed[queue.tenant] = (queue.tokens_served, queue.steps_served)
            if not self._queues:
                self._departed.clear()
                self._tokens_level = 0.0

    def least_served_first(self, among: Iterable[TenantQueue[Seq]]) -> list[TenantQueue[Seq]]:
        """Sorts queues by their tokens served. Of two equal ones, the later in `among` wins."""
        last_first = reversed([*among])
        return sorted(last_first, key=lambda queue: queue.tokens_served)

    def divide(self, num_tokens: int, among: list[TenantQueue[Seq]]) -> dict[TenantQueue[Seq], int]:
        """Divides a step's tokens among some queues by weight, rounding each part up."""
        weights = {queue: self.weight(queue) for queue in among}
        total = sum(weights.values())
        return {queue: math.ceil(num_tokens * weight / total) for queue, weight in weights.items()}

    def charge_tokens(
        self,
        tokens: Mapping[Seq, int],
        wants_more: Callable[[Seq], bool],
        among: list[TenantQueue[Seq]],
        *,
        step_is_full: bool,
    ) -> None:
        """Adds a step's tokens to their tenants' counters.

        `wants_more` says whether a sequence could have used more tokens than the step gave it.
        A tenant that got all it wanted, as in a slow decode, must not save up credit. So its
        counter is raised to that of the least served tenant that wanted more. A queue that is not
        `among` those given is raised when it next has a sequence waiting.
        """
        for sequence, num_tokens in tokens.items():
            queue = self.of(sequence)
            queue.tokens_served += num_tokens / self.weight(queue)
        backlogged = [
            queue.tokens_served
            for queue in (among if step_is_full else ())
            if any(map(wants_more, queue.waiting)) or any(map(wants_more, queue.running))
        ]
        most_served = max((queue.tokens_served for queue in among), default=self._tokens_level)
        level = self._tokens_level = min(backlogged, default=most_served)
        for queue in among:
            # A tenant that is still waiting for its first slot keeps its priority.
            if queue.running or not any(map(wants_more, queue.waiting)):
                queue.tokens_served = max(queue.tokens_served, level)

    def charge_step(self, holders: set[TenantQueue[Seq]]) -> None:
        """Adds one step to the counter of each tenant that holds a slot.

        A tenant without a slot saves up credit for one step at most.
        """
        level = max((queue.steps_served for queue in holders), default=self._steps_level)
        self._steps_level = level
        for queue in self:
            one_step = 1 / self.weight(queue)
            queue.steps_served = max(queue.steps_served, level - one_step)
            if queue in holders:
                queue.steps_served += one_step

    def _key(self, tenant: str) -> str:
        return tenant if self._fair else ""
