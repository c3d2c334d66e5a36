"""The floods that floods.py and readers.py start. Each runs until it is killed.

`flooder.py NAME KEY GRPC_PORT HTTP_PORT` aims one at those ports of this machine.
"""

import asyncio
import contextlib
import gzip
import json
import os
import resource
import socket
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc
import uvloop

from prefixgate.v1.gateway_pb2 import GenerateRequest

MEGABYTES_4 = 4_000_000
SERVICE = "/prefixgate.v1.GatewayService/"
# It shows a limit, and has no target for time: gRPC hands calls over in order of arrival.
MANY_CONNECTIONS = "gRPC: the same on 12 connections (no target)"

_OWN_CONNECTION = ("grpc.use_local_subchannel_pool", 1)
_SMALL_WINDOW = [("grpc.http2.bdp_probe", 0)]  # Or the caller's library would buffer megabytes.
_LONG: dict[str, Any] = {"max_tokens": 4000, "ignore_eos": True}


@dataclass(frozen=True)
class Target:
    key: str  # empty for none
    grpc_port: int
    http_port: int

    def channel(self, *options: tuple[str, int]) -> grpc.aio.Channel:
        return grpc.aio.insecure_channel(f"127.0.0.1:{self.grpc_port}", [_OWN_CONNECTION, *options])

    async def call(
        self, channel: grpc.aio.Channel, method: str, message: bytes, pause_seconds: float = 0
    ) -> grpc.StatusCode:
        metadata = [("authorization", f"Bearer {self.key}")] if self.key else []
        call = channel.unary_stream(method)(message, metadata=metadata)
        if pause_seconds:
            await asyncio.sleep(pause_seconds)
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for _ in call:
                pass
        return await call.code()

    def head(self, path: str, framing: str) -> bytes:
        key = f"authorization: Bearer {self.key}\r\n" if self.key else ""
        return f"POST {path} HTTP/1.1\r\nhost: flood\r\n{key}{framing}\r\n\r\n".encode()

    def post(self, path: str, body: bytes) -> bytes:
        return self.head(path, f"content-length: {len(body)}") + body


Flood = Callable[[Target], Awaitable[None]]


async def exchange(port: int, request: bytes, *, until_closed: bool = False) -> bytes:
    """Sends it on a new connection, and returns the reply's first line."""
    with contextlib.suppress(OSError):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        with contextlib.closing(writer):
            # Or the kernel would spend the gateway's cores on buffering gigabytes for the sender.
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 17)
            view = memoryview(request)
            for start in range(0, len(view), 1 << 18):
                writer.write(view[start : start + (1 << 18)])
                await writer.drain()
            return await (reader.read() if until_closed else reader.readline())
    return b""


async def _repeat(count: int, once: Callable[[int], Awaitable[object]]) -> None:
    """`count` callers, each of which goes again as soon as it has its answer."""

    async def caller(n: int) -> None:
        while True:
            await once(n)

    print("flooding", flush=True)
    await asyncio.gather(*map(caller, range(count)))


def calls(count: int, method: str, message: Callable[[], bytes], connections: int = 1) -> Flood:
    async def flood(target: Target) -> None:
        channels, data = [target.channel() for _ in range(connections)], message()
        await _repeat(count, lambda n: target.call(channels[n % connections], method, data))

    return flood


def generates(count: int, fields: Callable[[], dict[str, Any]], connections: int = 1) -> Flood:
    def message() -> bytes:
        return GenerateRequest(**{"max_tokens": 1} | fields()).SerializeToString()

    return calls(count, f"{SERVICE}Generate", message, connections)


def raw(count: int, request: Callable[[Target], bytes], *, holds: bool = False) -> Flood:
    async def flood(target: Target) -> None:
        data = request(target)
        await _repeat(count, lambda _: exchange(target.http_port, data, until_closed=holds))

    return flood


def posts(count: int, fields: Callable[[], dict[str, Any]]) -> Flood:
    def request(target: Target) -> bytes:
        body = {"max_tokens": 1} | fields()
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        return target.post(path, text.encode())

    return raw(count, request)


async def _silent(target: Target) -> None:
    ports = (target.grpc_port, target.http_port)
    await _repeat(2 * 1100, lambda n: exchange(ports[n % 2], b"", until_closed=True))


def grpc_readers(count: int, n: int, pause_seconds: float) -> Flood:
    """Callers that ask for long answers, read nothing for a time, and then read at full speed."""
    request = GenerateRequest(prompt="Hello", n=n, logprobs=True, top_logprobs=5, **_LONG)
    message = request.SerializeToString()

    async def read(target: Target) -> None:
        async with target.channel(*_SMALL_WINDOW) as channel:
            await target.call(channel, f"{SERVICE}Generate", message, pause_seconds)

    return lambda target: _repeat(count, lambda _: read(target))


