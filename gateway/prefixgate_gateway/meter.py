"""Adds up usage in memory, for the ledger to take."""

import operator
import time
from dataclasses import dataclass
from typing import NamedTuple

from prefixgate_gateway.job import Job

_HOUR = 3600


class Line(NamedTuple):
    hour: int  # when it begins, in seconds since 1970
    tenant: str  # its full name
    key_id: str
    model: str


class Counts(NamedTuple):
    """See prefixgate.v1.UsageRow."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    warm_tokens: int = 0


_NOTHING = Counts()


@dataclass(slots=True)
class _Running:
    hour: int
    key_id: str
    warms: bool
    counted: Counts = _NOTHING


class Meter:
    def __init__(self) -> None:
        self.lines: dict[Line, Counts] = {}  # Whoever takes one removes it.
        self._running: dict[Job, _Running] = {}

    def begin(self, job: Job, key_id: str, *, warms: bool) -> None:
        self._running[job] = _Running(int(time.time()) // _HOUR * _HOUR, key_id, warms)

    def end(self, job: Job) -> None:
        self._count(job, self._running.pop(job))

    def catch_up(self) -> None:
        """Counts running requests as far as they have got, or a kill would lose a whole stream."""
        for job, running in self._running.items():
            self._count(job, running)

    def _count(self, job: Job, running: _Running) -> None:
        """A difference can be negative: a request that moves may find less cached."""
        if (now := _counts(job, running.warms)) != running.counted:
            line = Line(running.hour, job.tenant, running.key_id, job.model)
            total = map(operator.add, self.lines.get(line, _NOTHING), now)
            self.lines[line] = Counts._make(map(operator.sub, total, running.counted))
            running.counted = now


def _counts(job: Job, warms: bool) -> Counts:
    usage = job.usage()
    if warms:
        return Counts(warm_tokens=usage.prompt_tokens - usage.cached_tokens)
    requests = int(job.is_taken_up)
    return Counts(requests, usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
