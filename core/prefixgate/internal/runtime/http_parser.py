"""Splits a connection's bytes into HTTP/1.1 requests, within limits on what each may cost.

httptools checks and parses each head. It cannot stop at the end of a message, and it skips the body
of a request that offers an upgrade. So it is given only heads, and bodies are framed here.
"""

import contextlib
import re
from urllib.parse import unquote

import httptools

MAX_HEADER_BYTES = 64 * 1024
MAX_HEADERS = 200
FREE_CHUNKS = 256
BYTES_PER_FURTHER_CHUNK = 512

_EMPTY_LINE = b"\r\n\r\n"
_MAX_CHUNK_LINE_BYTES = 256
_CHUNK_LINE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[\t -~]*)?\r\n")
_TRAILERS = re.compile(rb"(?:[-!#-'*+.^-`|~0-9A-Za-z]+:[^\0\r\n]*\r\n){0,%d}\r\n" % MAX_HEADERS)
# Repeats of these are joined with commas. Of any other header, the first counts.
_JOINED = ("content-encoding", "host", "transfer-encoding")


class Malformed(Exception):
    """The request is not HTTP/1.1, is over a limit, or could be framed in two ways."""


class Head:
    """A request's line and headers. The headers' names are in lower case."""

    def __init__(self) -> None:
        self.method = ""
        self.path = ""  # percent-decoded
        self.query = b""
        self.headers: dict[str, str] = {}
        self.content_length = 0  # also if the body is chunked
        self.is_http_10 = False
        self.keeps_alive = False
        self.is_complete = False
        self._target = b""

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, raw_name: bytes, raw_value: bytes) -> None:
        name, value = raw_name.decode().lower(), raw_value.rstrip(b" \t").decode("latin-1")
        if name not in self.headers:
            self.headers[name] = value
        elif name in _JOINED:
            self.headers[name] += f", {value}"

    def on_headers_complete(self) -> None:
        self.is_complete = True

    def finish(self, parser: httptools.HttpRequestParser) -> None:
        """Takes the rest from the parser that has read the head. Raises Malformed."""
        version, host = parser.get_http_version(), self.headers.get("host")
        self.is_http_10 = version == "1.0"
        if not self.is_complete or not (self.is_http_10 or version == "1.1"):
            raise Malformed
        if (host is None and not self.is_http_10) or ", " in (host or ""):
            raise Malformed
        self.method = parser.get_method().decode()
        self.keeps_alive = parser.should_keep_alive() and not self.is_http_10
        self.content_length = int(self.headers.get("content-length", "").lstrip("0") or 0)
        url = httptools.parse_url(self._target)
        self.path, self.query = unquote((url.path or b"/").decode("latin-1")), url.query or b""


class RequestParser:
    """Holds one connection's unparsed bytes. Take a head, then all of its body, and so on."""

    def __init__(self) -> None:
        self.unparsed = b""
        self.is_in_body = False
        self._partial: tuple[Head, httptools.HttpRequestParser] | None = None
        self._num_fed = self._num_lines = 0  # of the partial head
        self._bytes_left = 0  # of the body, or of its current chunk
        self._is_chunked = self._awaits_chunk_end = self._awaits_trailers = False
        self._chunks_left = 0.0

    def take_head(self) -> Head | None:
        """Returns the next request's head, or None until all of it is here. Raises Malformed."""
        data, start = self.unparsed, self._num_fed
        found = data.find(_EMPTY_LINE, max(0, start - len(_EMPTY_LINE)))
        end = len(data) if found < 0 else found + len(_EMPTY_LINE)
        self._num_lines += data.count(b"\n", start, end)
        if end >= MAX_HEADER_BYTES or self._num_lines > MAX_HEADERS + 2:
            raise Malformed
        head, parser = self._partial or (new := Head(), httptools.HttpRequestParser(new))
        try:
            with contextlib.suppress(httptools.HttpParserUpgrade):  # The offer is ignored.
                parser.feed_data(data[start:end])
            if found < 0:
                self._partial, self._num_fed = (head, parser), end
                return None
            head.finish(parser)
        except httptools.HttpParserError:
            raise Malformed from None
        self.unparsed, self._partial, self._num_fed, self._num_lines = data[end:], None, 0, 0
        self._begin_body(head)
        return head

    def take_body(self) -> bytes:
        """Returns as much of the body as has come, which may be nothing. Raises Malformed."""
        if self._is_chunked:
            return self._take_chunks()
        piece, self.unparsed = self.unparsed[: self._bytes_left], self.unparsed[self._bytes_left :]
        self._bytes_left -= len(piece)
        self.is_in_body = self._bytes_left > 0
        return piece

    def _begin_body(self, head: Head) -> None:
        """httptools has refused a length that is repeated, is no number, or is beside a coding."""
        coding = head.headers.get("transfer-encoding")
        if coding is None:
            self._bytes_left = head.content_length
        elif coding.lower() != "chunked" or head.is_http_10 or "content-length" in head.headers:
            raise Malformed
        self._is_chunked, self._chunks_left = coding is not None, FREE_CHUNKS
        self.is_in_body = self._is_chunked or self._bytes_left > 0

    def _take_chunks(self) -> bytes:
        data, at, pieces = self.unparsed, 0, []
        while self._is_chunked and at < len(data):
            if self._bytes_left:
                pieces.append(piece := data[at : at + self._bytes_left])
                self._bytes_left -= len(piece)
                self._chunks_left += len(piece) / BYTES_PER_FURTHER_CHUNK
                at += len(piece)
            elif (end := self._skip_framing(data, at)) > at:
                at = end
            else:
                break
        self.unparsed = data[at:]
        return b"".join(pieces)

    def _skip_framing(self, data: bytes, at: int) -> int:
        """Returns the end of the framing that starts at `at`, or `at` if it is not all here."""
        if self._awaits_trailers:
            return self._skip_trailers(data, at)
        if not (end := data.find(b"\n", at, at + _MAX_CHUNK_LINE_BYTES) + 1):
            if len(data) - at >= _MAX_CHUNK_LINE_BYTES:
                raise Malformed
            return at
        if self._awaits_chunk_end:
            if data[at:end] != b"\r\n":
                raise Malformed
            self._awaits_chunk_end = False
            return end
        self._chunks_left -= 1
        # The last line, of size 0, is free.
        if not (line := _CHUNK_LINE.fullmatch(data, at, end)) or self._chunks_left < -1:
            raise Malformed
        self._bytes_left = int(line[1], 16)
        self._awaits_chunk_end, self._awaits_trailers = self._bytes_left > 0, not self._bytes_left
        return end

    def _skip_trailers(self, data: bytes, at: int) -> int:
        if data.startswith(b"\r\n", at):
            end = at + 2
        elif (found := data.find(_EMPTY_LINE, at, at + MAX_HEADER_BYTES)) >= 0:
            end = found + len(_EMPTY_LINE)
        elif len(data) - at < MAX_HEADER_BYTES:
            return at
        else:
            raise Malformed
        if not _TRAILERS.fullmatch(data, at, end):
            raise Malformed
        self.is_in_body = self._is_chunked = self._awaits_trailers = False
        return end
