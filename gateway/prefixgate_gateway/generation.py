"""The request path that gRPC and HTTP share: limits, tokens, a worker, text, and the meter.

Answers go to a callback rather than out of a generator. A cancelled caller then unwinds through
every `finally` at once, whereas a generator is closed whenever it is collected.
"""

import asyncio
import contextlib
import random
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace

import grpc
import structlog

from prefixgate.internal.hashing import TOKEN_BYTES
from prefixgate.internal.rpc import Refusal
from prefixgate.internal.v1.worker_pb2 import RunRequest, RunResponse
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway import validation
from prefixgate_gateway.access import Account, OverLimit
from prefixgate_gateway.dispatch import Dispatcher, Job
from prefixgate_gateway.fleet import Fleet
from prefixgate_gateway.metrics import GatewayMetrics, miss_reason_name
from prefixgate_gateway.prompts import Input, Prompt, Prompts, is_long
from prefixgate_gateway.text_stream import TextStream

Send = Callable[[pb.GenerateResponse], Awaitable[None]]

_DEADLINE_SLACK_SECONDS = 0.02  # The caller's clock for a deadline started before ours.
# A request that a worker turned away costs none of the tenant's token rate.
_NOT_RUN = (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE)

log = structlog.get_logger()


@dataclass(frozen=True, slots=True)
class Caller:
    account: Account
    request_id: str
    timeout_seconds: float | None = None
    arrived: float = field(default_factory=time.monotonic)


class Generation:
    def __init__(
        self,
        model: str,
        prompts: Prompts,
        fleet: Fleet,
        dispatcher: Dispatcher,
        metrics: GatewayMetrics,
        tokenizing_threads: Executor,
    ) -> None:
        self.model = model
        self.prompts = prompts
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._metrics = metrics
        self._threads = tokenizing_threads
        self._jobs: set[Job] = set()

    async def generate(self, caller: Caller, request: pb.GenerateRequest, send: Send) -> None:
        """Raises Refusal, before or between the messages."""
        with self._job(caller, request, metered=True) as job:
            validation.check_generate(request, self.model)
            prompt = await self._prepare(caller.account, request)
            room = self._context_tokens() - prompt.num_tokens
            max_tokens = request.max_tokens or max(1, room)
            validation.check_fits(prompt.num_tokens, max_tokens, self._context_tokens())
            caller.account.admit(prompt.num_tokens)
            job.prompt_tokens = prompt.num_tokens

            eos_ids = frozenset() if request.ignore_eos else self.prompts.tokenizer.eos_ids
            spec = RunRequest(
                max_tokens=max_tokens,
                stop_token_ids=eos_ids,
                temperature=request.temperature if request.HasField("temperature") else 1,
                top_p=request.top_p if request.HasField("top_p") else 1,
                top_k=request.top_k,
                seed=request.seed if request.HasField("seed") else random.getrandbits(63),
            )
            text = TextStream(
                self.prompts.tokenizer, [*request.stop], continues=not request.messages
            )
            response = pb.GenerateResponse(request_id=job.request_id)

            async def receive(message: RunResponse) -> bool:
                if message.token_ids and not job.generated:
                    seconds = time.monotonic() - caller.arrived
                    self._metrics.of(job.tenant).first_token_seconds.observe(seconds)
                _add_tokens(response, message, text, eos_ids, logprobs=request.logprobs)
                job.generated += response.token_ids
                if response.token_ids and not text.stopped and not message.finish_reason:
                    await send(response)
                    response.CopyFrom(pb.GenerateResponse(request_id=job.request_id))
                return text.stopped

            await self._dispatcher.run(job, prompt, spec, receive)
            response.text += text.finish()
            stopped = text.stopped or job.generated[-1] in eos_ids
            response.finish_reason = pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH
            response.worker_id, response.miss_reason = job.worker_id, job.miss_reason
            response.usage.CopyFrom(_usage(job))
        await send(response)  # After the meter, so counters include all that a caller has seen.

    async def warm(self, caller: Caller, request: pb.WarmRequest) -> pb.WarmResponse:
        with self._job(caller, request, metered=False) as job:
            validation.check_warm(request, self.model)
            prompt = await self._prepare(caller.account, request)
            validation.check_fits(prompt.num_tokens, 0, self._context_tokens())
            caller.account.admit(prompt.num_tokens)
            job.prompt_tokens = prompt.num_tokens
            size = self.prompts.block_size
            num_warmed = prompt.num_tokens // size * size

            async def ignore(message: RunResponse) -> bool:
                return False

            if num_warmed:
                whole_blocks = replace(prompt, tokens=prompt.tokens[: num_warmed * TOKEN_BYTES])
                spec = RunRequest(pin_seconds=request.pin_seconds if prompt.private_hashes else 0)
                await self._dispatcher.run(job, whole_blocks, spec, ignore)
        return pb.WarmResponse(usage=_usage(job), warmed_tokens=num_warmed, worker_id=job.worker_id)

    def forget(self, tenant: str, cache_scope: str) -> list[bytes]:
        """Does this gateway's part of a purge. Returns the lease ids of the runs already sent."""
        self.prompts.memo.forget(tenant)
        jobs = [j for j in self._jobs if j.tenant == tenant and cache_scope in ("", j.cache_scope)]
        for job in jobs:
            job.purged = True
        return [job.lease_id for job in jobs if job.lease_id]

    def _context_tokens(self) -> int:
        if not self._fleet.serving:
            raise Refusal(grpc.StatusCode.UNAVAILABLE, self._fleet.why_none_serve())
        return self._fleet.context_tokens

    async def _prepare(self, account: Account, request: Input) -> Prompt:
        arguments = (account.tenant, request, self._fleet.public_prefixes)
        if not is_long(request):
            return self.prompts.prepare(*arguments)
        longest = self.prompts.tokenizer.longest_token_chars
        validation.check_could_fit(request, self._context_tokens(), longest)
        await account.tokenizing.acquire()
        loop = asyncio.get_running_loop()
        work = loop.run_in_executor(self._threads, self.prompts.prepare, *arguments)
        # A cancel does not stop the thread, so it stays the tenant's until it is done.
        work.add_done_callback(lambda _: account.tokenizing.release())
        return await asyncio.shield(work)

    @contextlib.contextmanager
    def _job(self, caller: Caller, request: Input, *, metered: bool) -> Iterator[Job]:
        """Holds one of the tenant's places, and accounts for the request however it ends."""
        account = caller.account
        job = Job(account.tenant, request.cache_scope, caller.request_id)
        code = grpc.StatusCode.INTERNAL
        try:
            account.enter()
            self._jobs.add(job)
            yield job
            code = grpc.StatusCode.OK
        except Refusal as refusal:
            code = refusal.code
            if isinstance(refusal, OverLimit):
                self._metrics.of(job.tenant).rejections[refusal.reason].inc()
            raise
        except (asyncio.CancelledError, grpc.aio.BaseError):
            code = _why_cancelled(caller)
            raise
        finally:
            if job in self._jobs:
                self._jobs.remove(job)
                account.leave()
            if job.purged:
                self.prompts.memo.forget(job.tenant)  # It may have been tokenising at the time.
            unused = job.prompt_tokens if job.cached_tokens is None and code in _NOT_RUN else 0
            account.charge(len(job.generated) - unused)
            if metered:
                self._meter(job, code)
            # Soon, not now: the last message can be on its way meanwhile.
            event = "generate" if metered else "warm"
            asyncio.get_running_loop().call_soon(_log, caller, job, code, event)

    def _meter(self, job: Job, code: grpc.StatusCode) -> None:
        series = self._metrics.of(job.tenant)
        series.count_request(code)
        if job.cached_tokens is not None:
            series.prompt_tokens.inc(job.prompt_tokens)
            series.cached_tokens.inc(job.cached_tokens)
            series.completion_tokens.inc(len(job.generated))
            series.miss_reasons[job.miss_reason].inc()


