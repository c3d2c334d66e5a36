"""Many calls of one method over one long-lived stream.

Starting a call, and each message, costs grpc.aio more than a request's own bookkeeping does. Here a
call costs no set-up, and whatever is waiting goes in one message: a whole step's tokens, say.
Nothing holds a writer back, so a caller that needs flow control sends updates to its handler.
"""

import asyncio
import contextlib
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import grpc
import structlog
from google.protobuf.message import Message

from prefixgate.internal.rpc.calls import Context, Metadata
from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.runtime.serving import Detached, background
from prefixgate.internal.v1 import multiplex_pb2 as pb
from prefixgate.internal.v1 import multiplex_pb2_grpc

_ENVELOPE_BYTES = 1 << 20
_ENVELOPE_FRAMES = 256  # The receiver handles a whole envelope in one turn of its event loop.
_FREQUENT_SECONDS = 0.01  # Envelopes that are closer together than this are worth gathering.
_MAX_GATHER_SECONDS = 0.003
_IDLE_PASS_SECONDS = 40e-6  # A pass of the event loop that is shorter had no other work.
_IDLE_PASSES = 2  # A new call takes a few passes to get from its socket to here.
_CODES = {code.value[0]: code for code in grpc.StatusCode}

Handler = Callable[[Any, Any], Awaitable[Message | None]]

log = structlog.get_logger()


class _Sender:
    """Gathers frames into envelopes, and writes each as soon as the last has gone."""

    def __init__(self, new_envelope: Callable[[], Any]) -> None:
        self._new_envelope = new_envelope
        self._envelopes: deque[Any] = deque()
        self._frames: Any = None  # of the last envelope, while that takes more
        self._num_frames = self._num_bytes = 0  # of that envelope
        self._waiting = asyncio.Event()

    def add_frame(self, call_id: int, num_bytes: int = 0) -> pb.Frame:
        """Returns a frame that is queued already. Fill it before the next `await`."""
        is_full = self._num_frames >= _ENVELOPE_FRAMES or self._num_bytes >= _ENVELOPE_BYTES
        if self._frames is None or is_full:
            self._envelopes.append(envelope := self._new_envelope())
            self._frames, self._num_frames, self._num_bytes = envelope.frames, 0, 0
            self._waiting.set()
        self._num_frames += 1
        self._num_bytes += num_bytes
        frame: pb.Frame = self._frames.add()
        frame.call_id = call_id
        return frame

    def send(self, call_id: int, message: Message) -> pb.Frame:
        data = message.SerializeToString()
        frame = self.add_frame(call_id, len(data))
        frame.message = data
        return frame

    def end(self, call_id: int, status: pb.Status) -> None:
        self.add_frame(call_id).end.CopyFrom(status)

    async def run(self, write: Callable[[Any], Awaitable[None]], *, gathers: bool = False) -> None:
        """Writes until cancelled. With `gathers`, a busy loop sends fewer and fuller envelopes."""
        while True:
            idle_since = time.monotonic()
            await self._waiting.wait()
            if gathers and time.monotonic() - idle_since < _FREQUENT_SECONDS:
                await _let_other_work_run()
            while self._envelopes:
                if len(self._envelopes) == 1:
                    self._frames = None
                await write(self._envelopes.popleft())
            self._waiting.clear()


async def _let_other_work_run() -> None:
    """Waits while the event loop has other work, which may start more calls, but not for long."""
    started = now = time.monotonic()
    num_idle = 0
    while num_idle < _IDLE_PASSES and now - started < _MAX_GATHER_SECONDS:
        await asyncio.sleep(0)
        before, now = now, time.monotonic()
        num_idle = num_idle + 1 if now - before < _IDLE_PASS_SECONDS else 0


