"""What a gRPC handler does with its call: reading it, writing to it, and refusing it."""

import asyncio
import contextlib
import json
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn, TypeAlias

import grpc

from prefixgate.errors import RETRY_HEADER, retry_hint
from prefixgate.internal.rpc.refusals import Kind, Refusal, path_text

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"
Metadata = tuple[tuple[str, str], ...]
Status = tuple[grpc.StatusCode, str, Metadata]
Write = Callable[[Any], Awaitable[None]]


_DATA_HEADER = "refusal"  # its kind and its field's path, as a JSON list


async def abort(context: Context, refusal: Refusal) -> NoReturn:
    """Ends an internal call. The caller gets the refusal back from `refusal_in`."""
    data = json.dumps([refusal.kind.name, *refusal.field])
    await context.abort(refusal.code, refusal.message, (*_trailers(refusal), (_DATA_HEADER, data)))


def refusal_in(error: grpc.aio.AioRpcError) -> Refusal | None:
    """Returns the refusal that a peer sent with `abort`, or None if the call failed otherwise."""
    trailers = dict(tuple(error.trailing_metadata() or ()))
    if _DATA_HEADER not in trailers:
        return None
    name, *steps = json.loads(trailers[_DATA_HEADER])
    if not (kind := Kind.__members__.get(name)):  # A later release may add kinds.
        return None
    field = tuple(steps)
    problem = str(error.details()).removeprefix(path_text(field)).lstrip()
    return Refusal(kind, problem, field=field, retry_seconds=retry_hint(error))


def refuse(context: Context, refusal: Refusal) -> None:
    """Sets the status with which the call ends when its handler returns.

    For calls that outsiders can cause. `abort` leaves the call and its message in a reference
    cycle, where they stay until a full collection.
    """
    context.set_code(refusal.code)
    context.set_details(refusal.message)
    context.set_trailing_metadata(_trailers(refusal))


def status_of(refusal: Refusal) -> Status:
    """Returns what `end_with` sends. Unlike the refusal, it keeps no request alive."""
    return refusal.code, refusal.message, _trailers(refusal)


async def end_with(context: Context, status: Status) -> None:
    """Ends a call whose handler returns one response, after which that response is not sent.

    After `refuse`, gRPC would send an empty message first. The error of `abort` is dropped here,
    since its traceback would keep the handler's frames in a reference cycle.
    """
    try:
        await context.abort(*status)
    except grpc.aio.AbortError as error:
        error.__traceback__ = None


async def read_message(context: Context) -> bytes | None:
    """Returns the next message undecoded, or None if there is none. Safe to cancel."""

    async def read() -> bytes | None:
        with contextlib.suppress(grpc.aio.BaseError):  # The call has ended meanwhile.
            if isinstance(message := await context.read(), bytes):
                return message
        return None

    return await asyncio.shield(read())  # gRPC never frees what arrives for a cancelled read.


@contextlib.asynccontextmanager
async def writing(context: Context) -> AsyncIterator[Write]:
    """Yields a `context.write` that a refusal may interrupt.

    A call's first write also sends its headers. If that write were cancelled, gRPC would send the
    headers again with the status. That fails, and the caller would wait for ever. So the first
    write always runs to its end, and the block waits for it, unless the call is cancelled.
    """
    first: asyncio.Task[None] | None = None

    def write(message: Any) -> Awaitable[None]:
        nonlocal first
        if first:
            return context.write(message)
        first = asyncio.create_task(context.write(message))
        # If the caller hangs up, nobody awaits the write's error, and asyncio would log it.
        first.add_done_callback(lambda task: task.cancelled() or task.exception())
        return asyncio.shield(first)

    yield write
    if first and not first.done():
        await asyncio.wait([first])


def _trailers(refusal: Refusal) -> Metadata:
    if refusal.retry_seconds is None:
        return ()
    return ((RETRY_HEADER, str(math.ceil(refusal.retry_seconds * 1000))),)
