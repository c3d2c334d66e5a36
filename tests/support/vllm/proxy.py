"""Stands before a real stock vLLM, to watch requests and to add faults that vLLM does not show."""

import asyncio
import contextlib
import json

import aiohttp
import zmq
import zmq.asyncio
from aiohttp import web

from prefixgate_worker.vllm.stock.events import subscribe
from tests.support.ports import free_port
from tests.support.vllm.remote import Remote


class Proxy(Remote):
    """It passes everything on, until a test sets one of its attributes."""

    def __init__(self, vllm):
        self._vllm, self._port, self._stack = vllm, free_port(), contextlib.AsyncExitStack()
        super().__init__(f"http://127.0.0.1:{self._port}", f"tcp://127.0.0.1:{free_port()}")
        self.bodies = []  # of the completions that it was asked for
        self.num_running = 0
        self.prefills = asyncio.Event()  # Clear it, and no request gets its first token.
        self.prefills.set()
        self.chunk_seconds = 0
        self.loses_events = self.drops_salts = False
        self.stream_error = None  # a status, with which each stream ends at its start
        self.pages = {}  # by path, a function of the reply's text. None from it is a 404.

    @contextlib.asynccontextmanager
    async def running(self):
        await self.start()
        try:
            yield self
        finally:
            await self.kill()

    async def start(self):
        stack = self._stack
        self._http = await stack.enter_async_context(aiohttp.ClientSession())
        self.publisher = stack.enter_context(zmq.Context.instance().socket(zmq.PUB))
        self.publisher.reconnect_ivl, self.publisher.linger = 10, 0
        self.publisher.connect(self.events)
        events = stack.enter_context(subscribe(self._vllm.events, self._vllm.url))
        stack.callback(asyncio.create_task(self._pass_events(events)).cancel)
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(lambda: [each.force_close() for each in server.connections])
        await web.TCPSite(runner, "127.0.0.1", self._port).start()

    async def kill(self):
        """To a worker it looks as if vLLM had died."""
        await self._stack.aclose()

    async def _pass_events(self, events):
        while True:
            frames = await events.recv_multipart()
            if not self.loses_events:
                self.publisher.send_multipart(frames)

    async def _handle(self, request):
        body = await request.json() if request.can_read_body else None
        if request.path == "/v1/completions":
            self.bodies.append(body)
            if self.stream_error:
                error = {"message": f"no, {body['cache_salt']}", "code": self.stream_error}
                text = f"data: {json.dumps({'error': error})}\n\n"
                return web.Response(text=text, content_type="text/event-stream")
            if self.drops_salts:
                body = body | {"cache_salt": None}
        url = self._vllm.url + request.path_qs
        async with self._http.request(request.method, url, json=body) as reply:
            if reply.content_type == "text/event-stream":
                return await self._pass_stream(request, reply)
            text = self.pages.get(request.path, str)(await reply.text())
            return web.Response(status=404 if text is None else reply.status, text=text)

    async def _pass_stream(self, request, reply):
        response = web.StreamResponse(headers={"Content-Type": reply.content_type})
        await response.prepare(request)
        self.num_running += 1
        try:
            await self.prefills.wait()
            async for line in reply.content:
                await response.write(line)
                await asyncio.sleep(self.chunk_seconds if line.strip() else 0)
        finally:
            self.num_running -= 1
        return response
