"""Carries out purges in the order given, a slice in each step, and collects the ranks' receipts."""

from collections import deque
from typing import NamedTuple

from prefixgate_worker.vllm_plugin.blocks import Blocks
from prefixgate_worker.vllm_plugin.protocol import Purged
from prefixgate_worker.vllm_plugin.rank_work import RankWork
from prefixgate_worker.vllm_plugin.reports import Reports
from prefixgate_worker.vllm_plugin.scheduler import Scheduler

SLICE_BLOCKS = 2048  # Other tenants' steps run between slices.


class _Purge(NamedTuple):
    tenant: str
    scope_id: bytes
    call: int | None  # None if nobody waits for the receipt


class Erasure:
    def __init__(
        self, blocks: Blocks, scheduler: Scheduler, work: RankWork, reports: Reports
    ) -> None:
        self.pending: deque[_Purge] = deque()
        self._blocks = blocks
        self._blocked = scheduler.blocked
        self._work = work
        self._reports = reports

    def add(self, tenant: str, scope_id: bytes, call: int | None) -> None:
        """Queues the purge of a scope whose requests have ended."""
        # A request admitted now could reference an old block, and keep it from being freed.
        self._blocked[tenant] += 1
        self._blocks.pins.purge(tenant, scope_id)
        self.pending.append(_Purge(tenant, scope_id, call))

    def forget_calls(self) -> None:
        self.pending = deque(purge._replace(call=None) for purge in self.pending)

    def advance(self) -> None:
        left, calls = SLICE_BLOCKS, []
        while self.pending:
            tenant, scope_id, call = self.pending[0]
            if not (left := left - self._blocks.cache.purge(tenant, scope_id, left)):
                break
            self.pending.popleft()
            self._blocked[tenant] -= 1
            if not self._blocked[tenant]:
                del self._blocked[tenant]
            if call is not None:
                calls.append(call)

        def send_receipts(ranks: list[int]) -> None:
            for call in calls:
                self._reports.add(Purged(call, ranks))

        if calls:
            self._work.call("confirm", then=send_receipts)
