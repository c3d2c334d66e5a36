"""The workers that this gateway can reach, and which of them may get traffic."""

import asyncio
from collections import Counter
from collections.abc import Callable
from typing import Any

import grpc
import structlog

from prefixgate.internal.rpc import released
from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.rpc.discovery import discover
from prefixgate.internal.rpc.multiplex import Multiplexer
from prefixgate.internal.rpc.stubs import WorkerStub
from prefixgate.internal.runtime.outage import Outage
from prefixgate.internal.runtime.serving import Detached
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_gateway.abilities import Ability

SILENCE_SECONDS = 4.0  # Workers speak at least once a second.
_SILENCE_SLICES = 4
_RETRY_SECONDS = 0.1

log = structlog.get_logger()


class Worker:
    def __init__(self, address: str, channel: grpc.aio.Channel, dialer: Dialer) -> None:
        self.address = address
        self.channel = channel
        self.metadata = dialer.metadata
        self.stub = WorkerStub(channel)
        self.runs = Multiplexer(dialer, channel)
        self.status = pb.WatchResponse(problem="not reached yet")
        self.problem = self.status.problem  # why it gets no traffic; empty when it does
        self.abilities = released.abilities_of(self.status)
        self.outage = Outage()
        self.has_served = False
        self.own_load = 0  # from this gateway's requests; `status` has the other gateways'
        self.on_lost: set[Callable[[], object]] = set()  # one for each request that it is running
        self.retired = False  # it has left DNS

    @property
    def id(self) -> str:
        return self.status.worker_id

    @property
    def load(self) -> int:
        return self.own_load + self.status.load_tokens


class Fleet:
    def __init__(
        self,
        gateway_id: str,
        dialer: Dialer,
        block_size: int,
        tokenizer_fingerprint: str,
        on_change: Callable[[], None],
    ) -> None:
        """`on_change` is called when the first worker starts serving, or the last one stops."""
        self.gateway_id = gateway_id
        self.workers: dict[str, Worker] = {}  # by address
        self.serving: dict[str, Worker] = {}  # by id
        self.context_tokens = 0
        self.public_prefixes: list[bytes] = []  # those held by every serving worker that can
        self._on_change = on_change
        self._dialer = dialer
        self._block_size = block_size
        self._tokenizer_fingerprint = tokenizer_fingerprint
        self._weights = ""
        self._declared: list[bytes] = []
        self._tasks = Detached()

    async def run(self, addresses: str) -> None:
        try:
            async for replicas in discover(addresses):
                for address, worker in self.workers.items():
                    worker.retired = address not in replicas
                for address in replicas.keys() - self.workers.keys():
                    channel = self._dialer.open(address, replicas[address])
                    worker = Worker(address, channel, self._dialer)
                    self.workers[address] = worker
                    self._tasks.start(self._follow(worker))
                self._review()
        finally:
            await self._tasks.close()

    def declare_public(self, prefixes: list[bytes]) -> None:
        """Has every worker compute `prefixes`. Requests use them once all have."""
        if prefixes != self._declared:
            self._declared = prefixes
            for worker in self.workers.values():
                worker.status.public_state = pb.PUBLIC_STATE_UNSPECIFIED

    def able_to(self, needs: set[Ability]) -> dict[str, Worker]:
        return {i: worker for i, worker in self.serving.items() if needs <= worker.abilities}

    def why_none_serve(self) -> str:
        """For callers, so without addresses."""
        problems = {worker.problem.partition(":")[0] for worker in self.workers.values()}
        return f"no worker is available ({', '.join(sorted(problems)) or 'none found'})"

    async def _follow(self, worker: Worker) -> None:
        """Watches a worker until it has left DNS and is gone. Till then a purge must reach it."""
        async with worker.channel:
            while True:
                try:
                    await self._watch(worker)
                except (grpc.aio.AioRpcError, OSError) as error:
                    worker.status.problem = f"unreachable: {_describe(error)}"
                    self._review()
                    # A frozen worker's calls would never fail by themselves.
                    for interrupt in list(worker.on_lost):
                        interrupt()
                    if worker.retired:
                        del self.workers[worker.address]
                        return
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _watch(self, worker: Worker) -> None:
        """Returns when there is a reason to start again."""
        declared = self._declared
        request = pb.WatchRequest(gateway_id=self.gateway_id, public_prefixes=declared)
        call = worker.stub.Watch(request, metadata=worker.metadata)
        try:
            while True:
                status = await _read_unless_silent(call)
                if not isinstance(status, pb.WatchResponse):
                    raise ConnectionError("it stopped")
                if declared is not self._declared:
                    return
                worker.has_served &= status.worker_id == worker.id
                worker.status, worker.abilities = status, released.abilities_of(status)
                self._review()
        finally:
            call.cancel()

    def _review(self) -> None:
        problems = {worker: self._own_problem(worker) for worker in self.workers.values()}
        # One answer whichever worker gives it: during a rollout, the commoner weights serve.
        votes = Counter(w.status.weights_fingerprint for w, why in problems.items() if not why)
        self._weights = max(votes, key=lambda w: (votes[w], w == self._weights), default="")
        for worker, problem in problems.items():
            if not problem and (weights := worker.status.weights_fingerprint) != self._weights:
                problem = f"incompatible: weights and dtype {weights}, others have {self._weights}"
            if problem != worker.problem:
                _log_change(worker, problem)
            worker.problem = problem
            worker.has_served |= not problem

        was_serving = bool(self.serving)
        self.serving = {worker.id: worker for worker in problems if not worker.problem}
        statuses = [worker.status for worker in self.serving.values()]
        self.context_tokens = min((status.context_tokens for status in statuses), default=0)
        holders = self.able_to({pb.ABILITY_PUBLIC_PREFIXES}).values()
        states = {worker.status.public_state for worker in holders}
        if pb.PUBLIC_STATE_REFUSED in states or (self.serving and not holders):
            self.public_prefixes = []
        elif states == {pb.PUBLIC_STATE_HELD}:
            self.public_prefixes = self._declared
        if was_serving != bool(self.serving):
            self._on_change()

    def _own_problem(self, worker: Worker) -> str:
        status = worker.status
        if status.problem:
            return status.problem
        if worker.retired:
            return "no longer in DNS"
        if status.block_size != self._block_size:
            return f"incompatible: block size {status.block_size}, not {self._block_size}"
        if status.tokenizer_fingerprint != self._tokenizer_fingerprint:
            # The names alone prove nothing: a path and a hub name can be one model.
            whose = f", that of {status.declaration.model}" if status.declaration.model else ""
            return (
                f"incompatible: another tokenizer{whose}; give it the same --model and --revision"
            )
        holds_public = pb.ABILITY_PUBLIC_PREFIXES in worker.abilities
        if holds_public and not status.public_state and not worker.has_served:
            return "computing the public prefixes"
        return ""


async def _read_unless_silent(call: Any) -> object:
    """Waits in slices, so that a pause of this process does not pass for every worker's silence."""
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


def _log_change(worker: Worker, problem: str) -> None:
    fields = {"address": worker.address, "worker_id": worker.id}
    if model := worker.status.declaration.model:
        fields["model"] = model
    if not problem:
        worker.outage.end()
        log.info("worker serving", **fields)
    elif worker.outage.is_news(problem):
        is_fault = worker.id and problem.startswith(("unreachable", "incompatible"))
        (log.warning if is_fault else log.info)("worker not serving", problem=problem, **fields)
