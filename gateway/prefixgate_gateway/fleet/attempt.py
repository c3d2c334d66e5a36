"""One attempt at an answer on one worker: its messages, its flow control and its usage.

The worker sends at most a window of tokens beyond those that the caller has been sent, and then
pauses. The window moves on as the caller reads, and while the tenant is within its token rates.

While the caller keeps up, a message goes to the receiver in the call that delivers it, and the
attempt's task sleeps. The task wakes only to wait for the caller, to move the window, and to end.
"""

import asyncio
import contextlib
from collections import deque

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
_JOINED_TOKENS = 32  # Messages that wait are joined, up to about this size.
_LAST_REPORT_SECONDS = 5.0
# A worker that gives one of these refusals is healthy. Any other error counts as its failure.
_PASSED_ON = (Kind.INVALID, Kind.PURGED, Kind.WORKER_FULL, Kind.DOES_NOT_FIT, Kind.MODEL_FAILED)


class Receiver:
    """Takes an answer's tokens. This base class drops them, which suits a call that only warms."""

    is_drained = True  # If False, await `drain` before the next `take`.
    stopped = False  # The receiver has ended the answer, which its worker does not know.

    def has_turn(self) -> bool:
        """Whether `take` may be called at once, without `wait_for_turn`."""
        return True

    async def wait_for_turn(self) -> None:
        """Lets other work run first."""

    def take(self, message: pb.RunResponse, token_ids: list[int], start: int) -> int:
        """Takes some of a message's `token_ids` from `start` on, and returns the next index."""
        return len(token_ids)

    async def drain(self) -> None:
        """Waits until the caller has room for more."""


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
        self._start = 0  # the first unread token of the first unread message
        self._waiting_receiver: Receiver | None = None  # set while the task has nothing to do
        self._error: Exception | None = None  # of a receiver that was called outside the task
        self._last_envelope = 0
        self._changed = asyncio.Event()
        self._num_read = self._num_received = self._num_generated = 0  # tokens
        self._num_recomputed = 0
        self._counted_input: tuple[int, int, int] | None = None
        self._overrun_charged_to = 0  # the last token that was charged before it was allowed
        self._num_allowed = self._window = spec.allowed_tokens
        self._call = call = route.worker.runs.call(spec)
        call.on_response, call.on_end = self._receive, self._wake
        route.worker.on_lost.add(call.cancel)

    async def run(self, receiver: Receiver) -> None:
        """Gives all of the worker's tokens to `receiver`. Raises Refusal or WorkerFailed."""
        try:
            while not (self.has_finished or receiver.stopped):
                if not receiver.is_drained:
                    await receiver.drain()
                if self._window_is_due():  # Only now has the caller been sent what it has taken.
                    await self._move_window()
                if self._unread:
                    await receiver.wait_for_turn()
                    self._pass_on_unread(receiver)
                elif self._call.is_open:
                    await self._sleep(receiver)
                else:
                    raise await self._failure()
        except BaseException:
            await self._stop()  # So that a cancelled request is billed as far as it was computed.
            raise
        finally:
            self._close()

    async def _sleep(self, receiver: Receiver) -> None:
        """Lets `_receive` pass messages on, until there is something that it cannot do."""
        self._waiting_receiver = receiver
        self._changed.clear()
        try:
            await self._changed.wait()
            if self._error:
                raise self._error
        finally:
            self._waiting_receiver = self._error = None

    def _wake(self) -> None:
        self._waiting_receiver = None
        self._changed.set()

    def _pass_on_unread(self, receiver: Receiver) -> None:
        message = self._unread[0]
        if self._pass_on(receiver, message, message.token_ids[:]):
            self._unread.popleft()

    def _pass_on(self, receiver: Receiver, message: pb.RunResponse, token_ids: list[int]) -> bool:
        """Gives the receiver the next part of a message. Returns True if that was its last part."""
        end = receiver.take(message, token_ids, self._start)
        self._num_read += end - self._start
        self._start = end if end < len(token_ids) else 0
        if message.finish_reason and (receiver.stopped or not self._start):
            self.has_finished = True
        return not self._start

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

    def _window_is_due(self) -> bool:
        """Whether half of the window has been read, and the answer may need more."""
        num_allowed = self._num_allowed
        return num_allowed - self._num_read <= self._window // 2 and num_allowed < self._max_tokens

    async def _move_window(self) -> None:
        """Allows the worker more tokens, as far as the tenant's token rates do."""
        num_left = self._num_allowed - self._num_read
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
        token_ids = message.token_ids[:]
        if token_ids or message.finish_reason:
            self._num_received += len(token_ids)
            self._count(message, self._prompt_tokens)
            self._deliver(message, token_ids)
        elif message.input_tokens:
            self._count(message, message.input_tokens)
        if self._num_received:
            is_paused = self._num_received >= self._num_allowed
            num_left = 0 if is_paused else self._max_tokens - self._num_received
            self._route.set_load(load_tokens(0, num_left))

    def _deliver(self, message: pb.RunResponse, token_ids: list[int]) -> None:
        """Passes a message on now if it can, and otherwise leaves it to the task."""
        receiver, unread = self._waiting_receiver, self._unread
        envelope = self._call.envelope_number
        is_behind = token_ids and envelope == self._last_envelope  # Such tokens are better joined.
        self._last_envelope = envelope
        if receiver and not is_behind and receiver.has_turn():
            try:
                if not self._pass_on(receiver, message, token_ids):
                    unread.append(message)
            except Exception as error:  # It must not end the other calls to this worker.
                self._error = error
            is_over = self.has_finished or receiver.stopped or self._error
            if receiver.is_drained and not (is_over or unread or self._window_is_due()):
                return
        elif unread and len(unread[-1].token_ids) < _JOINED_TOKENS:
            unread[-1].MergeFrom(message)
        else:
            unread.append(message)
        self._wake()

    def _count(self, message: pb.RunResponse, input_tokens: int) -> None:
        """Adds the worker's report of its work to the answer's counts."""
        answer, reported = self._answer, message.generated_tokens
        counts = input_tokens, message.cached_tokens, message.recomputed_tokens
        if self._sets_cached or counts != self._counted_input:
            self._counted_input = counts
            self._count_input(message, input_tokens)
        self._num_generated = reported if reported > self._num_received else self._num_received
        if (generated := self._earlier_tokens + self._num_generated) > answer.generated_tokens:
            answer.generated_tokens = generated
        if reported >= self._num_allowed:
            self._caller.charge()  # Its caller may have stopped reading.
            self._charge_overrun()

    def _count_input(self, message: pb.RunResponse, input_tokens: int) -> None:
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
