"""What a real vLLM said to the engines' contract tests, and the proxy that writes it down.

Each line of the recording is one exchange, with the KV events that followed it.
docs/contributing.md says how to record it again.
"""

import asyncio
import contextlib
import functools
import json
from pathlib import Path

import aiohttp
import msgspec
from aiohttp import web

from prefixgate_worker.vllm.stock.events import subscribe
from tests.support.vllm.server import Server

PATH = Path(__file__).with_name("recording.jsonl")
COMPLETIONS, RESET = "/v1/completions", "/reset_prefix_cache"
CACHE_INFO = "vllm:cache_config_info"
_SETTLE_SECONDS = 0.05


@functools.cache
def exchanges():
    return [json.loads(line) for line in PATH.read_text().splitlines()]


def question(body):
    """What decides an answer's tokens."""
    ignored = {"model", "cache_salt", "vllm_xargs", *(() if body["temperature"] else ("seed",))}
    return json.dumps({k: v for k, v in body.items() if k not in ignored}, sort_keys=True)


class Recorder(Server):
    """Stands between a worker and the real server, and lets one request through at a time."""

    def __init__(self, real_url, real_events):
        super().__init__()
        self._real_url, self._real_events = real_url, real_events
        self._exchanges = []
        self._one_at_a_time = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def running(self):
        async with super().running(), aiohttp.ClientSession() as self._session:
            with subscribe(self._real_events, self._real_url) as socket:
                listening = asyncio.create_task(self._listen(socket))
                await asyncio.sleep(1)  # vLLM connects in its own time.
                await self.fetch("/version")
                yield self
                listening.cancel()
        lines = (json.dumps(each, separators=(",", ":")) for each in self._exchanges)
        PATH.write_text("".join(f"{line}\n" for line in lines))

    async def handle(self, request):
        body = await request.json() if request.can_read_body else None
        exchange = {"path": request.path, "request": body, "events": []}
        call = functools.partial(
            self._session.request, request.method, self._real_url + request.path, json=body
        )
        if request.method == "GET":
            async with call() as real:
                text = await real.text()
            if all(each["path"] != request.path for each in self._exchanges):
                kept = [line for line in text.splitlines() if line.startswith(CACHE_INFO)]
                self._exchanges.insert(0, exchange | {"text": "\n".join(kept) or text})
            return web.Response(status=real.status, text=text)
        async with self._one_at_a_time:
            self._exchanges.append(exchange)
            try:
                async with call() as real:
                    if real.content_type == "text/event-stream":
                        return await self._pass_stream(request, real, exchange)
                    exchange |= {"status": real.status, "text": await real.text()}
                    return web.Response(status=real.status, text=exchange["text"])
            finally:
                await asyncio.sleep(_SETTLE_SECONDS)  # Late events are still this exchange's.

    async def _pass_stream(self, request, real, exchange):
        response = await self.open_stream(request)
        exchange["chunks"] = []
        async for line in real.content:
            if line.startswith(b"data: {"):
                exchange["chunks"].append(json.loads(line.removeprefix(b"data: ")))
            await response.write(line)
        return response

    async def _listen(self, socket):
        while True:
            frames = await socket.recv_multipart()
            self._exchanges[-1]["events"] += msgspec.msgpack.decode(frames[-1])[1]
            self.publisher.send_multipart(frames)
