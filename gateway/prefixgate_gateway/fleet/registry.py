"""Finds and watches every worker, and keeps each in the fleet of the model that it serves."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import grpc

from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.rpc.discovery import discover
from prefixgate.internal.rpc.protocol import is_mismatch
from prefixgate.internal.runtime.serving import Detached, background
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_gateway.fleet.capabilities import capabilities_of
from prefixgate_gateway.fleet.membership import fleet_for
from prefixgate_gateway.fleet.model_fleet import ModelFleet
from prefixgate_gateway.fleet.purge_follower import PurgeFollower
from prefixgate_gateway.fleet.quota_feed import QuotaFeed
from prefixgate_gateway.fleet.worker import NOT_REACHED, Problem, Worker

SILENCE_SECONDS = 4.0  # Workers speak at least once a second.
_SILENCE_SLICES = 4
_RETRY_SECONDS = 0.1


class WorkerRegistry:
    def __init__(
        self,
        gateway_id: str,
        dialer: Dialer,
        fleets: Sequence[ModelFleet],
        quotas: QuotaFeed | None,
        purges: PurgeFollower,
    ) -> None:
        self.workers: dict[str, Worker] = {}  # by address, those of no fleet included
        self.fleets = fleets
        self._gateway_id = gateway_id
        self._dialer = dialer
        self._quotas = quotas
        self._purges = purges
        self._by_model = {fleet.model.name: fleet for fleet in fleets}
        self._presumed = fleets[0] if len(fleets) == 1 else None  # before a worker has spoken
        self._unanswered: set[str] = set()
        self._first_unheard: set[str] | None = None  # of the workers that the first lookup found
        self._tasks = Detached()

    @property
    def num_serving(self) -> int:
        return sum(fleet.num_serving for fleet in self.fleets)

    @property
    def num_gateways(self) -> int:
        """How many gateways there are, this one included, as the serving workers last said."""
        serving = (worker for fleet in self.fleets for worker in fleet.serving.values())
        return max((worker.status.num_gateways for worker in serving), default=0) or 1

    @property
    def may_await_upgrade(self) -> bool:
        """Whether some model has yet to be served, because its workers are of another release.

        It is also true at start, until each worker has answered or has failed to.
        """
        return self._first_unheard != set() or any(
            worker.speaks_another_protocol
            for fleet in self.fleets
            if not fleet.has_served
            for worker in fleet.workers.values()
        )

    def blind_spot(self) -> str:
        """Returns why a model may have workers that this gateway cannot find, if it may."""
        empty = [fleet.model.name for fleet in self.fleets if not fleet.workers]
        if not (empty and self._unanswered):
            return ""
        names = ", ".join(sorted(self._unanswered))
        return f"no worker of {', '.join(empty)} is known, and the lookup of {names} fails"

    async def run(self, addresses: str) -> None:
        """Follows `addresses` in DNS, and watches each worker that appears there."""
        try:
            async for replicas in discover(addresses, self._unanswered):
                if self._first_unheard is None:
                    self._first_unheard = {*replicas}
                for address, worker in self.workers.items():
                    worker.retired = address not in replicas
                for address in replicas.keys() - self.workers.keys():
                    channel = self._dialer.open(address, replicas[address])
                    self.workers[address] = worker = Worker(address, channel, self._dialer)
                    self._move(worker, self._presumed)
                    self._tasks.start(self._follow(worker))
                for fleet in self.fleets:
                    fleet.review()
        finally:
            await self._tasks.close()

    async def _follow(self, worker: Worker) -> None:
        """Watches a worker until it has left DNS and is gone. Till then a purge must reach it."""
        fleet = self._presumed
        polling = self._purges.follow(worker, partial(self._review_member, worker))
        async with worker.channel, background(self._send_quotas(worker), polling):
            while True:
                try:
                    await self._watch(worker, fleet)
                    fleet = self._by_model.get(worker.model)
                except (grpc.aio.AioRpcError, OSError) as error:
                    worker.refuses_protocol = is_mismatch(error)
                    worker.unreachable = Problem("unreachable", _describe(error), is_fault=True)
                    self._review(worker)
                    # A frozen worker's calls would never fail by themselves.
                    for interrupt in list(worker.on_lost):
                        interrupt()
                    if worker.retired:
                        self._move(worker, None)
                        del self.workers[worker.address]
                        return
                    fleet = self._presumed  # Another model's worker may be the next to answer.
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _send_quotas(self, worker: Worker) -> None:
        def report(has_quotas: bool) -> None:
            if worker.awaits_quotas == has_quotas:
                worker.awaits_quotas = not has_quotas
                self._review_member(worker)

        if self._quotas:
            worker.awaits_quotas = True
            await self._quotas.keep_sending(worker.channel, report)

    async def _watch(self, worker: Worker, fleet: ModelFleet | None) -> None:
        """Reads the worker's statuses, and has it hold the fleet's public prefixes.

        Returns when the worker should hold other prefixes, which takes a new call.
        """
        declared = fleet.declared_prefixes if fleet else []
        request = pb.WatchRequest(
            gateway_id=self._gateway_id,
            public_prefixes=declared,
            public_sealing_key=fleet.public_sealing_key if fleet else b"",
        )
        call = worker.stub.Watch(request, metadata=worker.metadata)
        try:
            while True:
                status = await _read_unless_silent(call)
                if not isinstance(status, pb.WatchResponse):
                    raise ConnectionError("it stopped")
                if fleet and declared is not fleet.declared_prefixes:
                    return
                own, mismatch = fleet_for(status, self.fleets)
                if own is not fleet:  # Its state is that of another model's prefixes.
                    status.public_state = pb.PUBLIC_STATE_UNSPECIFIED
                worker.has_served &= status.worker_id == worker.id
                worker.status, worker.capabilities = status, capabilities_of(status)
                worker.unreachable = None
                self._move(worker, own)
                self._review(worker, mismatch)
                if own is not fleet:
                    return
        finally:
            call.cancel()

    def _move(self, worker: Worker, fleet: ModelFleet | None) -> None:
        former = self._by_model.get(worker.model)
        if former is fleet:
            return
        if former:
            del former.workers[worker.address]
            former.review()
        worker.model = fleet.model.name if fleet else ""
        if fleet:
            fleet.workers[worker.address] = worker

    def _review_member(self, worker: Worker) -> None:
        """Reviews a worker that is in a fleet. Any other keeps the problem that it has."""
        if worker.model:
            self._review(worker)

    def _review(self, worker: Worker, mismatch: Problem | None = None) -> None:
        if self._first_unheard and worker.unreachable is not NOT_REACHED:
            self._first_unheard.discard(worker.address)
        if worker.model:
            self._by_model[worker.model].review()
        else:
            worker.set_problem(worker.unavailability or mismatch)


async def _read_unless_silent(call: Any) -> object:
    """Returns the next message, or raises TimeoutError after SILENCE_SECONDS.

    It waits in slices, so that a pause of this process is not taken for every worker's silence.
    """
    reading = asyncio.ensure_future(call.read())
    try:
        for _ in range(_SILENCE_SLICES):
            await asyncio.wait([reading], timeout=SILENCE_SECONDS / _SILENCE_SLICES)
            if reading.done():
                return reading.result()
        raise TimeoutError
    finally:
        reading.cancel()


def _describe(error: Exception) -> str:
    if isinstance(error, grpc.aio.AioRpcError):
        return f"{error.code().name} {error.details()}"
    return str(error) or f"silent for {SILENCE_SECONDS:g} s"
