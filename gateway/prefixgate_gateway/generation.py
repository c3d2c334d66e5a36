"""The request path that gRPC and HTTP share, after admission: tokens, a worker, and text.

Answers go to a callback rather than out of a generator. A cancelled caller then unwinds through
every `finally` at once, whereas a generator is closed whenever it is collected.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from prefixgate.internal.cache.hashing import TOKEN_BYTES
from prefixgate.internal.v1.worker_pb2 import RunResponse
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway import validation
from prefixgate_gateway.admission import Caller
from prefixgate_gateway.dispatch import Job, Work
from prefixgate_gateway.metrics import GatewayMetrics
from prefixgate_gateway.prompts import Input, Prompt, is_long
from prefixgate_gateway.sampling import sampling_for
from prefixgate_gateway.served_model import ServedModel, ServedModels
from prefixgate_gateway.text_stream import TextStream
from prefixgate_gateway.threads import Threads

Send = Callable[[pb.GenerateResponse], Awaitable[None]]


class Generation:
    def __init__(self, models: ServedModels, metrics: GatewayMetrics, threads: Threads) -> None:
        self._models = models
        self._metrics = metrics
        self._threads = threads

    async def generate(
        self, caller: Caller, request: pb.GenerateRequest, send: Send
    ) -> pb.GenerateResponse:
        """Sends all messages but the last, which it returns. Raises Refusal at any point."""
        job, model = caller.job, self._model_of(caller, request)
        prompt = await self._prepare(caller, model, request)
        context_tokens = model.context_tokens()
        max_tokens = request.max_tokens or max(1, context_tokens - prompt.num_tokens)
        validation.check_fits(prompt.num_tokens, max_tokens, context_tokens)
        caller.charge_input(prompt.num_tokens)

        sampling = sampling_for(request, model.tokenizer.eos_ids, model.sampling_defaults)
        eos_ids = frozenset(sampling.stop_token_ids)
        text = TextStream(model.tokenizer, [*request.stop], continues=not request.messages)
        response = pb.GenerateResponse(request_id=job.request_id)

        async def receive(message: RunResponse) -> bool:
            if message.token_ids and not job.generated:
                seconds = time.monotonic() - caller.arrived
                self._metrics.of(job.tenant, job.model).first_token_seconds.observe(seconds)
            _add_tokens(response, message, text, eos_ids, logprobs=request.logprobs)
            job.generated += response.token_ids
            if response.token_ids and not text.stopped and not message.finish_reason:
                await send(response)
                response.CopyFrom(pb.GenerateResponse(request_id=job.request_id))
            return text.stopped

        work = Work(prompt, max_tokens, sampling)
        await model.dispatcher.run(job, caller.account.quota, work, receive)
        response.text += text.finish()
        stopped = text.stopped or not eos_ids.isdisjoint(job.generated[-1:])
        response.finish_reason = pb.FINISH_REASON_STOP if stopped else pb.FINISH_REASON_LENGTH
        response.worker_id, response.miss_reason = job.worker_id, job.miss_reason
        response.usage.CopyFrom(_usage(job))
        return response

    async def warm(self, caller: Caller, request: pb.WarmRequest) -> pb.WarmResponse:
        job, model = caller.job, self._model_of(caller, request)
        prompt = await self._prepare(caller, model, request)
        validation.check_fits(prompt.num_tokens, 0, model.context_tokens())
        caller.charge_input(prompt.num_tokens)
        size = model.prompts.block_size
        num_warmed = prompt.num_tokens // size * size

        async def ignore(message: RunResponse) -> bool:
            return False

        if num_warmed:
            whole_blocks = replace(prompt, tokens=prompt.tokens[: num_warmed * TOKEN_BYTES])
            work = Work(
                whole_blocks, pin_seconds=request.pin_seconds if prompt.private_hashes else 0
            )
            await model.dispatcher.run(job, caller.account.quota, work, ignore)
        return pb.WarmResponse(usage=_usage(job), warmed_tokens=num_warmed, worker_id=job.worker_id)

    def _model_of(self, caller: Caller, request: Input) -> ServedModel:
        model = self._models.find(request.model)
        caller.job.model = model.name
        return model

    async def _prepare(self, caller: Caller, model: ServedModel, request: Input) -> Prompt:
        job, long = caller.job, is_long(request)
        await self._threads.run(caller, lambda: validation.check(request), is_long=long)
        job.cache_scope = request.cache_scope
        limit, public_prefixes = model.context_tokens(), model.fleet.public_prefixes

        def prepare() -> Prompt:
            if long:
                validation.check_could_fit(request, limit, model.tokenizer.longest_token_chars)
            return model.prompts.prepare(job.tenant, request, public_prefixes, limit)

        if long:
            caller.account.admit(0)  # A tenant in debt is refused whatever the count would be.
        try:
            return await self._threads.run(caller, prepare, is_long=long)
        finally:
            if job.purged:
                model.prompts.memo.forget(job.tenant)  # The purge came before these entries.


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