def http_readers(count: int, n: int, pause_seconds: float, top_logprobs: int = 5) -> Flood:
    """As `grpc_readers`."""
    options = {"n": n, "logprobs": top_logprobs, "stream": True, **_LONG}

    async def read(target: Target) -> None:
        body = json.dumps({"prompt": "Hello", **options})
        framing = f"connection: close\r\ncontent-length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", target.http_port)
        with contextlib.closing(writer):
            writer.write(target.head("/v1/completions", framing) + body.encode())
            await asyncio.sleep(pause_seconds)
            while await reader.read(1 << 20):
                pass

    return lambda target: _repeat(count, lambda _: read(target))


def _costly_template() -> dict[str, Any]:
    return _chat(1)() | {"chat_template_kwargs": {"documents": "x" * 250_000}}


def _chat(count: int, role: str = "user") -> Callable[[], dict[str, Any]]:
    return lambda: {"messages": [{"role": role, "content": ""}] * count}


def _emoji() -> dict[str, Any]:
    return {"prompt": "\N{GRINNING FACE}" * 660_000}


def _unfinished(target: Target) -> bytes:
    return target.post("/v1/completions", bytes(4 << 20))[:-1]


def _tiny_chunks(target: Target) -> bytes:
    return target.head("/v1/completions", "transfer-encoding: chunked") + b"1\r\n \r\n" * 600_000


def _headers(target: Target) -> bytes:
    return target.head("/v1/completions", "\r\n".join(["a:"] * 60_000))


FLOODS: dict[str, Flood] = {
    "gRPC: 4 MB messages, 64 at once": generates(64, lambda: {"prompt": "x" * MEGABYTES_4}),
    "gRPC: 140,000 empty messages, 8 at once": generates(8, _chat(140_000)),
    "gRPC: 8,000 empty messages, 8 at once": generates(8, _chat(8000)),
    "gRPC: 660,000 emoji, 8 at once": generates(8, _emoji),
    "gRPC: a 4 MB role, 8 at once": generates(8, _chat(1, "x" * MEGABYTES_4)),
    "gRPC: 4 million token ids, 8 at once": generates(8, lambda: {"token_ids": [5] * MEGABYTES_4}),
    "gRPC: 3,000 calls at once": generates(3000, lambda: {"prompt": "Hello"}),
    MANY_CONNECTIONS: generates(3000, lambda: {"prompt": "Hello"}, 12),
    "gRPC: 100 statuses at once": calls(100, f"{SERVICE}GetCacheStatus", bytes),
    "gRPC: 1,000 purges at once": calls(1000, f"{SERVICE}Purge", bytes),
    "gRPC: 4 MB health checks, 64 at once": calls(
        64, "/grpc.health.v1.Health/Check", lambda: bytes(MEGABYTES_4)
    ),
    "gRPC: 4 MB gzipped, 64 at once": calls(
        64, f"{SERVICE}Generate", lambda: gzip.compress(bytes(MEGABYTES_4))
    ),
    "HTTP: 4 MB bodies, 64 at once": posts(64, lambda: {"prompt": "x" * MEGABYTES_4}),
    "HTTP: 300 unfinished 4 MiB bodies": raw(300, _unfinished, holds=True),
    "HTTP: 140,000 empty messages, 8 at once": posts(8, _chat(140_000)),
    "HTTP: 8,000 empty messages, 8 at once": posts(8, _chat(8000)),
    "HTTP: 660,000 emoji, 8 at once": posts(8, _emoji),
    "HTTP: 200,000 token ids, 8 at once": posts(8, lambda: {"prompt": [5] * 200_000}),
    "HTTP: 300 requests at once": posts(300, lambda: {"prompt": "Hello"}),
    "HTTP: one-byte chunks, 8 at once": raw(8, _tiny_chunks),
    "HTTP: 60,000 headers, 8 at once": raw(8, _headers),
    "1,100 silent connections to each port": _silent,
}

READERS: dict[str, Flood] = {
    "gRPC: 64 answers, never read": grpc_readers(1, 64, 3600),
    "HTTP: 64 answers, never read": http_readers(1, 64, 3600),
    "gRPC: 8 streams, read in bursts": grpc_readers(8, 1, 8),
    "HTTP: 8 streams, read in bursts": http_readers(8, 1, 8),
    "HTTP: 64 streams with 20 top logprobs": http_readers(64, 1, 0, top_logprobs=20),
    "HTTP: 8 costly templates at once": posts(8, _costly_template),
}


if __name__ == "__main__":
    name, key, grpc_port, http_port = sys.argv[1:]
    os.nice(19)  # A real flood does not take the gateway's cores to make itself.
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    uvloop.run((FLOODS | READERS)[name](Target(key, int(grpc_port), int(http_port))))