class Call:
    """One call. Cancel it when done with it."""

    def __init__(self, call_id: int, stream: "_Stream", timeout: float | None) -> None:
        # If set, it takes each response as it arrives, and `read` gets only the call's end.
        self.on_response: Callable[[bytes], None] | None = None
        self.on_end: Callable[[], None] | None = None
        self._id = call_id
        self._stream = stream
        self._unread: deque[bytes] = deque()
        self._status: pb.Status | None = None
        self._reader: asyncio.Future[None] | None = None
        self._timer = None
        if timeout is not None:
            late = grpc.StatusCode.DEADLINE_EXCEEDED
            self._timer = asyncio.get_running_loop().call_later(timeout, self.cancel, late)

    @property
    def is_open(self) -> bool:
        return self._id in self._stream.calls

    @property
    def envelope_number(self) -> int:
        """Tells envelopes apart. Two responses in one envelope mean that this end is behind."""
        return self._stream.num_envelopes

    async def read(self) -> bytes | None:
        """Returns the next response, or None after the last. Raises AioRpcError if it failed."""
        while not self._unread and self._status is None:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        if self._unread:
            return self._unread.popleft()
        if not (status := self._status) or not status.code:
            return None
        trailers = grpc.aio.Metadata(*status.trailers.items())
        raise grpc.aio.AioRpcError(
            _CODES[status.code], grpc.aio.Metadata(), trailers, status.details
        )

    def update(self, message: Message) -> None:
        """Sends the handler a further message, unless the call has ended."""
        if self.is_open:
            data = message.SerializeToString()
            self._stream.sender.add_frame(self._id, len(data)).update = data

    def cancel(self, code: grpc.StatusCode = grpc.StatusCode.CANCELLED) -> None:
        if self.is_open:
            status = _status(code, code.value[1])
            self._stream.sender.end(self._id, status)
            self.end(status)

    def deliver(self, response: bytes) -> None:
        self._unread.append(response)
        self._wake_reader()

    def end(self, status: pb.Status) -> None:
        del self._stream.calls[self._id]
        self._status = status
        if self._timer:
            self._timer.cancel()
        if self.on_end:
            self.on_end()
        self.on_response = self.on_end = None  # They would keep the call in a reference cycle.
        self._wake_reader()

    def _wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)


class _Stream:
    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        self.sender = _Sender(pb.ExchangeRequest)
        self.is_open = True
        self.num_envelopes = 0  # received

    async def run(self, open_exchange: Callable[[], Any]) -> None:
        code, details = grpc.StatusCode.UNAVAILABLE, "the connection was closed"
        exchange = None
        try:
            exchange = open_exchange()
            async with background(self._send(exchange)):
                while isinstance(envelope := await exchange.read(), pb.ExchangeResponse):
                    self._deliver(envelope)
        except grpc.aio.AioRpcError as error:
            details = f"{error.code().name}: {error.details()}"
        except grpc.aio.UsageError:
            pass  # The channel is closed.
        finally:
            self.is_open = False
            if exchange:
                exchange.cancel()
            for call in list(self.calls.values()):
                call.end(_status(code, details))

    def _deliver(self, envelope: pb.ExchangeResponse) -> None:
        self.num_envelopes += 1
        for frame in envelope.frames[:]:
            if call := self.calls.get(frame.call_id):
                if (response := frame.message) or not frame.HasField("end"):
                    (call.on_response or call.deliver)(response)
                else:
                    call.end(frame.end)

    async def _send(self, exchange: Any) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self.sender.run(exchange.write, gathers=True)  # The reader says why not.


class Multiplexer:
    """The caller's end. When its stream has ended, the next call opens another."""

    def __init__(self, dialer: Dialer, channel: grpc.aio.Channel) -> None:
        stub = multiplex_pb2_grpc.MultiplexServiceStub(channel)
        self._open_exchange = partial(stub.Exchange, metadata=dialer.metadata)
        self._stream: _Stream | None = None
        self._call_ids = itertools.count()
        self._tasks = Detached()

    def call(self, request: Message, timeout: float | None = None) -> Call:
        if self._stream is None or not self._stream.is_open:
            self._stream = _Stream()
            self._tasks.start(self._stream.run(self._open_exchange))
        call_id = next(self._call_ids)
        call = self._stream.calls[call_id] = Call(call_id, self._stream, timeout)
        self._stream.sender.send(call_id, request).timeout_seconds = timeout or 0
        return call


