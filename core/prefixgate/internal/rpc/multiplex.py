"""Many calls of one method over one long-lived stream.

Starting a call, and each message, costs grpc.aio more than a request's own bookkeeping does. Here a
call costs no set-up, and whatever is waiting goes in one message: a whole step's tokens, say.
Nothing holds a writer back, so a caller that needs flow control sends updates to its handler.
"""

import asyncio
import contextlib
import itertools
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
_CODES = {code.value[0]: code for code in grpc.StatusCode}

Handler = Callable[[Any, Any], Awaitable[Message | None]]

log = structlog.get_logger()


class _Sender:
    def __init__(self) -> None:
        self._frames: deque[pb.Frame] = deque()
        self._waiting = asyncio.Event()

    def put(self, frame: pb.Frame) -> None:
        self._frames.append(frame)
        self._waiting.set()

    async def run(self, new_envelope: Any, write: Callable[[Any], Awaitable[None]]) -> None:
        while True:
            await self._waiting.wait()
            self._waiting.clear()
            while self._frames:
                envelope, size = new_envelope(), 0
                for _ in range(_ENVELOPE_FRAMES):
                    if not self._frames or size >= _ENVELOPE_BYTES:
                        break
                    size += self._frames[0].ByteSize()
                    envelope.frames.append(self._frames.popleft())
                await write(envelope)


class Call:
    """One call. Cancel it when done with it."""

    def __init__(self, call_id: int, stream: "_Stream", timeout: float | None) -> None:
        # If set, it takes each response as it arrives, and `read` gets only the call's end.
        self.on_response: Callable[[bytes], None] | None = None
        self.on_end: Callable[[], None] | None = None
        self._id = call_id
        self._stream = stream
        self._frames: asyncio.Queue[pb.Frame] = asyncio.Queue()
        self._timer = None
        if timeout is not None:
            late = grpc.StatusCode.DEADLINE_EXCEEDED
            self._timer = asyncio.get_running_loop().call_later(timeout, self.cancel, late)

    @property
    def is_open(self) -> bool:
        return self._id in self._stream.calls

    async def read(self) -> bytes | None:
        """Returns the next response, or None after the last. Raises AioRpcError if it failed."""
        frame = await self._frames.get()
        if not frame.HasField("end"):
            return frame.message
        if not frame.end.code:
            return None
        trailers = grpc.aio.Metadata(*frame.end.trailers.items())
        code = _CODES[frame.end.code]
        raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), trailers, frame.end.details)

    def update(self, message: Message) -> None:
        """Sends the handler a further message, unless the call has ended."""
        if self.is_open:
            self._stream.sender.put(pb.Frame(call_id=self._id, update=message.SerializeToString()))

    def cancel(self, code: grpc.StatusCode = grpc.StatusCode.CANCELLED) -> None:
        if self.is_open:
            end = _end(self._id, code, code.value[1])
            self._stream.sender.put(end)
            self.deliver(end)

    def deliver(self, frame: pb.Frame) -> None:
        if frame.HasField("end"):
            del self._stream.calls[self._id]
            if self._timer:
                self._timer.cancel()
            if self.on_end:
                self.on_end()
            self.on_response = self.on_end = None  # They would keep the call in a reference cycle.
        elif self.on_response:
            self.on_response(frame.message)
            return
        self._frames.put_nowait(frame)


class _Stream:
    def __init__(self) -> None:
        self.calls: dict[int, Call] = {}
        self.sender = _Sender()
        self.is_open = True

    async def run(self, open_exchange: Callable[[], Any]) -> None:
        code, details = grpc.StatusCode.UNAVAILABLE, "the connection was closed"
        exchange = None
        try:
            exchange = open_exchange()
            async with background(self._send(exchange)):
                while isinstance(envelope := await exchange.read(), pb.ExchangeResponse):
                    for frame in envelope.frames:
                        if call := self.calls.get(frame.call_id):
                            call.deliver(frame)
        except grpc.aio.AioRpcError as error:
            details = f"{error.code().name}: {error.details()}"
        except grpc.aio.UsageError:
            pass  # The channel is closed.
        finally:
            self.is_open = False
            if exchange:
                exchange.cancel()
            for call_id, call in list(self.calls.items()):
                call.deliver(_end(call_id, code, details))

    async def _send(self, exchange: Any) -> None:
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            await self.sender.run(pb.ExchangeRequest, exchange.write)  # The reader says why not.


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
        message = request.SerializeToString()
        self._stream.sender.put(
            pb.Frame(call_id=call_id, message=message, timeout_seconds=timeout or 0)
        )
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
        self._sender.put(pb.Frame(call_id=self._call_id, message=response.SerializeToString()))

    async def abort(self, code: grpc.StatusCode, details: str, trailers: Metadata = ()) -> NoReturn:
        raise _Aborted(_end(self._call_id, code, details, trailers))


class _Running(NamedTuple):
    task: asyncio.Task[None]
    context: MultiplexedContext


class _Service(multiplex_pb2_grpc.MultiplexServiceServicer):
    def __init__(self, request_type: type[Message], handler: Handler) -> None:
        self._request_type = request_type
        self._handler = handler

    async def Exchange(self, requests: Any, context: Context) -> None:  # type: ignore[override]
        sender = _Sender()
        calls: dict[int, _Running] = {}
        try:
            async with background(sender.run(pb.ExchangeResponse, context.write)):
                async for envelope in requests:
                    for frame in envelope.frames:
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
                await context.write(response)
            sender.put(_end(start.call_id, grpc.StatusCode.OK, ""))
        except _Aborted as aborted:
            sender.put(aborted.args[0])
        except Exception:
            log.exception("handler failed")
            sender.put(_end(start.call_id, grpc.StatusCode.UNKNOWN, "the handler failed"))
        finally:
            calls.pop(start.call_id, None)


def serve_multiplexed(
    server: grpc.aio.Server, request_type: type[Message], handler: Handler
) -> None:
    """`handler` returns its response or writes several, as it would for an ordinary call."""
    service = _Service(request_type, handler)
    multiplex_pb2_grpc.add_MultiplexServiceServicer_to_server(service, server)


def _end(call_id: int, code: grpc.StatusCode, details: str, trailers: Metadata = ()) -> pb.Frame:
    status = pb.Status(code=code.value[0], details=details, trailers=dict(trailers))
    return pb.Frame(call_id=call_id, end=status)
