"""What an HTTP API, such as OpenAI's, must supply for the gateway to speak it.

A dialect is its routes, its credential header and its error body. A route that generates also has
a reader and a writer, which `generating.Generating` joins. Add a dialect to `DIALECTS` in app.py.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prefixgate.internal.rpc.refusals import Refusal
from prefixgate_gateway.http.call import HttpCall
from prefixgate_gateway.http.fields import Json


class Route(NamedTuple):
    method: str
    path: str  # It may end in a {name}, which stands for all the rest of a path.
    serve: Callable[[HttpCall], Awaitable[None]]  # sends the response, or raises Refusal


@dataclass(frozen=True)
class Dialect:
    routes: Sequence[Route]
    api_key: Callable[[Mapping[str, str]], str]  # finds it in the headers, or returns ""
    error_body: Callable[[Refusal], Json]