class _Aborted(Exception):
    pass


class MultiplexedContext:
    """As much of a ServicerContext as the handlers use, and the caller's updates."""

    def __init__(self, start: pb.Frame, sender: _Sender) -> None:
        self._call_id = start.call_id
        self._timeout = start.timeout_seconds
        self._sender = sender
        self._early_updates: list[bytes] = []
        self.deliver: Callable[[bytes], None] = self._early_updates.append

    def on_update(self, callback: Callable[[bytes], None]) -> None:
        """Calls `callback` with each of the caller's updates, starting with those already here."""
        self.deliver = callback
        for update in self._early_updates:
            callback(update)

    def time_remaining(self) -> float | None:
        return self._timeout or None

    async def write(self, response: Message) -> None:
        self._sender.send(self._call_id, response)

    async def abort(self, code: grpc.StatusCode, details: str, trailers: Metadata = ()) -> NoReturn:
        raise _Aborted(_status(code, details, trailers))


class _Running(NamedTuple):
    task: asyncio.Task[None]
    context: MultiplexedContext


class _Service(multiplex_pb2_grpc.MultiplexServiceServicer):
    def __init__(self, request_type: type[Message], handler: Handler) -> None:
        self._request_type = request_type
        self._handler = handler

    async def Exchange(self, requests: Any, context: Context) -> None:  # type: ignore[override]
        sender = _Sender(pb.ExchangeResponse)
        calls: dict[int, _Running] = {}
        try:
            async with background(sender.run(context.write)):
                while isinstance(envelope := await context.read(), pb.ExchangeRequest):
                    for frame in envelope.frames[:]:
                        self._take(frame, sender, calls)
        finally:
            for running in calls.values():
                running.task.cancel()

    def _take(self, frame: pb.Frame, sender: _Sender, calls: dict[int, _Running]) -> None:
        kind = frame.WhichOneof("kind")
        if kind == "message":
            context = MultiplexedContext(frame, sender)
            task = asyncio.create_task(self._serve(frame, context, sender, calls))
            calls[frame.call_id] = _Running(task, context)
        elif kind == "update" and frame.call_id in calls:
            calls[frame.call_id].context.deliver(frame.update)
        elif kind == "end" and frame.call_id in calls:
            calls.pop(frame.call_id).task.cancel()

    async def _serve(
        self,
        start: pb.Frame,
        context: MultiplexedContext,
        sender: _Sender,
        calls: dict[int, _Running],
    ) -> None:
        try:
            response = await self._handler(self._request_type.FromString(start.message), context)
            if response is not None:
                sender.send(start.call_id, response)
            sender.add_frame(start.call_id).end.SetInParent()  # Its code is 0, which is OK.
        except _Aborted as aborted:
            sender.end(start.call_id, aborted.args[0])
        except Exception:
            log.exception("handler failed")
            sender.end(start.call_id, _status(grpc.StatusCode.UNKNOWN, "the handler failed"))
        finally:
            calls.pop(start.call_id, None)


def serve_multiplexed(
    server: grpc.aio.Server, request_type: type[Message], handler: Handler
) -> None:
    """`handler` returns its response or writes several, as it would for an ordinary call."""
    service = _Service(request_type, handler)
    multiplex_pb2_grpc.add_MultiplexServiceServicer_to_server(service, server)


def _status(code: grpc.StatusCode, details: str, trailers: Metadata = ()) -> pb.Status:
    return pb.Status(code=code.value[0], details=details, trailers=dict(trailers))