def _add_tokens(
    response: pb.GenerateResponse,
    message: RunResponse,
    text: TextStream,
    eos_ids: frozenset[int],
    *,
    logprobs: bool,
) -> None:
    """Copies the worker's tokens, up to the one that completes a stop string."""
    for token_id, logprob in zip(message.token_ids, message.logprobs, strict=True):
        response.token_ids.append(token_id)
        if logprobs:
            response.logprobs.append(logprob)
        if token_id not in eos_ids:
            response.text += text.push(token_id)
        if text.stopped:
            return


def _usage(job: Job) -> pb.Usage:
    return pb.Usage(
        prompt_tokens=job.prompt_tokens,
        cached_tokens=job.cached_tokens or 0,
        completion_tokens=len(job.generated),
    )


def _why_cancelled(caller: Caller) -> grpc.StatusCode:
    elapsed = time.monotonic() - caller.arrived + _DEADLINE_SLACK_SECONDS
    late = caller.timeout_seconds is not None and elapsed >= caller.timeout_seconds
    return grpc.StatusCode.DEADLINE_EXCEEDED if late else grpc.StatusCode.CANCELLED


def _log(caller: Caller, job: Job, code: grpc.StatusCode, event: str) -> None:
    """Not the refusal's message, nor the scope: either may hold the caller's text."""
    log.info(
        event,
        request_id=job.request_id,
        tenant=job.tenant,
        code=code.name,
        worker_id=job.worker_id,
        prompt_tokens=job.prompt_tokens,
        cached_tokens=job.cached_tokens or 0,
        completion_tokens=len(job.generated),
        miss_reason=miss_reason_name(job.miss_reason),
        seconds=round(time.monotonic() - caller.arrived, 4),
    )
