"""HTTP/1.1 as the services' server speaks it, on real sockets."""

import asyncio
import contextlib
import random
import ssl
from email.utils import parsedate_to_datetime

import httpx
import pytest

from prefixgate.internal.runtime.http_parser import RequestParser
from prefixgate.internal.runtime.http_protocol import READ_AHEAD_BYTES
from prefixgate.internal.runtime.http_server import http_listener
from prefixgate.internal.settings.cache_service import CacheSettings
from tests.support.certificates import make_certificates
from tests.support.ports import free_port
from tests.support.system import eventually
from tests.support.wire import Connection

POST = b"POST /echo HTTP/1.1\r\nhost: t\r\n"
CHUNKED = POST + b"transfer-encoding: chunked\r\n\r\n"
GET = b"GET /next HTTP/1.1\r\nhost: t\r\n\r\n"


class Server:
    """Its handler does what a request's path says."""

    def __init__(self):
        self.port, self.paths, self.may_go_on = free_port(), [], asyncio.Event()

    def listening(self, **options):
        settings = CacheSettings(internal_token="x" * 16, **options)
        return http_listener(self.handle, settings, self.port, "")

    async def handle(self, exchange):
        self.paths.append(exchange.path)
        if exchange.path == "/wait":
            await self.may_go_on.wait()
        if exchange.path == "/refuse":
            exchange.respond(401, {}, b"no")
        elif exchange.path == "/fail":
            raise KeyError
        elif exchange.path == "/large":
            exchange.respond(200, {}, bytes(1 << 20))
        elif exchange.path == "/stream":
            exchange.begin(200, {})
            for piece in (b"one ", b"", b"two "):
                exchange.write(piece)
            exchange.end(b"three")
        else:
            body = b""
            while piece := await exchange.read():
                body += piece
            exchange.respond(200, {}, body or exchange.path.encode() + exchange.query)

    async def all_replies(self, request):
        """Returns what the server sends until it closes the connection."""
        with contextlib.closing(await Connection.open(self.port, request)) as connection:
            return await asyncio.wait_for(connection.reader.read(), 30)


@pytest.fixture
async def server():
    server = Server()
    async with server.listening(drain_seconds=0.1):
        yield server


@pytest.fixture
async def connection(server):
    with contextlib.closing(await Connection.open(server.port)) as connection:
        yield connection


@pytest.mark.parametrize(
    "request_",
    [
        POST + b"content-length: 5\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
        POST + b"transfer-encoding: chunked\r\ncontent-length: 5\r\n\r\n0\r\n\r\n",
        POST + b"transfer-encoding:\r\ncontent-length: 5\r\n\r\n0\r\n\r\n",
        POST + b"content-length: 0\r\ncontent-length: 5\r\n\r\n",
        *(POST + b"content-length: %b\r\n\r\n" % n for n in (b"+1", b"-1", b"1 1", b"0x1", b"")),
        POST + b"content-length: " + b"9" * 5000 + b"\r\n\r\n",
        POST + b"content-length : 1\r\n\r\n",
        POST + b"x: y\r\n content-length: 1\r\n\r\n",
        POST + b"x: y\ncontent-length: 1\r\n\r\n",
        POST + b"x: y\rcontent-length: 1\r\n\r\n",
        POST + b"x: \0\r\n\r\n",
        POST + b"\xff: x\r\n\r\n",
        POST + b"host: other\r\n\r\n",
        POST + b"\n",
        POST + b"transfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        POST + b"transfer-encoding: chunked\r\ntransfer-encoding: identity\r\n\r\n0\r\n\r\n",
        POST + b"upgrade: h2c\r\nconnection: upgrade\r\ntransfer-encoding: xchunked\r\n\r\n",
        b"POST /echo HTTP/1.0\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
        *(
            CHUNKED + size + b"a\r\n0\r\n\r\n"
            for size in (b"1\n", b"0x1\r\n", b" 1\r\n", b"1_\r\n")
        ),
        CHUNKED + b"1;x\ny\r\na\r\n0\r\n\r\n",
        CHUNKED + b"1;" + b"x" * 999 + b"\r\na\r\n0\r\n\r\n",
        CHUNKED + b"1\r\nab\r\n0\r\n\r\n",
        CHUNKED + b"1\r\na\n0\r\n\r\n",
        CHUNKED + b"0\r\n",  # The next request would be its trailers.
        b"GET / HTTP/1.1\r\n\r\n",
        b"GET / HTTP/2.0\r\nhost: t\r\n\r\n",
        b"GET /\r\n\r\n",
        b"CONNECT t:443 HTTP/1.1\r\nhost: t\r\n\r\n",
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        b"\x16\x03\x01",
    ],
    ids=lambda request: repr(request[-50:]),
)
async def test_an_ambiguous_request_is_refused_and_nothing_after_it_is_served(server, request_):
    replies = await server.all_replies(request_ + GET)
    assert replies.startswith(b"HTTP/1.1 400 ") and replies.count(b"\r\ndate: ") == 1
    assert "/next" not in server.paths


