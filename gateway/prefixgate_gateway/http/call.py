"""One HTTP call, in any dialect: its admission, its body, and a caller that disconnects."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Send

from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime.http_server import connection_in_use
from prefixgate.internal.runtime.lingering import discard_at
from prefixgate_gateway.gateway import Gateway
from prefixgate_gateway.http.fields import Json, parse_json
from prefixgate_gateway.http.reply import Reply
from prefixgate_gateway.prompt.memory import TenantMemory
from prefixgate_gateway.tenants.admission import request_id
from prefixgate_gateway.tenants.caller import Caller, CallKind

Result = TypeVar("Result")
# Reads a parsed body. A long body comes with the memory of its tenant's earlier ones.
Reader = Callable[[Json, TenantMemory | None], Result]

_INLINE_BYTES = 4096
_NOT_ENCODED = ("", "identity", "utf-8", "utf8")  # Some clients put their charset there.


class HttpCall:
    """What a route's handler is given. Its methods raise Refusal."""

    def __init__(self, gateway: Gateway, request: Request, send: Send, api_key: str) -> None:
        self.gateway = gateway
        self.request = request
        self.request_id = request_id(request.headers)
        self.reply = Reply(send, self.request_id)
        self._send = send
        self._api_key = api_key

    @contextlib.asynccontextmanager
    async def admitted(self, kind: CallKind) -> AsyncIterator[Caller]:
        """Checks the API key, and holds one of the tenant's slots during the block."""
        admission, request = self.gateway.admission, self.request
        credential = await admission.identify(kind, self._api_key, self.request_id)
        if kind in (CallKind.GENERATE, CallKind.WARM):
            self.reply.rates = partial(admission.rates_of, credential)
        discard_at(request.scope, credential.account.throttle.reading)
        async with admission.admit(kind, credential, self.request_id, request.headers) as caller:
            with connection_in_use(request.scope, caller.job.tenant):
                yield caller

    async def read_body(self, caller: Caller) -> list[bytes]:
        """Returns the body in pieces, since even joining them is work for a thread."""
        self._check_encoding()
        self._check_size(int(self.request.headers.get("content-length", 0)))
        pieces, size, body_seconds = [], 0, self.gateway.settings.body_seconds
        try:
            async with asyncio.timeout(body_seconds):
                async for piece in self.request.stream():
                    pieces.append(piece)
                    self._check_size(size := size + len(piece))
                    if seconds := caller.account.throttle.reading.spend(len(piece)):
                        await asyncio.sleep(seconds)
        except TimeoutError:
            problem = f"the body took over {body_seconds:g} s to arrive"
            raise Refusal(Kind.BODY_TOO_SLOW, problem) from None
        except ClientDisconnect:
            raise _disconnected() from None
        return pieces

    async def parse_body(self, caller: Caller, body: list[bytes], read: Reader[Result]) -> Result:
        """Parses `body` as JSON, and returns what `read` makes of that.

        It empties `body`, which would otherwise be held for as long as the answer takes.
        """
        caller.input_bytes, limit = sum(map(len, body)), self.gateway.models.of(caller).max_values
        is_long = caller.input_bytes > _INLINE_BYTES
        memory = self.gateway.memory.of(caller.job.tenant, caller.arrived) if is_long else None
        try:
            return await self.gateway.threads.run(
                caller,
                lambda: read(parse_json(b"".join(body), limit, is_lazy=is_long), memory),
                is_long=is_long,
            )
        finally:
            body.clear()

    @contextlib.asynccontextmanager
    async def unless_disconnected(self) -> AsyncIterator[None]:
        """Ends the block if the caller closes its connection. Read the body first."""

        async def watch() -> None:
            await self.request.receive()  # After the body, only a disconnect can come.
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

    async def respond(self, response: Response | Json) -> None:
        """Sends a whole response, or a JSON body with the status 200."""
        if not isinstance(response, Response):
            response = JSONResponse(response)
        response.headers.update(self.reply.own_headers())
        await response(self.request.scope, self.request.receive, self._send)

    def _check_encoding(self) -> None:
        for encoding in self.request.headers.getlist("content-encoding"):
            if encoding.lower() not in _NOT_ENCODED:
                raise Refusal(
                    Kind.BODY_ENCODED,
                    f"Content-Encoding {encoding[:40]!r} is not supported; "
                    "send the body uncompressed, without that header",
                )

    def _check_size(self, num_bytes: int) -> None:
        if num_bytes > (limit := self.gateway.settings.max_request_bytes):
            raise Refusal(Kind.BODY_TOO_LARGE, f"the body is over the limit of {limit} bytes")


def _disconnected() -> Refusal:
    return Refusal(Kind.CANCELLED, "the caller closed the connection")
