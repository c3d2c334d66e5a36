"""Two-way streams over Unix sockets, for services that share a machine with the model.

grpc.aio hands each message through three threads, and there that time is taken from the model.
Both ends here are used like gRPC's, but a handler learns that its caller has gone only when it next
reads or writes. There is no token: the sockets' folder must be private.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc
import structlog
from google.protobuf.message import Message

from prefixgate.internal.config.settings import ServiceSettings
from prefixgate.internal.runtime.serving import Detached

_LENGTH_BYTES = 4

# Takes the requests, and a context that can write responses.
StreamHandler = Callable[[AsyncIterator[Any], Any], Awaitable[None]]

log = structlog.get_logger()


def socket_path(folder: Path, grpc_port: int, method: str) -> Path:
    return folder / f"{grpc_port}.{method}"


class _Connection:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer

    async def read(self) -> bytes:
        length = int.from_bytes(await self._reader.readexactly(_LENGTH_BYTES))
        return await self._reader.readexactly(length)

    async def write(self, message: Message) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the connection was closed")
        body = message.SerializeToString()
        self._writer.write(len(body).to_bytes(_LENGTH_BYTES) + body)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()  # close() would wait for a peer that has stopped reading.


class LocalStream:
    """The caller's end. Cancel it when done with it."""

    def __init__(self, path: Path, response_type: type[Message]) -> None:
        self._path, self._response_type = path, response_type
        self._connection: _Connection | None = None
        self._connecting = asyncio.Lock()

    async def read(self) -> Message:
        try:
            body = await (self._connection or await self._connect()).read()
        except (OSError, EOFError) as error:
            raise _unavailable(error) from None
        return self._response_type.FromString(body)

    async def write(self, request: Message) -> None:
        try:
            await (self._connection or await self._connect()).write(request)
        except OSError as error:
            raise _unavailable(error) from None

    def cancel(self) -> None:
        if self._connection:
            self._connection.close()

    async def _connect(self) -> _Connection:
        async with self._connecting:
            if self._connection is None:
                self._connection = _Connection(*await asyncio.open_unix_connection(self._path))
            return self._connection


@contextlib.asynccontextmanager
async def serve_locally(
    settings: ServiceSettings, method: str, request_type: type[Message], handler: StreamHandler
) -> AsyncIterator[None]:
    """Serves a method during the block, if there is a socket folder."""
    if settings.socket_folder is None:
        yield
        return

    async def requests(connection: _Connection) -> AsyncIterator[Message]:
        with contextlib.suppress(ConnectionError, EOFError):
            while True:
                yield request_type.FromString(await connection.read())

    async def serve(connection: _Connection) -> None:
        try:
            await handler(requests(connection), connection)
        except ConnectionError:
            pass  # The caller has gone.
        except Exception:
            log.exception("handler failed")
        finally:
            connection.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        streams.start(serve(_Connection(reader, writer)))

    streams = Detached()
    path = socket_path(settings.socket_folder, settings.grpc_port, method)
    server = await asyncio.start_unix_server(accept, path)
    try:
        yield
    finally:
        server.close()
        await streams.close()


def _unavailable(error: Exception) -> grpc.aio.AioRpcError:
    details = "the connection was closed" if isinstance(error, EOFError) else str(error)
    none = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode.UNAVAILABLE, none, none, details)
