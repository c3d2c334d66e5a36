"""Runs one answer on a worker, and passes its tokens on to the caller as they come."""

import time

from prefixgate.internal.v1.worker_pb2 import RunResponse
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.answer.sampling import for_choice
from prefixgate_gateway.answer.stream import AnswerStream
from prefixgate_gateway.fleet.dispatch import Work
from prefixgate_gateway.serving.fan_out import Send
from prefixgate_gateway.serving.preparation import PreparedRequest
from prefixgate_gateway.telemetry.metrics import GatewayMetrics
from prefixgate_gateway.tenants.caller import Caller


async def run_answer(
    caller: Caller, prepared: PreparedRequest, metrics: GatewayMetrics, index: int, send: Send
) -> pb.GenerateResponse:
    """Generates the answer `index`. It sends all messages but the last, which it returns."""
    which, choice = divmod(index, prepared.request.n or 1)
    relay = _TokenRelay(caller, prepared, metrics, index, send)
    work = Work(
        prepared.prompts[which],
        prepared.max_tokens[which],
        for_choice(prepared.sampling, choice),
        logprobs=prepared.request.logprobs,
        may_end_early=relay.may_end_early,
    )
    await prepared.model.dispatcher.run(caller, caller.job.answers[index], work, relay.receive)
    return relay.last_message()


class _TokenRelay:
    """Turns a worker's messages into the caller's, for one answer."""

    def __init__(
        self,
        caller: Caller,
        prepared: PreparedRequest,
        metrics: GatewayMetrics,
        index: int,
        send: Send,
    ) -> None:
        model = prepared.model
        self._caller = caller
        self._metrics = metrics
        self._index = index
        self._send = send
        self._answer = caller.job.answers[index]
        self._stream = AnswerStream(
            prepared.request,
            model.tokenizer,
            model.parser_factory,
            prepared.sampling,
            prepared.form,
        )
        self.may_end_early = self._stream.may_end_early
        self._unsent = self._new_message()

    async def receive(self, message: RunResponse) -> bool:
        """Sends the worker's tokens on. Returns True if they end the answer early, at a stop."""
        if message.token_ids and not self._caller.job.has_token:
            self._note_first_token()
        stream, num_taken, has_more = self._stream, 0, True
        while has_more:  # A tool call ends a message, so one of the worker's can make several.
            unsent = self._unsent
            num_taken = stream.add(message, unsent, num_taken)
            self._answer.generated += unsent.token_ids
            has_more = num_taken < len(message.token_ids) and not stream.stopped
            is_last = stream.stopped or (message.finish_reason and not has_more)
            if unsent.token_ids and not is_last:
                await self._send(unsent)
                self._unsent = self._new_message()
        return stream.stopped

    def last_message(self) -> pb.GenerateResponse:
        """Ends the answer, and returns what has not been sent, with the reasons."""
        last, answer = self._unsent, self._answer
        self._stream.finish(last)
        answer.finish_reason, last.worker_id = last.finish_reason, answer.worker_id
        last.miss_reason = (answer.leader or answer).miss_reason
        return last

    def _new_message(self) -> pb.GenerateResponse:
        return pb.GenerateResponse(request_id=self._caller.job.request_id, index=self._index)

    def _note_first_token(self) -> None:
        job, seconds = self._caller.job, time.monotonic() - self._caller.arrived
        job.has_token = True
        self._metrics.of(job.tenant, job.model).first_token_seconds.observe(seconds)
