"""Gives requests their permits, and reports to Redis what they use, in batches."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from itertools import chain, islice

from prefixgate.internal.config.quotas import KeyQuota, Quota
from prefixgate.internal.runtime.serving import background, wait_for
from prefixgate.internal.v1 import limits_pb2 as pb
from prefixgate_gateway.limits.limiter import RESYNCS_AFTER_A_FAILURE, TenantLimiter
from prefixgate_gateway.limits.permit import Permit, Use
from prefixgate_gateway.request.job import Job

# A batch costs as much as several requests, so batches are at least this far apart.
URGENT_GAP_SECONDS = 0.05  # if an answer waits for more output, or a request may wait for a slot
REPORT_GAP_SECONDS = 0.2
CATCH_UP_SECONDS = 1.0
RESYNC_SECONDS = 0.5
_REPORTS_AT_ONCE = 1000
_RESYNCS_AT_ONCE = 200  # tenants
_IDLE_SECONDS = 600  # after which a tenant is forgotten

# Sends reports, and returns ReportUseResponse.waits.
Send = Callable[[Sequence[pb.Report]], Awaitable[Sequence[float]]]


class FleetLimits:
    def __init__(self, gateway_id: str, send: Send, num_gateways: Callable[[], int]) -> None:
        self.num_gateways = num_gateways
        self._gateway_id = gateway_id
        self._send = send
        self._limiters: OrderedDict[str, TenantLimiter] = OrderedDict()  # least recently used first
        self._permits: set[Permit] = set()
        self._reporting: dict[Permit, None] = {}  # oldest first
        self._has_reports, self._is_urgent = asyncio.Event(), asyncio.Event()
        self._resyncing: dict[TenantLimiter, None] = {}  # likewise

    def limiter(self, tenant: str) -> TenantLimiter:
        """Returns a tenant's limiter, and notes that it is in use."""
        if limiter := self._limiters.get(tenant):
            self._limiters.move_to_end(tenant)
        else:
            limiter = self._limiters[tenant] = TenantLimiter(tenant, self._gateway_id)
        limiter.used_at = time.monotonic()
        return limiter

    def forget(self, tenant: str) -> None:
        """Forgets the hashes of a tenant's recent prompts, for a purge. Its counts stay."""
        if limiter := self._limiters.get(tenant):
            limiter.recent_prefixes.clear()

    def clear(self) -> None:
        """As `forget`, for every tenant."""
        for tenant in self._limiters:
            self.forget(tenant)

    def num_unshared(self) -> int:
        """Returns how many tenants this gateway holds to its own part of their limits."""
        return sum(not limiter.is_shared for limiter in [*self._resyncing])

    def begin(self, job: Job, quota: Callable[[], Quota], key: KeyQuota, digest: str) -> Permit:
        """Returns a request's permit, which is not admitted yet. Give it to `end` in any case.

        `quota` gives the tenant's quotas, which may be edited while the request runs.
        """
        limiter = self.limiter(job.tenant)
        self._permits.add(
            permit := Permit(job, limiter, lambda: limiter.terms(quota(), key, digest), self)
        )
        return permit

    def end(self, permit: Permit) -> None:
        self._permits.discard(permit)
        permit.end()

    def put(self, permit: Permit, *, is_urgent: bool) -> None:
        """Has the permit's report sent with the next batch."""
        self._reporting[permit] = None
        self._has_reports.set()
        if is_urgent:
            self._is_urgent.set()

    def resync(self, limiter: TenantLimiter, *, has_failed: bool) -> None:
        """Has Redis told all that this gateway knows of a tenant, since Redis may lack some."""
        due = RESYNCS_AFTER_A_FAILURE if has_failed else 1
        limiter.resyncs_due = max(limiter.resyncs_due, due)
        self._resyncing[limiter] = None

    async def run(self) -> None:
        async with background(self._keep_reporting(), self._keep_resyncing()):
            while True:
                await asyncio.sleep(CATCH_UP_SECONDS)
                for permit in self._permits:
                    self.limiter(permit.limiter.tenant)
                    if permit.is_admitted:
                        permit.catch_up()
                self._forget_idle_tenants()

    async def finish(self) -> None:
        """Sends the last reports, so that a gateway that stops leaves no slots behind."""
        for _ in range(0, len(self._reporting), _REPORTS_AT_ONCE):
            await self._report()

    async def _keep_reporting(self) -> None:
        """Sends a report at once when the gateway is quiet, and in batches when it is busy."""
        while True:
            await self._has_reports.wait()
            await self._report()
            if len(self._reporting) < _REPORTS_AT_ONCE:
                await asyncio.sleep(URGENT_GAP_SECONDS)
                await wait_for(self._is_urgent, REPORT_GAP_SECONDS - URGENT_GAP_SECONDS)

    async def _report(self) -> None:
        batch: dict[Permit | int, Use] = {}
        for permit in [*islice(self._reporting, _REPORTS_AT_ONCE)]:
            del self._reporting[permit]
            permit.add_use(batch)
        if not self._reporting:
            self._has_reports.clear()
            self._is_urgent.clear()
        sent = {}
        for key, use in batch.items():
            if use.limiter.is_shared:
                sent[key] = use
            elif isinstance(key, Permit):  # A resync will tell Redis the rest.
                key.answer_ask(use.wanted_tokens, -1)
        waits = await self._send([use.report() for use in sent.values()]) if sent else ()
        for (key, use), wait_seconds in zip(sent.items(), waits, strict=True):
            if wait_seconds < 0:
                self.resync(use.limiter, has_failed=True)
            else:
                use.limiter.confirm(use.ended_slots)
            if isinstance(key, Permit):
                key.answer_ask(use.wanted_tokens, wait_seconds)

    async def _keep_resyncing(self) -> None:
        while True:
            await asyncio.sleep(RESYNC_SECONDS)
            waiting = [*self._resyncing]
            for start in range(0, len(waiting), _RESYNCS_AT_ONCE):
                if not await self._resync(waiting[start : start + _RESYNCS_AT_ONCE]):
                    break  # Redis is still away. The next try starts with other tenants.

    async def _resync(self, limiters: Sequence[TenantLimiter]) -> bool:
        """Sends these tenants' windows and slots. Returns whether Redis took any."""
        now = time.monotonic()
        reports = {limiter: limiter.resync(now) for limiter in limiters}
        ended_slots = {limiter: limiter.ended_slots() for limiter in limiters}
        for permit in chain(self._permits, self._reporting):
            if permit.limiter in reports:
                permit.drop_unreported()
        waits = iter(await self._send([each for own in reports.values() for each in own]))
        has_answered = False
        for limiter, own in reports.items():
            del self._resyncing[limiter]
            if min(islice(waits, len(own))) >= 0:
                has_answered = True
                limiter.confirm(ended_slots[limiter])
                limiter.resyncs_due -= 1
            else:
                limiter.resyncs_due = RESYNCS_AFTER_A_FAILURE
            if limiter.resyncs_due and self._limiters.get(limiter.tenant) is limiter:
                self._resyncing[limiter] = None
        return has_answered

    def _forget_idle_tenants(self) -> None:
        oldest = time.monotonic() - _IDLE_SECONDS
        while self._limiters and next(iter(self._limiters.values())).used_at < oldest:
            self._limiters.popitem(last=False)
