"""Turns the progress of running requests into usage for the ledger."""

import asyncio
import operator
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from prefixgate_gateway.request.job import Job
from prefixgate_gateway.tenants.usage import UsageCounts, UsageKey, add_counts, hour_of

CATCH_UP_SECONDS = 0.25
_NOTHING = UsageCounts()


@dataclass(slots=True)
class _Running:
    hour: int
    key_id: str
    recorded: UsageCounts = _NOTHING


class Meter:
    """Passes each request's usage to `record`, a little at a time while the request runs."""

    def __init__(self, record: Callable[[Mapping[UsageKey, UsageCounts]], None]) -> None:
        self._record = record
        self._running: dict[Job, _Running] = {}

    def begin(self, job: Job, key_id: str) -> None:
        """Starts following a request. All of its usage belongs to the current hour."""
        self._running[job] = _Running(hour_of(time.time()), key_id)

    def end(self, job: Job) -> None:
        """Records the rest of a request's usage. Call it before the caller is sent the end."""
        self._record_changes([(job, self._running.pop(job))])

    def catch_up(self) -> None:
        """Records the usage of running requests so far, so that a kill loses no whole stream."""
        self._record_changes(self._running.items())

    async def keep_catching_up(self) -> None:
        while True:
            await asyncio.sleep(CATCH_UP_SECONDS)
            self.catch_up()

    def _record_changes(self, jobs: Iterable[tuple[Job, _Running]]) -> None:
        """Records each request's usage since its last record.

        A change can be negative, since a request that moves to another worker may find less cached.
        """
        changes: dict[UsageKey, UsageCounts] = {}
        for job, running in jobs:
            if (now := _counts(job)) != running.recorded:
                key = UsageKey(running.hour, job.tenant, running.key_id, job.model)
                change = UsageCounts._make(map(operator.sub, now, running.recorded))
                add_counts(changes, key, change)
                running.recorded = now
        if changes:
            self._record(changes)


def _counts(job: Job) -> UsageCounts:
    usage = job.usage()
    estimated = int(any(answer.is_estimate for answer in job.answers))
    bill = job.bill(usage)
    if job.warms:
        computed = usage.prompt_tokens - usage.cached_tokens
        return UsageCounts(warm_tokens=computed, estimated_requests=estimated, cost=bill.cost)
    tokens = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
    return UsageCounts(int(job.has_reached_a_worker), *tokens, 0, estimated, *bill)
