"""Counts each tenant's inputs of about the last 15 minutes, by miss reason."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from prefixgate.v1 import gateway_pb2 as pb

# The newest interval is still filling, so the counts cover the last 12 to 15 minutes.
_INTERVAL_SECONDS = 180
_NUM_INTERVALS = 5


@dataclass(slots=True)
class _Counts:
    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0


_Interval = dict[str, defaultdict["pb.MissReason.ValueType", _Counts]]  # by tenant, then by reason


class RecentInputs:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._intervals: dict[int, _Interval] = {}  # by their number since the clock's start

    def count(
        self, tenant: str, reason: "pb.MissReason.ValueType", prompt_tokens: int, cached_tokens: int
    ) -> None:
        interval = self._current_interval()
        if tenant not in interval:
            interval[tenant] = defaultdict(_Counts)
        counts = interval[tenant][reason]
        counts.requests += 1
        counts.prompt_tokens += prompt_tokens
        counts.cached_tokens += cached_tokens

    def forget(self, tenant: str) -> None:
        for interval in self._intervals.values():
            interval.pop(tenant, None)

    def add_to(self, statuses: Iterable[pb.CacheStatus]) -> None:
        """Sets the recent figures in each tenant's status. The reasons are in no order."""
        self._current_interval()
        for status in statuses:
            misses: dict[int, pb.Misses] = {}
            for interval in self._intervals.values():
                for reason, counts in interval.get(status.tenant, {}).items():
                    status.recent_prompt_tokens += counts.prompt_tokens
                    status.recent_cached_tokens += counts.cached_tokens
                    if reason == pb.MISS_REASON_NONE:
                        continue
                    if reason not in misses:
                        misses[reason] = status.recent_misses.add(reason=reason)
                    misses[reason].requests += counts.requests
                    misses[reason].missed_tokens += counts.prompt_tokens - counts.cached_tokens

    def _current_interval(self) -> _Interval:
        """Returns the newest interval. When one begins, those that are too old are dropped."""
        now = int(self._clock() // _INTERVAL_SECONDS)
        if now not in self._intervals:
            kept = {n: each for n, each in self._intervals.items() if n > now - _NUM_INTERVALS}
            self._intervals = kept | {now: {}}
        return self._intervals[now]
