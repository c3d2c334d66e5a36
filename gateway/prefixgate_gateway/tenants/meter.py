"""Turns the progress of running requests into usage for the ledger."""

import asyncio
import operator
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from prefixgate_gateway.request.job import Job, Usage
from prefixgate_gateway.tenants.usage import UsageCounts, UsageKey, add_counts, hour_of

CATCH_UP_SECONDS = 0.25


@dataclass(slots=True)
class _Running:
    hour: int
    key_id: str
    recorded: tuple[int, ...] = (0,) * 6  # its `_progress`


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
        # Requests with the same row and price are added up first, and then billed together.
        groups: dict[object, tuple[Job, _Running, list[Iterable[int]]]] = {}
        for job, running in jobs:
            if (now := _progress(job)) != running.recorded:
                alike = running.hour, job.tenant, running.key_id, job.model, job.rates, job.warms
                _, _, steps = groups.setdefault(alike, (job, running, []))
                steps.append(map(operator.sub, now, running.recorded))
                running.recorded = now
        changes: dict[UsageKey, UsageCounts] = {}
        for job, running, steps in groups.values():
            key = UsageKey(running.hour, job.tenant, running.key_id, job.model)
            if any(change := _counts(job, [*map(sum, zip(*steps, strict=True))])):
                add_counts(changes, key, change)
        if changes:
            self._record(changes)


def _progress(job: Job) -> tuple[int, ...]:
    """Returns whether the request counts, whether its usage is an estimate, and that usage."""
    has_begun = is_estimate = False
    for answer in job.answers:
        has_begun |= bool(answer.worker_id)
        is_estimate |= answer.is_estimate
    return has_begun, is_estimate, *job.usage()


def _counts(job: Job, progress: Sequence[int]) -> UsageCounts:
    """Returns the row for the progress of requests that are billed as `job` is."""
    requests, estimated, *tokens = progress
    bill = job.bill(usage := Usage(*tokens))
    if job.warms:
        computed = usage.prompt_tokens - usage.cached_tokens
        return UsageCounts(warm_tokens=computed, estimated_requests=estimated, cost=bill.cost)
    billed = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
    return UsageCounts(requests, *billed, 0, estimated, *bill)
