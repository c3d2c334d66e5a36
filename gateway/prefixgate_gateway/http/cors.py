"""Lets web pages of the listed origins call the API."""

from collections.abc import Sequence

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from prefixgate_gateway.http.rate_headers import RATE_HEADERS

_READABLE = ("x-request-id", "retry-after", "retry-after-ms", "x-should-retry", *RATE_HEADERS)


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    """Around the whole app: Starlette would put it inside the layer that answers with a 500."""
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),  # Each client library adds its own.
        allow_private_network=True,  # A listed site may call a gateway on its visitor's machine.
        expose_headers=_READABLE,
    )
