"""The worker's end of a session with the plug-in."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import aiohttp
import msgspec
import structlog

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime.serving import background
from prefixgate_worker.vllm.client import ANSWER_SECONDS, Client, InUse, Unavailable
from prefixgate_worker.vllm_plugin import protocol as p

Answer = TypeVar("Answer", bound=p.Answer)

log = structlog.get_logger()


class Connection:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse, server: p.Description) -> None:
        self.server = server
        self.numbers = itertools.count()  # for requests and calls
        self._socket = socket
        self._outgoing: asyncio.Queue[bytes] = asyncio.Queue()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._is_closed = False

    def send(self, command: p.Command) -> None:
        """Queues a command, or raises Refusal for one that the plug-in would reject.

        Commands arrive in the order of these calls.
        """
        if len(encoded := p.encode(command)) > p.MAX_COMMAND_BYTES:
            raise Refusal(
                Kind.INVALID, f"vLLM takes requests of {p.MAX_COMMAND_BYTES} bytes at most"
            )
        try:
            p.decode_command(encoded)
        except msgspec.ValidationError as error:
            raise Refusal(Kind.INVALID, f"vLLM cannot take the request: {error}") from None
        self._outgoing.put_nowait(encoded)

    def call(self, command: p.Command, kind: type[Answer]) -> asyncio.Future[Answer]:
        """Queues a `Call`. The future raises Unavailable if the session ends before the answer."""
        assert isinstance(command, p.Call)
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        if self._is_closed:
            answer.set_exception(Unavailable("the session has ended"))
        else:
            self._calls[command.call] = answer
            self.send(command)
        return answer

    async def run(self, on_batch: Callable[[p.Batch], None]) -> None:
        """Exchanges messages, and returns when the session ends."""
        try:
            async with background(self._write()):
                while (message := await self._socket.receive()).type is aiohttp.WSMsgType.BINARY:
                    batch = p.decode_batch(message.data)
                    if batch.rejections:  # A request or a call would wait for ever.
                        log.error("the plug-in rejects a command", error=batch.rejections[0])
                        return
                    on_batch(batch)
        finally:
            self._is_closed = True
            for answer in self._calls.values():
                if not answer.done():
                    answer.set_exception(Unavailable("the session has ended"))

    def answered(self, answer: p.Answer) -> None:
        if (future := self._calls.pop(answer.call, None)) and not future.done():
            future.set_result(answer)

    async def _write(self) -> None:
        with contextlib.suppress(ConnectionError):  # The reader learns of it too.
            while True:
                await self._socket.send_bytes(await self._outgoing.get())


@contextlib.asynccontextmanager
async def connect(client: Client) -> AsyncIterator[Connection]:
    """Opens a session. Raises Unavailable, or ConfigError for a plug-in of another version."""
    async with client.socket(p.PATH) as socket:
        try:
            first = await socket.receive(ANSWER_SECONDS)
        except TimeoutError:
            raise Unavailable("the plug-in does not answer") from None
        if first.type is not aiohttp.WSMsgType.BINARY:
            if first.data == p.IN_USE:
                raise InUse("another worker is using it")
            raise Unavailable("the session has ended")
        fields = msgspec.msgpack.decode(first.data)
        if fields.get("version") != p.VERSION:
            raise ConfigError(
                f"the plug-in in vLLM at {client.url} is from another release of prefixgate than "
                "this worker; install the same release in both"
            )
        yield Connection(socket, msgspec.convert(fields, p.Description))
