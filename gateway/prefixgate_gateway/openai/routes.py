"""The HTTP routes."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator

import grpc
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from prefixgate.internal.config.settings import GatewaySettings
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.http_server import connection_in_use
from prefixgate.internal.runtime.lingering import discard_at
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway.admission import Caller, Kind, request_id
from prefixgate_gateway.gateway import Gateway
from prefixgate_gateway.openai.requests import Parsed, parse_json, parse_request
from prefixgate_gateway.openai.responses import BadBody, Formatter, error_body, refusal_response

_INLINE_BYTES = 4096
_INLINE_LOGPROBS = 64
_UNBUFFERED = ((b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no"))
_NO_SUCH_ROUTE = (
    "this route is not supported; there are /v1/chat/completions, /v1/completions and /v1/models"
)


def http_app(gateway: Gateway) -> Starlette:
    created = int(time.time())

    def describe(name: str) -> dict[str, object]:
        model = gateway.models.find(name)
        fields = {"id": name, "object": "model", "created": created, "owned_by": "prefixgate"}
        return fields | {"alias_of": model.name} if name in model.aliases else fields

    async def models(request: Request) -> Response:
        async with _admitted(gateway, Kind.MODELS, request):
            if name := request.path_params.get("name", ""):
                body = describe(name)
            else:
                body = {"object": "list", "data": [*map(describe, gateway.models.by_id)]}
        return JSONResponse(body, headers={"x-request-id": _request_id(request)})

    async def no_such_route(request: Request, error: Exception) -> Response:
        await gateway.admission.refuse_keyless(
            "no route", _request_id(request), grpc.StatusCode.NOT_FOUND
        )
        return await _error_response(request, error)

    async def health(request: Request) -> Response:
        if gateway.num_serving:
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
        exception_handlers={
            HTTPException: no_such_route,
            Refusal: _error_response,
            Exception: _error_response,
        },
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
    response.headers["x-request-id"] = _request_id(request)
    return response


def _request_id(request: Request) -> str:
    if not hasattr(request.state, "request_id"):
        request.state.request_id = request_id(request.headers.get("x-request-id", ""))
    return str(request.state.request_id)


@contextlib.asynccontextmanager
async def _admitted(gateway: Gateway, kind: Kind, request: Request) -> AsyncIterator[Caller]:
    authorization = request.headers.get("authorization", "")
    account = await gateway.admission.identify(kind, authorization, _request_id(request))
    discard_at(request.scope, account.turns.reading)
    async with gateway.admission.admit(kind, account, _request_id(request)) as caller:
        with connection_in_use(request.scope, caller.job.tenant):
            yield caller


class _Reply:
    def __init__(self, send: Send, request_id: str) -> None:
        self.is_streaming = False
        self._send = send
        self._request_id = request_id

    async def stream(self, events: bytes) -> None:
        if not self.is_streaming:
            self.is_streaming = True
            await self._start(b"text/event-stream; charset=utf-8", *_UNBUFFERED)
        await self._send({"type": "http.response.body", "body": events, "more_body": True})

    async def end(self, body: bytes) -> None:
        if not self.is_streaming:
            await self._start(b"application/json", (b"content-length", b"%d" % len(body)))
        await self._send({"type": "http.response.body", "body": body})

    async def _start(self, content_type: bytes, *more: tuple[bytes, bytes]) -> None:
        headers = [(b"content-type", content_type), (b"x-request-id", self._request_id.encode())]
        await self._send(
            {"type": "http.response.start", "status": 200, "headers": [*headers, *more]}
        )


class _Completions:
    """Plain ASGI, so that the status is not sent before the first token or the refusal."""

    def __init__(self, gateway: Gateway, *, chat: bool) -> None:
        self._gateway = gateway
        self._chat = chat

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        reply = _Reply(send, _request_id(request))
        try:
            async with _admitted(self._gateway, Kind.GENERATE, request) as caller:
                last = await self._serve(caller, request, reply)
        except Refusal as refusal:
            if not reply.is_streaming:
                raise
            last = _event(bytes(refusal_response(refusal).body))
        await reply.end(last)

    async def _serve(self, caller: Caller, request: Request, reply: _Reply) -> bytes:
        """Returns the last of the response's body."""
        gateway = self._gateway
        body = await _read_body(request, caller, gateway.settings)
        async with _unless_disconnected(request.receive):
            parsed = await self._parse(caller, body)
            del body  # Or it would be held for as long as the answer takes.
            model = gateway.models.find(parsed.request.model)
            form = Formatter(parsed, caller.job.request_id, model.name, model.tokenizer)
            if parsed.stream:
                return await self._stream(caller, parsed.request, form, reply)
            return await self._answer(caller, parsed.request, form)

    async def _parse(self, caller: Caller, body: list[bytes]) -> Parsed:
        caller.input_bytes, limit = sum(map(len, body)), self._gateway.max_values

        def parse() -> Parsed:
            return parse_request(parse_json(b"".join(body), limit), chat=self._chat)

        is_long = caller.input_bytes > _INLINE_BYTES
        return await self._gateway.threads.run(caller, parse, is_long=is_long)

    async def _answer(self, caller: Caller, request: pb.GenerateRequest, form: Formatter) -> bytes:
        whole, texts = pb.GenerateResponse(), []

        async def collect(news: pb.GenerateResponse) -> None:
            whole.MergeFrom(news)
            texts.append(news.text)

        await collect(await self._gateway.generation.generate(caller, request, collect))
        whole.text = "".join(texts)
        return await self._gateway.threads.run(
            caller,
            lambda: json.dumps(form.whole(whole)).encode(),
            is_long=len(whole.logprobs) > _INLINE_LOGPROBS,
        )

    async def _stream(
        self, caller: Caller, request: pb.GenerateRequest, form: Formatter, reply: _Reply
    ) -> bytes:
        def events(news: pb.GenerateResponse) -> bytes:
            return b"".join(_event(json.dumps(chunk).encode()) for chunk in form.chunks(news))

        generate = self._gateway.generation.generate
        last = await generate(caller, request, lambda news: reply.stream(events(news)))
        if not reply.is_streaming:
            await reply.stream(b"")
        return events(last) + _event(b"[DONE]")


