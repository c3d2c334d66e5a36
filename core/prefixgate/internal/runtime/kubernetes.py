"""A small client of the Kubernetes API server, as the pod's service account.

It ignores HTTPS_PROXY, which a pod has for the hub or the store.
"""

import asyncio
import base64
import contextlib
import json
import os
import ssl
from collections.abc import AsyncGenerator, Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import h11

ACCOUNT_FOLDER = Path("/var/run/secrets/kubernetes.io/serviceaccount")
ANSWER_SECONDS = 5.0
CONFIG_MAP_SECONDS = 30.0  # Its caller has no file to fall back on.
WATCH_SECONDS = 60  # A connection that has died silently is noticed after this long.


class ApiError(Exception):
    """The API server did not answer, or refused. The message quotes neither token nor Secret."""


class _NotFound(ApiError):
    pass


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
        async with _asking(ANSWER_SECONDS):
            page = await _call("GET", self._target)
            self._resource_version = page["metadata"]["resourceVersion"]
            return self._value(page["items"][0]) if page["items"] else None

    async def watch(self, changed: Callable[[bytes | None], None]) -> None:
        """Reports each value since the last `read`, until the watch expires. Raises ApiError."""
        query = {"resourceVersion": self._resource_version, "timeoutSeconds": WATCH_SECONDS}
        events = _lines("GET", f"{self._target}&watch=true&{urlencode(query)}")
        async with _asking(WATCH_SECONDS + ANSWER_SECONDS), contextlib.aclosing(events):
            async for line in events:
                event = json.loads(line)
                if event["type"] == "ERROR":
                    raise ApiError(f"the watch ended with status {event['object']['code']}")
                changed(None if event["type"] == "DELETED" else self._value(event["object"]))

    def _value(self, secret: dict[str, Any]) -> bytes | None:
        encoded = (secret.get("data") or {}).get(self._key)
        return None if encoded is None else base64.b64decode(encoded)


class ConfigMap:
    """One ConfigMap, named as NAMESPACE/NAME. Methods raise ApiError."""

    def __init__(self, name: str) -> None:
        namespace, self._name = name.split("/")
        self._target = f"/api/v1/namespaces/{namespace}/configmaps/{self._name}"

    async def read(self) -> dict[str, str]:
        """Returns the data, which is empty if the ConfigMap does not exist."""
        try:
            async with _asking(CONFIG_MAP_SECONDS):
                return dict((await _call("GET", self._target)).get("data") or {})
        except _NotFound:
            return {}

    async def write(self, data: dict[str, str]) -> None:
        # An apply names what it creates, so a role can allow it for this ConfigMap alone.
        target = f"{self._target}?fieldManager=prefixgate&force=true"
        head = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": self._name}}
        async with _asking(CONFIG_MAP_SECONDS):
            await _call("PATCH", target, json.dumps(head | {"data": data}).encode())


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


async def _call(method: str, target: str, patch: bytes = b"") -> Any:
    """Returns a whole response's JSON."""
    async with contextlib.aclosing(_lines(method, target, patch)) as lines:
        return json.loads(b"".join([line async for line in lines]))


async def _lines(method: str, target: str, patch: bytes = b"") -> AsyncGenerator[bytes]:
    """Yields the lines of a response's body as they arrive. `patch` is a server-side apply's."""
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
    if patch:
        headers["Content-Type"] = "application/apply-patch+yaml"
        headers["Content-Length"] = str(len(patch))
    http = h11.Connection(h11.CLIENT)
    request = http.send(h11.Request(method=method, target=target, headers=[*headers.items()]))
    request += http.send(h11.Data(data=patch))
    reader, writer = await asyncio.open_connection(host, int(port), ssl=tls)
    try:
        writer.write(request)
        rest = b""
        while not isinstance(event := http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                http.receive_data(await reader.read(2**16))
            elif isinstance(event, h11.Response) and event.status_code >= 300:
                kind = _NotFound if event.status_code == HTTPStatus.NOT_FOUND else ApiError
                raise kind(f"status {event.status_code} {event.reason.decode()}")
            elif isinstance(event, h11.Data):
                *lines, rest = (rest + event.data).split(b"\n")
                for line in lines:
                    yield line
        if rest:
            yield rest
    finally:
        writer.transport.abort()
