"""Runs an answer on a worker, and moves it to another if that one fails or has no room."""

import asyncio
import time
from dataclasses import dataclass, field

import structlog

from prefixgate.internal.cache.hashing import TOKEN_BYTES, pack_tokens
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime import tracing
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_gateway.fleet import capabilities
from prefixgate_gateway.fleet.attempt import Attempt, Receiver, WorkerFailed, first_window
from prefixgate_gateway.fleet.capabilities import Capability
from prefixgate_gateway.fleet.model_fleet import ModelFleet
from prefixgate_gateway.fleet.router import Route, Router
from prefixgate_gateway.fleet.worker import Worker
from prefixgate_gateway.prompt.prompt import Prompt
from prefixgate_gateway.request.job import Answer, Job
from prefixgate_gateway.telemetry.metrics import GatewayMetrics
from prefixgate_gateway.tenants.caller import Caller

_MAX_FAILURES = 4  # A request that crashes workers must not go on to crash them all.
_REPLACEMENT_WAIT_SECONDS = 5.0
_MIN_OMITTED_BLOCKS = 64  # Leaving fewer out would save too little to risk sending twice.
_NO_ROOM = (Kind.WORKER_FULL, Kind.DOES_NOT_FIT)  # Another worker may have room.

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Work:
    """What a request asks of whichever worker runs it. Without `max_tokens` it only caches."""

    prompt: Prompt
    max_tokens: int = 0
    sampling: pb.Sampling = field(default_factory=pb.Sampling)
    pin_seconds: int = 0
    logprobs: bool = False
    may_end_early: bool = False  # The gateway may end the answer before the worker does.


@dataclass(slots=True)
class _Retries:
    """What an answer's earlier attempts have shown."""

    avoided: set[str] = field(default_factory=set)  # the workers that have had it, by id
    num_failures: int = 0
    fits_nowhere: bool = True  # No refusal so far was for a shortage that passes.

    def count_failure(self) -> None:
        """Counts a failed worker. Raises Refusal when there have been too many."""
        self.num_failures += 1
        if self.num_failures == _MAX_FAILURES:
            problem = f"{self.num_failures} workers failed while running the request"
            raise Refusal(Kind.UNAVAILABLE, problem) from None


