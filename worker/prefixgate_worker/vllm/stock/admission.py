"""Lets requests into vLLM by tenant weight, so that a flood queues here and not there.

vLLM serves in order of arrival, and takes no request back. So two things are rationed: the prompt
tokens that it has yet to compute, and the slots of the requests that it is answering.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from prefixgate_worker.request import Request, State

MIN_BUDGET = 256
_MAX_BUDGET = 65_536
_BUDGET_SECONDS = 0.25
# A tenant may have this many times the slots that are still free, which leaves some for others.
_SLOTS_PER_FREE = 8


@dataclass(eq=False)
class _Account:
    tenant: str
    served: float = 0.0  # tokens computed, divided by weight
    waiting: deque[Request] = field(default_factory=deque)
    num_running: int = 0
    num_prefilling: int = 0


class _Prefill(NamedTuple):
    num_tokens: int
    num_ahead: int  # with its own
    started: float
    is_extra: bool  # on the second budget


class Admission:
    def __init__(
        self,
        slots: int,
        budget: int | None,
        weight: Callable[[str], float],
        uncached: Callable[[Request], int],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """Without a `budget`, it follows what vLLM computes in a quarter of a second."""
        self.budget = budget or MIN_BUDGET
        self.num_running = 0
        self._adapts = not budget
        self._slots = slots
        self._weight = weight
        self._uncached = uncached
        self._clock = clock
        self._accounts: dict[str, _Account] = {}
        self._in_line: dict[_Account, None] = {}  # those with requests that wait
        self._admissions: dict[Request, asyncio.Event] = {}
        self._prefills: dict[Request, _Prefill] = {}
        self._level = 0.0  # the most that a tenant had been served when it was admitted

    def join(self, request: Request) -> asyncio.Event:
        """Returns an event that is set when the request may be sent."""
        account = self._accounts.setdefault(request.tenant, _Account(request.tenant))
        if account not in self._in_line:  # Idle time earns no credit.
            account.served = max(account.served, self._level)
        self._in_line[account] = None
        account.waiting.append(request)
        request.state = State.WAITING
        admitted = self._admissions[request] = asyncio.Event()
        self._admit()
        return admitted

    def prefilled(self, request: Request) -> None:
        """Notes that a completion of the request has given its first token."""
        if request not in self._prefills:  # It has kept its slot from an earlier completion.
            return
        _, num_ahead, started, _ = self._prefills[request]
        if self._adapts and num_ahead >= self.budget:  # Less would time vLLM's overhead.
            fitting = num_ahead * _BUDGET_SECONDS / max(self._clock() - started, 1e-6)
            middle = (self.budget + min(fitting, 3 * self.budget)) / 2
            self.budget = int(min(max(middle, MIN_BUDGET), _MAX_BUDGET))
        self._end_prefill(request)
        self._admit()

    def charge(self, request: Request, num_tokens: int) -> None:
        self._accounts[request.tenant].served += num_tokens / self._weight(request.tenant)

    def leave(self, request: Request) -> None:
        if not self._admissions.pop(request, None):
            return
        account = self._accounts[request.tenant]
        if request.state is State.WAITING:
            self._step_out(account, request)
        else:
            self._end_prefill(request)
            account.num_running -= 1
            self.num_running -= 1
        if not self._admissions:
            self._accounts.clear()
        self._admit()

    def _admit(self) -> None:
        while line := self._line():
            pending = sum(each.num_tokens for each in self._prefills.values() if not each.is_extra)
            if pending < self.budget:
                self._level = max(self._level, line[0].served)
                self._start(line[0], is_extra=False)
            elif account := self._may_go_past(line):
                self._start(account, is_extra=True)
            else:
                return

    def _line(self) -> list[_Account]:
        """The tenants that may have another slot, the least served first."""
        weights = {account: self._weight(account.tenant) for account in self._in_line}
        num_free = self._slots - self.num_running
        per_weight = _SLOTS_PER_FREE * num_free / max(weights.values(), default=1)
        line = []
        for account, weight in weights.items():
            if account.num_running < per_weight * weight:
                line.append(account)
            else:  # Time at its limit earns no credit either.
                account.served = max(account.served, self._level)
        return sorted(line, key=lambda each: (each.served, each.num_running))

    def _may_go_past(self, line: list[_Account]) -> _Account | None:
        """Short prompts have a second budget, so that one need not wait for others' long ones."""
        room = self.budget - sum(p.num_tokens for p in self._prefills.values() if p.is_extra)
        for account in line:
            lead = (account.served - line[0].served) * self._weight(account.tenant)
            is_quiet = not account.num_prefilling and lead < self.budget
            if is_quiet and self._uncached(account.waiting[0]) <= room:
                return account
        return None

    def _start(self, account: _Account, *, is_extra: bool) -> None:
        request = account.waiting[0]
        cost = self._uncached(request)
        num_ahead = cost + sum(each.num_tokens for each in self._prefills.values())
        self._step_out(account, request)
        self.charge(request, cost)
        self._prefills[request] = _Prefill(cost, num_ahead, self._clock(), is_extra)
        account.num_prefilling += 1
        account.num_running += 1
        self.num_running += 1
        request.state = State.RUNNING
        self._admissions[request].set()

    def _step_out(self, account: _Account, request: Request) -> None:
        account.waiting.remove(request)
        if not account.waiting:
            del self._in_line[account]

    def _end_prefill(self, request: Request) -> None:
        if self._prefills.pop(request, None):
            self._accounts[request.tenant].num_prefilling -= 1
