"""Bounds the gRPC calls that anyone may make: health and reflection.

They cannot be refused for want of a key, and a limit on their number would let a flood fail the
real health checks. So a newcomer always gets in, and the connection with most such calls loses one.
"""

import asyncio
import contextlib
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

import grpc

from prefixgate.internal.rpc.calls import Context, Write, read_message, refuse, writing
from prefixgate.internal.rpc.decoding import decode, inflate
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime.crowd import Crowd
from prefixgate.internal.runtime.pace import body_pace

MAX_MESSAGE_BYTES = 4096
MAX_CALLS = 1024
MAX_READING = 8  # Each may hold a message as large as the server takes.

_LIKELY_BYTES = 4 << 20
_SERVICES = ("/grpc.health.v1.Health/", "/grpc.reflection.v1alpha.ServerReflection/")


def is_keyless(method: str) -> bool:
    return method.startswith(_SERVICES)


class _CallLimit:
    def __init__(self, size: int) -> None:
        self._size = size
        self.calls: Crowd[asyncio.Timeout] = Crowd()

    @contextlib.asynccontextmanager
    async def place(self, peer: str) -> AsyncIterator[None]:
        """Raises TimeoutError in the block if the place is lost."""
        async with asyncio.timeout(None) as call:
            self.calls.add(call, peer)
            if len(self.calls) > self._size:
                self.calls.pop().reschedule(0)
            try:
                yield
            finally:
                self.calls.discard(call)


class _ContextWithWrite:
    """A call's context with another `write`, for the health library's Watch, which calls that."""

    def __init__(self, context: Context, write: Write) -> None:
        self._context = context
        self.write = write

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


class KeylessGuard(grpc.aio.ServerInterceptor):
    def __init__(self) -> None:
        self._open = _CallLimit(MAX_CALLS)
        self._reading = _CallLimit(MAX_READING)
        self._too_large = body_pace()

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not is_keyless(handler_call_details.method):
            return handler
        serve: Any = partial(self._serve, handler)
        return grpc.stream_stream_rpc_method_handler(serve, None, handler.response_serializer)

    async def _serve(self, handler: Any, _: object, context: Context) -> None:
        async with writing(context) as write:
            try:
                async with self._open.place(context.peer()):
                    await self._answer(handler, context, write)
            except TimeoutError:
                message = "too many calls without a key are open"
                refuse(context, Refusal(Kind.TOO_MANY_CALLS, message, retry_seconds=1))
            except Refusal as refusal:
                refuse(context, refusal)

    async def _answer(self, handler: Any, context: Context, write: Write) -> None:
        method = handler.unary_unary or handler.unary_stream or handler.stream_stream
        if inspect.isasyncgenfunction(method):  # reflection
            async for response in method(self._requests(handler, context), context):
                await write(response)
        elif (request := await self._request(handler, context)) is None:
            raise Refusal(Kind.INVALID, "the call has no message")
        elif (response := await method(request, _ContextWithWrite(context, write))) is not None:
            await write(response)

    async def _requests(self, handler: Any, context: Context) -> AsyncIterator[object]:
        while (request := await self._request(handler, context)) is not None:
            yield request

    async def _request(self, handler: Any, context: Context) -> object:
        is_crowding = self._open.calls.size_of(context.peer()) > MAX_READING
        if is_crowding and self._too_large.wait_seconds():  # Its next is likely to be one more.
            await asyncio.sleep(self._too_large.spend(_LIKELY_BYTES))
        async with self._reading.place(context.peer()):
            message = await read_message(context)
        if message is None:
            return None
        if (size := len(message)) > MAX_MESSAGE_BYTES:
            message = message[: MAX_MESSAGE_BYTES + 1]  # Enough to be refused, after the wait.
            await asyncio.sleep(self._too_large.spend(size))
        return decode(handler.request_deserializer, inflate(message, MAX_MESSAGE_BYTES))
