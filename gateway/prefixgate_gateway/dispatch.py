"""Runs a request on a worker, and on another if that one fails."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import grpc
import structlog

from prefixgate.errors import retry_hint
from prefixgate.internal.cache.hashing import pack_tokens
from prefixgate.internal.cache.routing import load_tokens
from prefixgate.internal.config.quotas import Quota
from prefixgate.internal.rpc import refusals, released
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.rpc.multiplex import Call
from prefixgate.internal.runtime import tracing
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_gateway import abilities
from prefixgate_gateway.abilities import Ability
from prefixgate_gateway.access import OverLimit
from prefixgate_gateway.fleet import Fleet
from prefixgate_gateway.job import Answer, Job
from prefixgate_gateway.metrics import GatewayMetrics
from prefixgate_gateway.miss_reasons import miss_reason
from prefixgate_gateway.prompts import Prompt
from prefixgate_gateway.router import Route, Router
from prefixgate_gateway.worker import Worker

_MAX_FAILURES = 4  # A request that crashes workers must not go on to crash them all.
_REPLACEMENT_WAIT_SECONDS = 5.0
_CALLERS_FAULT = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.ABORTED)

# Takes a worker's message. Returns True to end the request there.
Receiver = Callable[[pb.RunResponse], Awaitable[bool]]

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Work:
    """What a request asks of whichever worker runs it. Without `max_tokens` it only caches."""

    prompt: Prompt
    max_tokens: int = 0
    sampling: pb.Sampling = field(default_factory=pb.Sampling)
    pin_seconds: int = 0
    logprobs: bool = False


class _WorkerFailed(Exception):
    pass


class Dispatcher:
    def __init__(
        self,
        gateway_id: str,
        fleet: Fleet,
        router: Router,
        metrics: GatewayMetrics,
        *,
        waives_quotas: bool,
    ) -> None:
        self._waived = {pb.ABILITY_QUOTAS} if waives_quotas else set()
        self._gateway_id = gateway_id
        self._fleet = fleet
        self._router = router
        self._block_size = fleet.model.block_size
        self._metrics = metrics

    async def run(
        self, job: Job, answer: Answer, quota: Quota, work: Work, receive: Receiver
    ) -> None:
        """Returns when the answer has ended, which may be before `max_tokens`. Raises Refusal."""
        avoided: set[str] = set()
        num_failures = 0
        fits_nowhere = True
        while True:
            num_done = len(answer.generated)
            needs = abilities.needed(
                quota, work.sampling, pins=bool(work.pin_seconds), resumes=bool(num_done)
            )
            needs -= self._waived
            workers = await self._candidates(needs, avoided)
            if answer.leader and work.prompt.namespace_key and answer.leader.worker_id in workers:
                # That one has just computed the input, which the index may not know yet.
                workers = {answer.leader.worker_id: workers[answer.leader.worker_id]}
            num_left = work.max_tokens - num_done
            route = await self._router.route(
                job.tenant, work.prompt, self._block_size, workers, num_done, num_left
            )
            # One that left while the index was asked may have its channel shut.
            if job.purged or route.worker.retired:
                route.book(0)
                self._router.release(job.tenant, route)
                if job.purged:
                    raise Refusal(grpc.StatusCode.ABORTED, "the tenant's cache was purged")
                continue
            avoided.add(route.worker_id)
            try:
                with tracing.span("dispatch", "CLIENT"):
                    await self._attempt(job, answer, work, route, receive)
            except OverLimit as refusal:
                fits_nowhere &= refusal.message.endswith(refusals.DO_NOT_FIT)
                if self._fleet.able_to(needs).keys() - avoided:
                    continue
                # An answer that has outgrown every worker is as long as it can get.
                if not (fits_nowhere and answer.generated):
                    raise
            except _WorkerFailed as failure:
                log.warning(
                    "worker failed",
                    request_id=job.request_id,
                    tenant=job.tenant,
                    worker_id=route.worker_id,
                    error=str(failure),
                )
                if not _is_complete(answer.generated, work):
                    if (num_failures := num_failures + 1) == _MAX_FAILURES:
                        message = f"{num_failures} workers failed while running the request"
                        raise Refusal(grpc.StatusCode.UNAVAILABLE, message) from None
                    self._metrics.resumed.inc()
                    continue
            return

    async def _candidates(self, needs: set[Ability], avoided: set[str]) -> dict[str, Worker]:
        fleet = self._fleet
        deadline = time.monotonic() + (_REPLACEMENT_WAIT_SECONDS if avoided else 0)
        while not (found := {i: w for i, w in fleet.able_to(needs).items() if i not in avoided}):
            if time.monotonic() >= deadline:
                if fleet.serving:
                    raise abilities.refusal(needs, (w.abilities for w in fleet.serving.values()))
                raise Refusal(grpc.StatusCode.UNAVAILABLE, fleet.why_none_serve())
            await asyncio.sleep(0.25)  # By then the fleet knows whether those workers are gone.
            avoided.clear()
        return found

    def _run_request(self, job: Job, answer: Answer, work: Work, route: Route) -> pb.RunRequest:
        prompt = work.prompt
        spec = pb.RunRequest(
            request_id=job.request_id,
            gateway_id=self._gateway_id,
            worker_id=route.worker_id,
            tenant=job.tenant,
            scope_id=prompt.scope_id,
            namespace_key=prompt.namespace_key,
            # A resumed request's input ends with the tokens sent so far, so none is repeated.
            token_ids=prompt.tokens + pack_tokens(answer.generated),
            num_prompt_tokens=prompt.num_tokens,
            num_public_blocks=route.num_public_blocks,
            lease_id=route.lease_id,
            plan=route.plan,
            stored_runs=route.stored_runs,
            max_tokens=work.max_tokens - len(answer.generated),
            sampling=work.sampling,
            pin_seconds=work.pin_seconds,
            omit_logprobs=not work.logprobs,
            resumed=answer.cached_tokens is not None or answer.leader is not None,
            trace=tracing.carrier(),
        )
        released.copy_sampling(spec)
        return spec

    async def _attempt(
        self, job: Job, answer: Answer, work: Work, route: Route, receive: Receiver
    ) -> None:
        worker, spec = route.worker, self._run_request(job, answer, work, route)
        answer.lease_id = route.lease_id
        num_left = spec.max_tokens
        finished = False
        is_first_run = is_open = answer.cached_tokens is None
        call = worker.runs.call(spec)
        interrupt = call.cancel
        worker.on_lost.add(interrupt)
        try:
            while not finished:
                message = await _read(worker, call)
                finished = bool(message.finish_reason)
                self._note(answer, route, message, afresh=is_open)
                is_open = is_first_run and message.is_estimate
                if message.token_ids:
                    num_left -= len(message.token_ids)
                    route.book(load_tokens(0, num_left))
                if await receive(message):
                    return
        finally:
            route.book(0)
            worker.on_lost.discard(interrupt)
            call.cancel()
            if not finished:
                self._router.release(job.tenant, route)

    def _note(self, answer: Answer, route: Route, message: pb.RunResponse, *, afresh: bool) -> None:
        """`afresh` if nothing is known of the answer's cached tokens but an estimate."""
        answer.worker_id = route.worker_id
        if afresh or answer.cached_tokens is None:
            answer.cached_tokens, answer.loaded_tokens = (
                message.cached_tokens,
                message.loaded_tokens,
            )
            answer.miss_reason = miss_reason(
                message.miss_reason, message.cached_tokens, route.elsewhere, self._fleet.num_serving
            )
        # What any worker had to compute was not cached.
        answer.cached_tokens = min(answer.cached_tokens, message.cached_tokens)
        answer.loaded_tokens = min(answer.loaded_tokens, answer.cached_tokens)


async def _read(worker: Worker, call: Call) -> pb.RunResponse:
    """Returns the worker's next message, or raises Refusal or _WorkerFailed."""
    try:
        message = await call.read()
    except grpc.aio.AioRpcError as error:
        details = str(error.details())
        if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
            raise OverLimit("worker_full", details, retry_hint(error) or 1) from None
        if error.code() == grpc.StatusCode.INTERNAL and details == refusals.MODEL_FAILED:
            raise refusals.model_failed() from None
        if error.code() in _CALLERS_FAULT:
            raise Refusal(error.code(), details) from None
        raise _WorkerFailed(worker.status.problem or details) from None
    if message is None:
        raise _WorkerFailed("the stream ended early")
    return pb.RunResponse.FromString(message)


def _is_complete(generated: list[int], work: Work) -> bool:
    """Whether only the last message was lost."""
    return bool(generated) and (
        len(generated) == work.max_tokens or generated[-1] in work.sampling.stop_token_ids
    )
