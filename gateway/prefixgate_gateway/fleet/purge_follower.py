"""Applies every purge to what this gateway holds: its requests and its memos of prompts.

A purge that another gateway took arrives through the workers, which this gateway polls. Each reply
renews its lease. When the lease runs out, purges stop waiting for this gateway, so it stops all
of its requests and empties its memos.
"""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from typing import Protocol

import grpc

from prefixgate.internal.rpc import purge_lease
from prefixgate.internal.v1 import purges_pb2 as pb
from prefixgate_gateway.fleet.worker import Worker
from prefixgate_gateway.request.job import Job

_POLLS_PER_LEASE = 10
_RETRY_SECONDS = 0.1
_LEAVE_SECONDS = 0.5


class Memo(Protocol):
    """Something that remembers parts of tenants' prompts."""

    def forget(self, tenant: str) -> None: ...

    def clear(self) -> None: ...


class PurgeFollower:
    def __init__(self, gateway_id: str, jobs: Collection[Job], memos: Sequence[Memo]) -> None:
        """`jobs` is the live set of the requests that the gateway has admitted."""
        self._gateway_id = gateway_id
        self._jobs = jobs
        self._memos = memos
        self._workers: set[Worker] = set()
        self._applied: OrderedDict[bytes, float] = OrderedDict()  # when, by the purge's id
        self._started_at = self._renewed_at = time.monotonic()

    def apply(self, purges: Sequence[pb.Purge]) -> pb.Confirmation:
        """Stops the matching requests, and forgets the tenants' prompts."""
        for purge in purges:
            if purge.id not in self._applied:  # A late copy must not end newer requests.
                self._applied[purge.id] = time.monotonic()
                self._purge(purge.tenant, purge.scope_id)
        tenants = {purge.tenant for purge in purges}
        purged = (job for job in self._jobs if job.tenant in tenants and job.purged)
        return pb.Confirmation(
            lease_ids=[each.lease_id for job in purged for each in job.answers if each.lease_id],
            worker_ids=[each.id for each in self._workers if each.has_served and each.is_watched],
        )

    def forget_prompts(self, tenant: str) -> None:
        """Empties the tenant's part of every memo."""
        for memo in self._memos:
            memo.forget(tenant)

    async def run(self) -> None:
        """Checks the lease regularly, since it can run out while no worker answers."""
        while True:
            await asyncio.sleep(purge_lease.LEASE_SECONDS / _POLLS_PER_LEASE)
            self._check_lease()
            oldest = time.monotonic() - 2 * purge_lease.REPLAY_SECONDS
            while self._applied and next(iter(self._applied.values())) < oldest:
                self._applied.popitem(last=False)

    async def follow(self, worker: Worker, on_caught_up: Callable[[], None]) -> None:
        """Polls one worker until cancelled. The worker gets no requests before its first reply."""
        self._workers.add(worker)
        try:
            await self._poll(worker, on_caught_up)
        finally:
            self._workers.discard(worker)
            request = pb.LeaveRequest(gateway_id=self._gateway_id)
            with contextlib.suppress(grpc.aio.AioRpcError):
                await worker.relay.Leave(request, metadata=worker.metadata, timeout=_LEAVE_SECONDS)

    async def _poll(self, worker: Worker, on_caught_up: Callable[[], None]) -> None:
        request = pb.PollRequest(gateway_id=self._gateway_id)
        while True:
            sent_at, lease_seconds = time.monotonic(), purge_lease.LEASE_SECONDS
            request.uptime_seconds = sent_at - self._started_at
            try:
                reply = await worker.relay.Poll(
                    request, metadata=worker.metadata, timeout=lease_seconds
                )
            except grpc.aio.AioRpcError:
                request.wait_seconds = 0
                await asyncio.sleep(_RETRY_SECONDS)
                continue
            self._check_lease()
            # From when the poll was sent, as the reply may have waited while this process froze.
            self._renewed_at = max(self._renewed_at, sent_at)
            request = pb.PollRequest(
                gateway_id=self._gateway_id,
                worker_id=reply.worker_id,
                num_announced=reply.num_announced,
                confirmation=self.apply(reply.purges) if reply.purges else None,
                wait_seconds=lease_seconds / _POLLS_PER_LEASE if self._has_lease() else 0,
            )
            if worker.relay_id != reply.worker_id:
                worker.relay_id = reply.worker_id
                on_caught_up()

    def _purge(self, tenant: str, scope_id: bytes) -> None:
        self.forget_prompts(tenant)
        for job in self._jobs:
            if job.tenant == tenant:
                job.purge(scope_id)

    def _has_lease(self) -> bool:
        return time.monotonic() - self._renewed_at < purge_lease.LEASE_SECONDS

    def _check_lease(self) -> None:
        if not self._has_lease():
            for memo in self._memos:
                memo.clear()
            for job in self._jobs:
                job.may_have_missed_a_purge = True
