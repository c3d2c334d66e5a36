"""The two sockets of something that plays vLLM: its HTTP port, and the publisher of its events."""

import contextlib

import httpx
import zmq
from aiohttp import web

from tests.support.ports import free_port


class Remote:
    """A vLLM, real or not, as a test reaches it."""

    def __init__(self, url, events):
        self.url, self.events = url, events

    @property
    def settings(self):
        return {"vllm_url": self.url, "vllm_events": self.events}

    async def fetch(self, path, method="GET"):
        async with httpx.AsyncClient(trust_env=False) as http:
            return (await http.request(method, self.url + path)).raise_for_status().text


class Server(Remote):
    def __init__(self, events=None):
        self._port = free_port()
        super().__init__(
            f"http://127.0.0.1:{self._port}", events or f"tcp://127.0.0.1:{free_port()}"
        )
        self.binds = self.events.startswith("ipc://")
        self._runner = None

    @contextlib.asynccontextmanager
    async def running(self):
        await self.start()
        try:
            yield self
        finally:
            await self.kill()

    async def start(self):
        self.publisher = zmq.Context.instance().socket(zmq.PUB)
        self.publisher.reconnect_ivl = 10
        (self.publisher.bind if self.binds else self.publisher.connect)(self.events)
        server = web.Server(self.handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self._port).start()

    async def kill(self):
        if runner := self._runner:
            self._runner = None
            for connection in runner.server.connections:
                connection.force_close()
            await runner.cleanup()
            self.publisher.close(linger=0)

    async def open_stream(self, request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        return response
