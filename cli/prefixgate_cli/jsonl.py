"""Streams a JSON Lines file as people save it: gzip, a BOM, UTF-16, CRLF, blank lines."""

import codecs
import contextlib
import gzip
import io
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pydantic_core
from rich.progress import Progress

from prefixgate.internal.config.errors import ConfigError
from prefixgate_cli.output import stderr


class BadRow(Exception):
    """Raised inside `rows`, to have the file and line added."""


@contextlib.contextmanager
def rows(path: Path) -> Iterator[Iterator[tuple[int, dict[str, Any]]]]:
    """Yields an iterator of (line number, object), showing progress. "-" is stdin."""
    number = 0

    def read(lines: IO[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        nonlocal number
        try:
            for number, line in enumerate(lines, 1):
                # Files that were joined with `cat` have a BOM in the middle.
                if text := line.strip().lstrip("\ufeff").strip():
                    yield number, _parse(text)
        except (EOFError, OSError, zlib.error, UnicodeError) as error:
            raise BadRow(f"the file cannot be read past here: {error}") from None

    with contextlib.ExitStack() as stack:
        try:
            yield read(_open(path, stack))
        except BadRow as error:
            raise ConfigError(f"{path}: line {number}: {error}") from None


def _open(path: Path, stack: contextlib.ExitStack) -> IO[str]:
    try:
        raw: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        if stderr.is_terminal and raw.seekable():
            progress = stack.enter_context(Progress(console=stderr, transient=True))
            size = os.fstat(raw.fileno()).st_size
            raw = io.BufferedReader(progress.wrap_file(raw, size, description="reading"))
        if raw.peek(2).startswith(b"\x1f\x8b"):
            raw = gzip.open(raw)  # noqa: SIM115 - closing the file beneath it is enough
        utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    except (OSError, EOFError, zlib.error) as error:
        raise ConfigError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
    # Bad bytes are kept, so that the error can name their line.
    return io.TextIOWrapper(raw, "utf-16" if utf16 else "utf-8-sig", errors="surrogateescape")


def _parse(text: str) -> dict[str, Any]:
    if text.startswith("["):
        raise BadRow(
            "each line must hold one JSON object, and this is an array; `jq -c '.[]'` converts one"
        )
    try:
        # Python writes NaN for a missing number, often in a field that nobody reads.
        row = pydantic_core.from_json(text.encode(), allow_inf_nan=True)
    except UnicodeError:
        raise BadRow("not UTF-8; save the file as UTF-8") from None
    except ValueError as error:
        problem = str(error).replace("at line 1 column", "at column")
        raise BadRow(f"not JSON ({problem}); each line must hold one whole object") from None
    if not isinstance(row, dict):
        raise BadRow("each line must hold one JSON object")
    return row
