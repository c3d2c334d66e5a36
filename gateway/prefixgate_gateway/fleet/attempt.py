"""One attempt at an answer on one worker: its messages, its flow control and its usage.

The worker sends at most a window of tokens beyond those that the caller has been sent, and then
pauses. The window moves on as the caller reads, and while the tenant is within its token rates.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable

import grpc

from prefixgate.internal.cache.routing import load_tokens
from prefixgate.internal.rpc.calls import refusal_in
from prefixgate.internal.rpc.refusals import Kind
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.v1.gateway_pb2 import MISS_REASON_UNKNOWN
from prefixgate_gateway.fleet.router import Route
from prefixgate_gateway.request.job import Answer
from prefixgate_gateway.tenants.caller import Caller

MAX_WINDOW_TOKENS = 256
MIN_WINDOW_TOKENS = 16
_LAST_REPORT_SECONDS = 5.0
# A worker that gives one of these refusals is healthy. Any other error counts as its failure.
_PASSED_ON = (Kind.INVALID, Kind.PURGED, Kind.WORKER_FULL, Kind.DOES_NOT_FIT, Kind.MODEL_FAILED)

# Takes a worker's message. Returns True to end the request there.
Receiver = Callable[[pb.RunResponse], Awaitable[bool]]


class WorkerFailed(Exception):
    pass


async def first_window(caller: Caller, max_tokens: int) -> int:
    """Returns the tokens that a worker may generate at first. It waits for the token rate."""
    window = _window(caller)
    if not (caller.permit and (needed := min(window, max_tokens))):
        return window
    taken = await caller.permit.wait_for_output(needed)
    return window if taken == needed else taken


def _window(caller: Caller) -> int:
    """Returns the window: a small part of each token rate, so answers overrun those little."""
    window = MAX_WINDOW_TOKENS
    if per_minute := caller.account.quota.tokens_per_minute_per_gateway:
        window = min(window, per_minute // 60)
    if caller.permit:
        window = caller.permit.output_window(window)
    return max(window, MIN_WINDOW_TOKENS)


class Attempt:
    def __init__(self, caller: Caller, answer: Answer, route: Route, spec: pb.RunRequest) -> None:
        """Sends `spec` to the route's worker. Call `run` next."""
        self.has_finished = False  # The worker has ended the answer itself.
        self._caller = caller
        self._answer = answer
        self._route = route
        self._prompt_tokens, self._max_tokens = spec.num_prompt_tokens, spec.max_tokens
        self._earlier_tokens = len(answer.generated)  # from attempts on other workers
        self._sets_cached = not answer.input_tokens
        self._unread: deque[pb.RunResponse] = deque()
        self._changed = asyncio.Event()
        self._num_read = self._num_received = self._num_generated = 0  # tokens
        self._num_recomputed = 0
        self._overrun_charged_to = 0  # the last token that was charged before it was allowed
        self._num_allowed = self._window = spec.allowed_tokens
        self._call = call = route.worker.runs.call(spec)
        call.on_response, call.on_end = self._receive, self._changed.set
        route.worker.on_lost.add(call.cancel)

    async def run(self, receive: Receiver) -> None:
        """Gives each of the worker's messages to `receive`. Raises Refusal or WorkerFailed."""
        try:
            while not self.has_finished:
                message = await self._read()
                self.has_finished = bool(message.finish_reason)
                if await receive(message):
                    return
        except BaseException:
            await self._stop()  # So that a cancelled request is billed as far as it was computed.
            raise
        finally:
            self._close()

    async def _read(self) -> pb.RunResponse:
        """Returns the worker's next message. Raises Refusal or WorkerFailed.

        Call it only after passing the last message on, since it makes room for more tokens.
        """
        await self._move_window()
        if self._unread:
            await asyncio.sleep(0)  # Other callers are served while a backlog is sent.
        while not self._unread:
            if not self._call.is_open:
                raise await self._failure()
            self._changed.clear()
            await self._changed.wait()
        message = self._unread.popleft()
        self._num_read += len(message.token_ids)
        return message

    async def _stop(self) -> None:
        """Stops the worker, and waits for its report of the work that it has done."""
        self._call.update(pb.RunUpdate(stop=True))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LAST_REPORT_SECONDS):
                while self._call.is_open:
                    self._changed.clear()
                    await self._changed.wait()

    def _close(self) -> None:
        if permit := self._caller.permit:
            permit.return_output(min(self._num_allowed, self._max_tokens) - self._num_generated)
        self._route.set_load(0)
        self._route.worker.on_lost.discard(self._call.cancel)
        self._call.cancel()

    async def _move_window(self) -> None:
        """Allows the worker more tokens, once half of the window has been read."""
        num_left = self._num_allowed - self._num_read
        if num_left > self._window // 2 or self._num_allowed >= self._max_tokens:
            return
        caller, permit = self._caller, self._caller.permit
        self._window = _window(caller)
        if (more := self._window - num_left) <= 0:
            return
        wanted = min(more, self._max_tokens - self._num_allowed)
        if num_left <= 0 and not self._unread:
            await caller.wait_for_token_rate()
            more = await permit.wait_for_output(wanted) if permit else more
        elif caller.seconds_over_rate() or (permit and not (more := permit.take_output(wanted))):
            return  # The tokens that are already allowed go on, and may finish the answer.
        self._num_allowed += more
        self._call.update(pb.RunUpdate(allowed_tokens=self._num_allowed))

    def _receive(self, data: bytes) -> None:
        """Counts a message when it arrives, which may be long before a slow caller gets it."""
        message = pb.RunResponse.FromString(data)
        if message.token_ids or message.finish_reason:
            self._num_received += len(message.token_ids)
            self._unread.append(message)
            self._changed.set()
            self._count(message, self._prompt_tokens)
        elif message.input_tokens:
            self._count(message, message.input_tokens)
        if self._num_received:
            is_paused = self._num_received >= self._num_allowed
            num_left = 0 if is_paused else self._max_tokens - self._num_received
            self._route.set_load(load_tokens(0, num_left))

    def _count(self, message: pb.RunResponse, input_tokens: int) -> None:
        """Adds the worker's report of its work to the answer's counts."""
        answer, cached = self._answer, message.cached_tokens
        answer.worker_id = self._route.worker_id
        if self._sets_cached:
            answer.cached_tokens, answer.loaded_tokens = cached, message.loaded_tokens
            answer.miss_reason = message.miss_reason or MISS_REASON_UNKNOWN
            self._sets_cached = answer.is_estimate = message.is_estimate
        # What any worker had to compute was not cached.
        answer.cached_tokens = min(answer.cached_tokens, cached)
        answer.loaded_tokens = min(answer.loaded_tokens, answer.cached_tokens)
        answer.input_tokens = max(answer.input_tokens, input_tokens)
        answer.extra_tokens += message.recomputed_tokens - self._num_recomputed
        self._num_recomputed = message.recomputed_tokens
        self._num_generated = max(self._num_received, message.generated_tokens)
        generated = self._earlier_tokens + self._num_generated
        answer.generated_tokens = max(answer.generated_tokens, generated)
        if message.generated_tokens >= self._num_allowed:
            self._caller.charge()  # Its caller may have stopped reading.
            self._charge_overrun()

    def _charge_overrun(self) -> None:
        """Charges what the worker generated past its allowance, as a stock vLLM sometimes must."""
        overrun = self._num_generated - max(self._num_allowed, self._overrun_charged_to)
        if overrun > 0 and (permit := self._caller.permit):
            self._overrun_charged_to = self._num_generated
            permit.charge_overrun(overrun)

    async def _failure(self) -> Exception:
        """Returns why the call ended before the answer did."""
        try:
            await self._call.read()
        except grpc.aio.AioRpcError as error:
            if (refusal := refusal_in(error)) and refusal.kind in _PASSED_ON:
                return refusal
            worker = self._route.worker
            return WorkerFailed(worker.unreachable or worker.status.problem or error.details())
        return WorkerFailed("the stream ended early")