def test_requests_are_the_same_however_their_bytes_are_cut():
    upgrade = b"connection: upgrade\r\nupgrade: h2c\r\n"
    data = b"".join(
        [
            POST + b"content-length: 006 \r\n\r\n\r\n\r\nab",
            b"\r\n" + GET,
            CHUNKED + b"2;a=b\r\n\r\n\r\nA\r\n0\r\n\r\nabcde\r\n0\r\nx: y\r\n\r\n",
            POST + upgrade + b"Transfer-Encoding: Chunked\r\n\r\n1\r\nz\r\n0\r\n\r\n",
            POST + upgrade + b"content-length: 1\r\n\r\ny",
        ]
    )
    for seed in range(200):
        rng, parser, bodies, at = random.Random(seed), RequestParser(), [], 0
        while at < len(data):
            size = rng.randint(1, 1 + seed)
            parser.unparsed += data[at : at + size]
            at += size
            while parser.is_in_body or (parser.take_head() and not bodies.append(b"")):
                bodies[-1] += parser.take_body()
                if parser.is_in_body:
                    break
        assert bodies == [b"\r\n\r\nab", b"", b"\r\n0\r\n\r\nabcde", b"z", b"y"]


@pytest.mark.parametrize("target", [b"/a%2Fb%20%C3%A9?x=%20", b"http://t/a%2Fb%20%C3%A9?x=%20"])
async def test_a_path_is_decoded_and_its_query_is_not(connection, target):
    assert await connection.reply(GET.replace(b"/next", target)) == (200, "/a/b éx=%20")


async def test_a_real_client_reads_whole_and_streamed_replies_over_tls(tmp_path):
    server, files = Server(), make_certificates(tmp_path)
    client = httpx.AsyncClient(
        base_url=f"https://localhost:{server.port}",
        verify=ssl.create_default_context(cafile=files.ca),
        trust_env=False,
    )
    async with server.listening(tls_cert=files.cert, tls_key=files.key), client:
        for size in (1, READ_AHEAD_BYTES, 3_000_000):
            body = random.randbytes(size)
            assert (await client.post("/refuse", content=body)).status_code == 401
            assert (await client.post("/echo", content=body)).content == body
        assert (await client.head("/stream")).content == b""
        assert (await client.head("/echo")).headers["content-length"] == "5"
        reply = await client.get("/stream")
    assert reply.text == "one two three"
    assert parsedate_to_datetime(reply.headers["date"]).tzname() == "UTC"


async def test_a_stream_to_http_10_is_not_chunked_and_ends_with_the_connection(server):
    reply = await server.all_replies(b"GET /stream HTTP/1.0\r\nconnection: keep-alive\r\n\r\n")
    assert reply.endswith(b"connection: close\r\n\r\none two three") and b"chunked" not in reply


async def test_a_caller_is_told_to_continue_only_when_its_body_is_wanted(connection):
    head = POST + b"expect: 100-continue\r\ncontent-length: 2\r\n\r\n"
    connection.writer.write(head)
    assert await connection.reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert await connection.reply(b"hi") == (200, "hi")
    connection.writer.write(head.replace(b"/echo", b"/refuse"))
    refusal = await connection.reader.readuntil(b"\r\n\r\n")
    assert refusal.startswith(b"HTTP/1.1 401") and b"connection: close" in refusal


async def test_little_of_a_body_is_read_before_its_handler_asks(server, connection, monkeypatch):
    sizes, take_body = [], RequestParser.take_body
    monkeypatch.setattr(
        RequestParser, "take_body", lambda self: sizes.append(len(self.unparsed)) or take_body(self)
    )
    head = POST.replace(b"/echo", b"/wait") + b"content-length: 1000000\r\n\r\n"
    connection.writer.write(head + b"x" * 1_000_000)
    await eventually(lambda: server.paths)
    await server.all_replies(b"GET /refuse HTTP/1.0\r\n\r\n")  # The loop has had time to read on.
    server.may_go_on.set()
    assert await connection.reply() == (200, "x" * 1_000_000)
    assert sizes[0] < 2 * READ_AHEAD_BYTES


async def test_requests_sent_ahead_wait_while_their_replies_are_unread(server, connection):
    connection.writer.write(GET.replace(b"/next", b"/large") * 100)
    await eventually(lambda: server.paths)
    for _ in range(500):
        await asyncio.sleep(0)
    assert len(server.paths) < 50
    assert [(await connection.reply())[0] for _ in range(100)] == [200] * 100


async def test_a_handler_that_fails_gets_a_500_and_loses_its_connection(server):
    replies = await server.all_replies(GET.replace(b"/next", b"/fail") + GET)
    assert replies.startswith(b"HTTP/1.1 500 ") and server.paths == ["/fail"]


async def test_a_drain_closes_idle_connections_and_lets_a_request_finish():
    server = Server()
    async with server.listening() as start_drain:
        idle = await Connection.open(server.port)
        assert (await idle.reply(GET))[0] == 200
        busy = asyncio.create_task(server.all_replies(GET.replace(b"/next", b"/wait")))
        await eventually(lambda: "/wait" in server.paths)
        start_drain()
        await idle.closed()
        idle.close()
        asyncio.get_running_loop().call_soon(server.may_go_on.set)
    assert (await busy).endswith(b"connection: close\r\n\r\n/wait")


async def test_a_request_that_outlasts_the_drain_loses_its_connection():
    server = Server()
    async with server.listening(drain_seconds=0.05):
        busy = asyncio.create_task(server.all_replies(GET.replace(b"/next", b"/wait")))
        await eventually(lambda: server.paths)
    assert await busy == b""