async def _read_body(request: Request, caller: Caller, settings: GatewaySettings) -> list[bytes]:
    """Returns it in pieces, since even joining them is work for a thread."""
    _check_size(int(request.headers.get("content-length", 0)), settings.max_request_bytes)
    pieces, size = [], 0
    try:
        async with asyncio.timeout(settings.body_seconds):
            async for piece in request.stream():
                pieces.append(piece)
                _check_size(size := size + len(piece), settings.max_request_bytes)
                if seconds := caller.account.turns.reading.spend(len(piece)):
                    await asyncio.sleep(seconds)
    except TimeoutError:
        raise BadBody(408, f"the body took over {settings.body_seconds:g} s to arrive") from None
    except ClientDisconnect:
        raise _disconnected() from None
    return pieces


def _check_size(num_bytes: int, limit: int) -> None:
    if num_bytes > limit:
        raise BadBody(413, f"the body is over the limit of {limit} bytes")


@contextlib.asynccontextmanager
async def _unless_disconnected(receive: Receive) -> AsyncIterator[None]:
    async def watch() -> None:
        await receive()  # The body is read, so nothing else can come.
        connected.reschedule(0)

    try:
        async with asyncio.timeout(None) as connected:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if not connected.expired():
            raise
        raise _disconnected() from None


def _disconnected() -> Refusal:
    return Refusal(grpc.StatusCode.CANCELLED, "the caller closed the connection")


def _event(data: bytes) -> bytes:
    return b"data: " + data + b"\n\n"