class Dispatcher:
    def __init__(
        self,
        gateway_id: str,
        fleet: ModelFleet,
        router: Router,
        metrics: GatewayMetrics,
        *,
        waives_quotas: bool,
    ) -> None:
        self._waived = {pb.CAPABILITY_QUOTAS} if waives_quotas else set()
        self._gateway_id = gateway_id
        self._fleet = fleet
        self._router = router
        self._block_size = fleet.model.block_size
        self._metrics = metrics

    async def run(self, caller: Caller, answer: Answer, work: Work, receive: Receiver) -> None:
        """Runs an answer to its end, which may come before `max_tokens`. Raises Refusal."""
        retries = _Retries()
        while True:
            allowed = await first_window(caller, work.max_tokens - len(answer.generated))
            route = await self._route(caller, answer, work, retries.avoided)
            retries.avoided.add(route.worker_id)
            try:
                with tracing.span("dispatch", "CLIENT"):
                    await self._attempt(caller, answer, work, route, allowed, receive)
                return
            except WorkerFailed as failure:
                _log_failure(caller.job, route, failure)
                if _is_complete(answer.generated, work):
                    return
                retries.count_failure()
                self._metrics.resumed.inc()
            except Refusal as refusal:
                if refusal.kind not in _NO_ROOM:
                    raise
                retries.fits_nowhere &= refusal.kind is Kind.DOES_NOT_FIT
                if not self._has_untried_worker(caller, answer, work, retries.avoided):
                    if retries.fits_nowhere and answer.generated:
                        return  # It has outgrown every worker, so it ends here.
                    raise
                if work.pin_seconds:
                    answer.discard_input()

    async def _route(self, caller: Caller, answer: Answer, work: Work, avoided: set[str]) -> Route:
        """Chooses the worker for the next attempt. Raises Refusal if a purge came meanwhile."""
        job, num_done = caller.job, len(answer.generated)
        num_left = work.max_tokens - num_done
        while True:
            workers = await self._candidates(self._needs(caller, answer, work), avoided)
            if answer.leader and work.prompt.uses_cache and answer.leader.worker_id in workers:
                # That worker has just computed the input, which the index may not know yet.
                workers = {answer.leader.worker_id: workers[answer.leader.worker_id]}
            route = await self._router.route(
                job.tenant,
                work.prompt,
                self._block_size,
                workers,
                num_done,
                num_left,
                caller.permit,
            )
            # A worker that left while the index was asked may have its channel closed.
            if not (job.purged or route.worker.retired):
                return route
            route.set_load(0)
            self._router.release(job.tenant, route)
            _check_not_purged(job)

    def _needs(self, caller: Caller, answer: Answer, work: Work) -> set[Capability]:
        pins, resumes = bool(work.pin_seconds), bool(answer.generated)
        needs = capabilities.needed(caller.account.quota, work.sampling, pins=pins, resumes=resumes)
        if work.prompt.num_shared_blocks:
            needs.add(pb.CAPABILITY_SHARED_INSTRUCTIONS)
        return needs - self._waived

    def _has_untried_worker(
        self, caller: Caller, answer: Answer, work: Work, avoided: set[str]
    ) -> bool:
        return bool(self._fleet.workers_with(self._needs(caller, answer, work)).keys() - avoided)

    async def _candidates(self, needs: set[Capability], avoided: set[str]) -> dict[str, Worker]:
        """Returns the workers that can run the answer. After a failure, it waits for one."""
        fleet = self._fleet
        deadline = time.monotonic() + (_REPLACEMENT_WAIT_SECONDS if avoided else 0)
        while True:
            capable = fleet.workers_with(needs)
            if found := {i: worker for i, worker in capable.items() if i not in avoided}:
                return found
            if time.monotonic() >= deadline:
                if fleet.serving:
                    raise capabilities.refusal(
                        needs, (w.capabilities for w in fleet.serving.values())
                    )
                raise fleet.no_worker()
            await asyncio.sleep(0.25)  # By then the fleet knows whether those workers are gone.
            avoided.clear()

    def _run_request(
        self, job: Job, answer: Answer, work: Work, route: Route, allowed: int, num_omitted: int
    ) -> pb.RunRequest:
        """Returns the worker's request, without the first `num_omitted` of its private blocks."""
        prompt, tokens = work.prompt, work.prompt.tokens
        first, end = route.num_public_blocks, route.num_public_blocks + num_omitted
        if num_omitted:
            stride = self._block_size * TOKEN_BYTES
            tokens = tokens[: first * stride] + tokens[end * stride :]
        # A resumed request's input ends with the tokens sent so far, so none is repeated.
        tokens += pack_tokens(answer.generated)
        spec = pb.RunRequest(
            request_id=job.request_id,
            gateway_id=self._gateway_id,
            worker_id=route.worker_id,
            tenant=job.tenant,
            scope_id=prompt.scope_id,
            namespace_key=prompt.namespace_key,
            user_key=prompt.user_key,
            num_shared_blocks=prompt.num_shared_blocks,
            keep_seconds=prompt.keep_seconds,
            in_memory=prompt.in_memory,
            token_ids=tokens,
            num_prompt_tokens=prompt.num_tokens,
            num_public_blocks=route.num_public_blocks,
            lease_id=route.lease_id,
            plan=route.plan,
            max_tokens=work.max_tokens - len(answer.generated),
            sampling=work.sampling,
            pin_seconds=work.pin_seconds,
            may_end_early=work.may_end_early,
            omit_logprobs=not work.logprobs,
            resumed=bool(answer.worker_id or answer.leader),
            elsewhere=route.elsewhere,
            trace=tracing.carrier(),
            allowed_tokens=allowed,
        )
        spec.elsewhere.num_workers = self._fleet.num_serving
        if stored := route.stored:
            spec.stored_runs, spec.resumable_runs = stored.num_runs, stored.num_resumable
        if prompt.hints:
            spec.instruction_tokens, spec.history_tokens, spec.is_question = prompt.hints
        if kept := prompt.kept_instructions:
            spec.kept_instructions.num_blocks, spec.kept_instructions.seconds = kept
        if num_omitted:
            spec.omitted.num_blocks, spec.omitted.last_hash = num_omitted, prompt.hashes[end - 1]
        return spec

    async def _attempt(
        self,
        caller: Caller,
        answer: Answer,
        work: Work,
        route: Route,
        allowed: int,
        receive: Receiver,
    ) -> None:
        """Sends the answer to the route's worker, and gives each of its messages to `receive`.

        The worker may generate `allowed` tokens before it waits to be allowed more. The blocks of
        the route's plan are left out of the request, unless the worker turns out to lack them.
        """
        job, load, attempt = caller.job, route.load, None
        answer.lease_id = route.lease_id
        num_omitted = route.plan.num_blocks if route.plan.num_blocks >= _MIN_OMITTED_BLOCKS else 0
        try:
            while True:
                spec = self._run_request(job, answer, work, route, allowed, num_omitted)
                attempt = Attempt(caller, answer, route, spec)
                try:
                    return await attempt.run(receive)
                except Refusal as refusal:
                    if not num_omitted or refusal.field != refusals.OMITTED:
                        raise
                # The refused attempt has given back its window and its load, but not its lease.
                allowed = await first_window(caller, spec.max_tokens)
                _check_not_purged(job)
                route.set_load(load)
                num_omitted = 0
        finally:
            if not (attempt and attempt.has_finished):
                self._router.release(job.tenant, route)


def _check_not_purged(job: Job) -> None:
    """Raises Refusal if a purge has come, or may have come, since the request arrived."""
    if job.may_have_missed_a_purge:
        problem = "the gateway lost contact with the workers while the request waited"
        raise Refusal(Kind.UNAVAILABLE, problem)
    if job.purged:
        raise refusals.purged()


def _log_failure(job: Job, route: Route, failure: WorkerFailed) -> None:
    fields = {"request_id": job.request_id, "tenant": job.tenant, "worker_id": route.worker_id}
    log.warning("worker failed", **fields, error=str(failure))


def _is_complete(generated: list[int], work: Work) -> bool:
    """Tells whether every token has arrived, so that a failure lost only the last message."""
    return bool(generated) and (
        len(generated) == work.max_tokens or generated[-1] in work.sampling.stop_token_ids
    )
