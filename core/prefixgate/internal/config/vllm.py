"""Where a vLLM server and its KV events are. Bad values raise ValueError."""

import ipaddress
import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, HttpUrl, ValidationError

_ENDPOINT = re.compile(r"tcp://(\*|[\w.-]+|\[[0-9a-fA-F:.]+\]):(?P<port>[0-9]{1,5})|ipc://.+")


def _server_url(given: str) -> str:
    """Also takes the base URL that OpenAI's clients are given, which ends in /v1."""
    given = given.strip()
    try:
        url = HttpUrl(given if "://" in given else f"http://{given}")
    except ValidationError:
        raise ValueError("must be a URL such as http://127.0.0.1:8001") from None
    if url.username or url.password or url.query or url.fragment:
        raise ValueError("must have no user, password or query; a key goes in --vllm-api-key")
    return str(url).rstrip("/").removesuffix("/v1")


def _endpoint(given: str) -> str:
    found = _ENDPOINT.fullmatch(given := given.strip())
    if not found or not 0 < int(found["port"] or 1) < 65536:
        raise ValueError("must be tcp://HOST:PORT or ipc://PATH, as in vLLM's --kv-events-config")
    return given.replace("tcp://localhost:", "tcp://127.0.0.1:")  # ZeroMQ binds to no name.


def _api_key(given: str) -> str:
    if not (given := given.strip()).isascii() or not given.isprintable():
        raise ValueError("must be printable ASCII")
    return given


ServerUrl = Annotated[str, AfterValidator(_server_url)]
EventsEndpoint = Annotated[str, AfterValidator(_endpoint)]
ApiKey = Annotated[str, AfterValidator(_api_key)]


def is_local(address: str) -> bool:
    """Whether only this machine can reach a URL or an endpoint."""
    parts = urlsplit(address)
    try:
        return ipaddress.ip_address(parts.hostname or "").is_loopback
    except ValueError:
        return parts.scheme == "ipc" or parts.hostname == "localhost"
