"""The plug-in's routes in vLLM's API server: the description, and the worker's WebSocket."""

import asyncio
import contextlib

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from prefixgate_worker.vllm_plugin import protocol as p
from prefixgate_worker.vllm_plugin.session import InUse, Session, Sessions


def routes(sessions: Sessions) -> list[BaseRoute]:
    async def describe(request: Request) -> Response:
        return Response(msgspec.json.encode(sessions.description), media_type="application/json")

    async def serve(socket: WebSocket) -> None:
        if "origin" in socket.headers:  # A web page could otherwise reach a port on loopback.
            await socket.close()
            return
        await socket.accept()
        try:
            async with sessions.open() as session:
                await socket.send_bytes(p.encode(sessions.description))
                await _converse(socket, session)
        except InUse:
            await socket.close(p.IN_USE)

    return [Route(p.PATH, describe), WebSocketRoute(p.PATH, serve)]


async def _converse(socket: WebSocket, session: Session) -> None:
    async def send_batches() -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # The socket has closed.
            while True:
                await socket.send_bytes(await session.next_batch())

    sending = asyncio.create_task(send_batches())
    try:
        while (message := await socket.receive())["type"] == "websocket.receive":
            await session.receive(message.get("bytes") or b"")
    finally:
        sending.cancel()
