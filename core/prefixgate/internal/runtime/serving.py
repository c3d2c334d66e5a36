"""The life of a service: its health, its background tasks and its shutdown."""

import asyncio
import contextlib
import gc
import signal
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import grpc
import structlog
import uvloop
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

Job = Coroutine[Any, Any, Any]

CANCEL_AGAIN_SECONDS = 1.0

log = structlog.get_logger()


def run_until_signalled(service: contextlib.AbstractAsyncContextManager[object]) -> None:
    """Enters `service`, and leaves it, which drains it, at SIGTERM or SIGINT.

    Until the service has started, the signals keep the handlers that they have. A handler of the
    event loop's would have to wait for whatever blocks the loop, such as the import of torch.
    """

    async def main() -> None:
        stop = asyncio.Event()
        async with service:
            for number in (signal.SIGTERM, signal.SIGINT):
                asyncio.get_running_loop().add_signal_handler(number, stop.set)
            gc.freeze()  # Keeps the libraries' objects out of every later collection.
            gc.set_threshold(10_000)  # At 700, a long prompt sets off collections by itself.
            log.info("started")
            await stop.wait()
            log.info("draining")

    uvloop.run(main())


@contextlib.asynccontextmanager
async def background(*jobs: Job) -> AsyncIterator[None]:
    """Runs `jobs` during the block. One that fails ends the block: a half-dead service is worse."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            try:
                yield
            finally:
                _insist(tasks)
            for task in tasks:  # After an error, the group does this.
                task.cancel()
    except BaseExceptionGroup as errors:
        if len(errors.exceptions) == 1:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        raise


def cancel(*tasks: "asyncio.Task[Any]") -> None:
    """Cancels them now, and again until they have ended. Each has a moment to clean up."""
    if running := [task for task in tasks if task.cancel()]:
        _insist(running)


def _insist(tasks: "list[asyncio.Task[Any]]") -> None:
    """gRPC and redis-py can report a call's failure in place of a cancel that comes with it.

    A job that retries failures would then run on, and its service would never stop.
    """
    asyncio.get_running_loop().call_later(CANCEL_AGAIN_SECONDS, cancel, *tasks)


class Detached:
    """Tasks that nobody waits for. The event loop alone would not keep them alive."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def start(self, job: Job) -> "asyncio.Task[Any]":
        task = asyncio.create_task(job)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        cancel(*self._tasks)
        await asyncio.gather(*self._tasks, return_exceptions=True)


async def wait_for(event: asyncio.Event, seconds: float) -> bool:
    """Returns whether the event was set in time."""
    if event.is_set():
        return True
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


def is_cancelling() -> bool:
    """gRPC raises CancelledError for a cancelled call too. This tells the two apart."""
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


class Health:
    """Standard gRPC health for the whole server and for the named services."""

    def __init__(self, server: grpc.aio.Server, *services: str) -> None:
        self._servicer = health.aio.HealthServicer()
        self._services = ("", *services)
        health_pb2_grpc.add_HealthServicer_to_server(self._servicer, server)

    async def set(self, serving: bool) -> None:
        status = health_pb2.HealthCheckResponse
        for service in self._services:
            await self._servicer.set(service, status.SERVING if serving else status.NOT_SERVING)
