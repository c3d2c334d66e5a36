"""The HTTP routes."""

import asyncio
import json
import time
from collections.abc import Awaitable

import grpc
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from prefixgate.internal.rpc import Refusal
from prefixgate.internal.serving import is_cancelling
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.gateway import Gateway, request_id
from prefixgate_gateway.generation import Caller
from prefixgate_gateway.openai.requests import Parsed, parse_json, parse_request
from prefixgate_gateway.openai.responses import Formatter, Json, error_body, refusal_response
from prefixgate_gateway.validation import check_model

_BODY_SECONDS = 60
_NO_SUCH_ROUTE = (
    "this route is not supported; there are /v1/chat/completions, /v1/completions and /v1/models"
)


def http_app(gateway: Gateway) -> Starlette:
    model = {
        "id": gateway.model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "prefixgate",
    }

    async def models(request: Request) -> Response:
        gateway.access.tenant(request.headers.get("authorization", ""))
        if name := request.path_params.get("name"):
            check_model(name, gateway.model)
            return JSONResponse(model)
        return JSONResponse({"object": "list", "data": [model]})

    async def health(request: Request) -> Response:
        if gateway.fleet.serving:
            return PlainTextResponse("ok\n")
        return PlainTextResponse("no worker\n", 503)

    return Starlette(
        routes=[
            Route("/v1/chat/completions", _Completions(gateway, chat=True), methods=["POST"]),
            Route("/v1/completions", _Completions(gateway, chat=False), methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", models),
            Route("/health", health),
        ],
        exception_handlers=dict.fromkeys((Refusal, HTTPException, Exception), _error_response),
    )


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        response = refusal_response(error)
    elif isinstance(error, HTTPException):
        message = _NO_SUCH_ROUTE if error.status_code == 404 else error.detail
        response = JSONResponse(error_body(message), error.status_code, error.headers)
    else:  # Starlette raises it again, for the server to log and to close the connection.
        body = error_body("the gateway failed; see its log", "server_error")
        response = JSONResponse(body, 500, {"connection": "close"})
    if known_id := getattr(request.state, "request_id", None):
        response.headers["x-request-id"] = known_id
    return response


class _Completions:
    """Plain ASGI, so that the status is not sent before the first token or the refusal."""

    def __init__(self, gateway: Gateway, *, chat: bool) -> None:
        self._gateway = gateway
        self._chat = chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, gateway = Request(scope, receive), self._gateway
        request.state.request_id = request_id(request.headers.get("x-request-id", ""))
        caller = gateway.caller(request.headers.get("authorization", ""), request.state.request_id)
        try:
            body = await _read_body(request, gateway.settings.max_request_bytes)
            parsed = parse_request(parse_json(body), chat=self._chat)
        except ClientDisconnect:
            return
        except (Refusal, HTTPException):
            gateway.metrics.of(caller.account.tenant).count_request(
                grpc.StatusCode.INVALID_ARGUMENT
            )
            raise
        tokenizer = gateway.generation.prompts.tokenizer
        formatter = Formatter(parsed, caller.request_id, gateway.model, tokenizer)
        answer = self._stream if parsed.stream else self._answer
        await _unless_disconnected(answer(caller, parsed, formatter, send), receive)

    async def _answer(self, caller: Caller, parsed: Parsed, form: Formatter, send: Send) -> None:
        whole, texts = pb.GenerateResponse(), []

        async def collect(news: pb.GenerateResponse) -> None:
            whole.MergeFrom(news)
            texts.append(news.text)

        await self._gateway.generation.generate(caller, parsed.request, collect)
        whole.text = "".join(texts)
        body = json.dumps(form.whole(whole)).encode()
        await send(_start(caller, b"application/json", (b"content-length", b"%d" % len(body))))
        await send({"type": "http.response.body", "body": body})

    async def _stream(self, caller: Caller, parsed: Parsed, form: Formatter, send: Send) -> None:
        started = False

        async def forward(news: pb.GenerateResponse) -> None:
            nonlocal started
            if not started:
                started = True
                unbuffered = ((b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))
                await send(_start(caller, b"text/event-stream; charset=utf-8", *unbuffered))
            body = b"".join(_event(json.dumps(chunk).encode()) for chunk in form.chunks(news))
            await send({"type": "http.response.body", "body": body, "more_body": True})

        try:
            await self._gateway.generation.generate(caller, parsed.request, forward)
            last = b"[DONE]"
        except Refusal as refusal:
            if not started:
                raise
            last = bytes(refusal_response(refusal).body)
        await send({"type": "http.response.body", "body": _event(last)})


async def _read_body(request: Request, limit: int) -> bytes:
    too_large = HTTPException(413, f"the body is over the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
    except TimeoutError:
        raise HTTPException(408, f"the body took over {_BODY_SECONDS} s to arrive") from None
    return bytes(body)


async def _unless_disconnected(work: Awaitable[None], receive: Receive) -> None:
    task = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(receive())  # The body is read, so nothing else can come.
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        await task
    except asyncio.CancelledError:
        if is_cancelling():
            raise
    finally:
        disconnect.cancel()


def _start(caller: Caller, content_type: bytes, *more: tuple[bytes, bytes]) -> Json:
    headers = [(b"content-type", content_type), (b"x-request-id", caller.request_id.encode())]
    return {"type": "http.response.start", "status": 200, "headers": [*headers, *more]}


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
