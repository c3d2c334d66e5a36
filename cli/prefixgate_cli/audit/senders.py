"""Sends and times one request of `prefixgate audit`, over gRPC or over HTTP."""

import contextlib
import http.client
import json
import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

import grpc

from prefixgate import Client, Error
from prefixgate.errors import RETRY_HEADER
from prefixgate_cli.audit.inputs import Json

TIMEOUT_SECONDS = 300
_PURGE_SECONDS = 10
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    429: grpc.StatusCode.RESOURCE_EXHAUSTED,
    503: grpc.StatusCode.UNAVAILABLE,
}


class Probe(NamedTuple):
    seconds: float
    cached_tokens: int
    loaded_tokens: int = 0


class Sender(Protocol):
    """Calls a gateway with one key. Its methods raise Error."""

    def generate(self, fields: Json) -> Probe:
        """Times the first token of a request with these fields."""

    def purge(self, scope: str) -> None: ...


@dataclass(frozen=True)
class GrpcSender:
    client: Client

    def generate(self, fields: Json) -> Probe:
        started = time.perf_counter()
        stream = self.client.stream(**fields, timeout=TIMEOUT_SECONDS)
        first = next(stream)
        seconds = time.perf_counter() - started
        usage = [first, *stream][-1].usage
        return (
            Probe(seconds, usage.cached_tokens, usage.loaded_tokens) if usage else Probe(seconds, 0)
        )

    def purge(self, scope: str) -> None:
        self.client.purge(scope, timeout=_PURGE_SECONDS)


class HttpSender:
    def __init__(self, url: str, api_key: str, ca_file: Path | None) -> None:
        self._url = urlsplit(url)
        self._headers = {"authorization": f"Bearer {api_key}", "content-type": "application/json"}
        is_tls = self._url.scheme == "https"
        self._tls = ssl.create_default_context(cafile=ca_file) if is_tls else None

    def generate(self, fields: Json) -> Probe:
        path = "chat/completions" if "messages" in fields else "completions"
        seconds, reply = self._post(path, fields, TIMEOUT_SECONDS)
        details = reply["usage"]["prompt_tokens_details"]
        return Probe(seconds, details["cached_tokens"], details["loaded_tokens"])

    def purge(self, scope: str) -> None:
        self._post("cache/purge", {"cache_scope": scope}, _PURGE_SECONDS)

    def _post(self, path: str, fields: Json, timeout: float) -> tuple[float, Json]:
        """Returns the seconds that a request took on an open connection, and its reply."""
        body, target = json.dumps(fields).encode(), f"{self._url.path.rstrip('/')}/{path}"
        try:
            with contextlib.closing(self._connect(timeout)) as connection:
                started = time.perf_counter()
                connection.request("POST", target, body, self._headers)
                response = connection.getresponse()
                seconds, content = time.perf_counter() - started, response.read()
        except (OSError, http.client.HTTPException) as error:
            raise Error(grpc.StatusCode.UNAVAILABLE, f"--http-url: {error}") from None
        with contextlib.suppress(ValueError):
            if response.status == http.HTTPStatus.OK:
                return seconds, json.loads(content)
        raise _error_in(response, content)

    def _connect(self, timeout: float) -> http.client.HTTPConnection:
        host = self._url.netloc
        connection = (
            http.client.HTTPSConnection(host, timeout=timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(host, timeout=timeout)
        )
        connection.connect()
        return connection


def _error_in(response: http.client.HTTPResponse, content: bytes) -> Error:
    message = f"--http-url gave a {response.status} that is not a gateway's"
    with contextlib.suppress(ValueError, LookupError, TypeError):
        message = json.loads(content)["error"]["message"]
    retry = response.getheader(RETRY_HEADER, "")
    code = _CODES.get(response.status, grpc.StatusCode.UNKNOWN)
    return Error(code, message, int(retry) / 1000 if retry.isdecimal() else None)
