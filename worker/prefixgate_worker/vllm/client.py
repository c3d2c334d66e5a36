"""vLLM's HTTP API, as far as the worker uses it."""

import asyncio
import contextlib
import errno
from collections.abc import AsyncIterator, Mapping
from typing import Self

import aiohttp
import msgspec

ANSWER_SECONDS = 10.0  # for all but completions, which take as long as they take
_KEEPALIVE_SECONDS = 2.0  # vLLM closes an idle connection after 5.
_CLOSE_SECONDS = 1.0
_MAX_LINE_BYTES = 16 << 20  # A stream's first line repeats the prompt's token ids.


class Unavailable(Exception):
    """vLLM cannot be reached, or has failed. The message quotes nothing of a request."""


class Absent(Unavailable):
    """Nothing listens at vLLM's address."""


class InUse(Unavailable):
    """Another worker has the plug-in's session."""


class Failed(Unavailable):
    """An internal error, which may be one request's alone."""


class Refused(Exception):
    """vLLM has turned a request down. `said` may quote it, so that is never logged."""

    def __init__(self, status: int, said: str) -> None:
        super().__init__(f"status {status}")
        self.status = status
        self.said = said


class Logprobs(msgspec.Struct):
    token_logprobs: list[float]
    top_logprobs: list[dict[str, float]]  # by "token_id:N"


class Choice(msgspec.Struct):
    token_ids: list[int] | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class PromptDetails(msgspec.Struct):
    cached_tokens: int = 0


class Usage(msgspec.Struct):
    prompt_tokens_details: PromptDetails | None = None


class Failure(msgspec.Struct):
    message: str = ""
    code: int = 500


class Chunk(msgspec.Struct):
    """Of a completion's stream. Only the last has the usage."""

    choices: list[Choice] = []
    usage: Usage | None = None
    error: Failure | None = None


_chunks = msgspec.json.Decoder(Chunk)


class Client:
    """Its calls raise Unavailable or Refused."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = url
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_SECONDS),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            read_bufsize=_MAX_LINE_BYTES // 2,
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def fetch(
        self,
        path: str,
        body: Mapping[str, object] | None = None,
        seconds: float | None = ANSWER_SECONDS,
    ) -> bytes:
        async with self._call(path, body, seconds) as response:
            return await response.read()

    @contextlib.asynccontextmanager
    async def complete(self, body: Mapping[str, object]) -> AsyncIterator[AsyncIterator[Chunk]]:
        """Leaving the block early closes the connection, at which vLLM drops the request."""
        async with self._call("/v1/completions", body, None) as response:
            yield _read_chunks(response.content)

    @contextlib.asynccontextmanager
    async def socket(self, path: str) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Opens a WebSocket, whose messages may have any size."""
        closing = aiohttp.ClientWSTimeout(ws_close=_CLOSE_SECONDS)
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                url = self.url + path
                socket = await self._session.ws_connect(url, timeout=closing, max_msg_size=0)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _unavailable(error) from None
        async with socket:
            yield socket

    @contextlib.asynccontextmanager
    async def _call(
        self, path: str, body: Mapping[str, object] | None, seconds: float | None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(
                "POST" if body else "GET",
                self.url + path,
                data=msgspec.json.encode(body) if body else None,
                headers={"Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=ANSWER_SECONDS),
                allow_redirects=False,
            ) as response:
                if response.status != 200:
                    raise _error(response.status, _message(await response.read()))
                yield response
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            raise _unavailable(error) from None


def _unavailable(error: Exception) -> Unavailable:
    if not isinstance(error, aiohttp.ClientConnectorError):
        return Unavailable(type(error).__name__)
    return (Absent if error.errno == errno.ECONNREFUSED else Unavailable)(str(error))


async def _read_chunks(lines: aiohttp.StreamReader) -> AsyncIterator[Chunk]:
    async for line in lines:
        if line.startswith(b"data: {"):
            chunk = _chunks.decode(line.removeprefix(b"data: "))
            if chunk.error:
                raise _error(chunk.error.code, chunk.error.message)
            yield chunk


def _message(body: bytes) -> str:
    try:
        return (_chunks.decode(body).error or Failure()).message
    except msgspec.DecodeError:
        return ""


def _error(status: int, said: str) -> Exception:
    if status < 500:
        return Refused(status, said)
    return (Failed if status == 500 else Unavailable)(f"status {status}")
