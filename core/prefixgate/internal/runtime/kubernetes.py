"""Reads one key of one Secret from the Kubernetes API server, as the pod's service account."""

import asyncio
import base64
import contextlib
import json
import os
import ssl
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import h11

ACCOUNT_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
ANSWER_SECONDS = 5.0
WATCH_SECONDS = 60  # A connection that has died silently is noticed after this long.


class ApiError(Exception):
    """The API server did not answer, or refused. The message quotes neither token nor Secret."""


class SecretKey:
    """One key of a Secret. Its value is None while the Secret or the key does not exist."""

    def __init__(self, secret: str, key: str) -> None:
        namespace, name = secret.split("/")
        # A role that is limited to one name allows only lists and watches that select that name.
        selector = urlencode({"fieldSelector": f"metadata.name={name}"})
        self._target = f"/api/v1/namespaces/{namespace}/secrets?{selector}"
        self._key = key
        self._resource_version = ""

    async def read(self) -> bytes | None:
        """Returns the latest value. Raises ApiError."""
        async with _asking(ANSWER_SECONDS), contextlib.aclosing(_get(self._target)) as lines:
            page = json.loads(b"".join([line async for line in lines]))
            self._resource_version = page["metadata"]["resourceVersion"]
            return self._value(page["items"][0]) if page["items"] else None

    async def watch(self, changed: Callable[[bytes | None], None]) -> None:
        """Reports each value since the last `read`, until the watch expires. Raises ApiError."""
        query = {"resourceVersion": self._resource_version, "timeoutSeconds": WATCH_SECONDS}
        events = _get(f"{self._target}&watch=true&{urlencode(query)}")
        async with _asking(WATCH_SECONDS + ANSWER_SECONDS), contextlib.aclosing(events):
            async for line in events:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(f"the watch ended with status {event['object']['code']}")
                changed(None if event["type"] == "DELETED" else self._value(event["object"]))

    def _value(self, secret: dict[str, Any]) -> bytes | None:
        encoded = (secret.get("data") or {}).get(self._key)
        return None if encoded is None else base64.b64decode(encoded)


@contextlib.asynccontextmanager
async def _asking(seconds: float) -> AsyncGenerator[None]:
    """Limits the block's time, and turns each way in which a request can fail into ApiError."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise ApiError("no answer in time") from None
    except OSError as error:
        raise ApiError(str(error)) from None
    except (h11.ProtocolError, ValueError, LookupError, TypeError, AttributeError) as error:
        # The error's own text may quote the token or the Secret.
        raise ApiError(f"no valid answer ({type(error).__name__})") from None


async def _get(target: str) -> AsyncGenerator[bytes]:
    """Yields the lines of a response's body as they arrive."""
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
    if not (host and port):
        raise ApiError("KUBERNETES_SERVICE_HOST and KUBERNETES_SERVICE_PORT are not set")
    token = (ACCOUNT_FOLDER / "token").read_text().strip()  # The kubelet rotates it.
    # Python 3.13's default context is stricter, and refuses the CAs of some older clusters.
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(ACCOUNT_FOLDER / "ca.crt")
    headers = {
        "Host": f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        "Authorization": f"Bearer {token}",
        "Accept": "application/json",
        "User-Agent": "prefixgate",
    }
    http = h11.Connection(h11.CLIENT)
    request = http.send(h11.Request(method="GET", target=target, headers=[*headers.items()]))
    reader, writer = await asyncio.open_connection(host, int(port), ssl=tls)
    try:
        writer.write(request)
        rest = b""
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(2**16))
            elif isinstance(event, h11.Response) and event.status_code != 200:
                raise ApiError(f"status {event.status_code} {event.reason.decode()}")
            elif isinstance(event, h11.Data):
                *lines, rest = (rest + event.data).split(b"\n")
                for line in lines:
                    yield line
        if rest:
            yield rest
    finally:
        writer.transport.abort()
