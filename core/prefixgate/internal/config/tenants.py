"""The tenants file: who may call, on what plan, at what prices, and which text is public.

This module reads the file and follows its edits. It also exports the file's types, which
tenants_schema.py declares. tenants_checks.py finds the mistakes in a file.
"""

import asyncio
import contextlib
import gc
import hashlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.quotas import QuotaChanges
from prefixgate.internal.config.tenants_checks import checked_file
from prefixgate.internal.config.tenants_schema import (
    NAME_RULE,
    Key,
    PublicPrefix,
    Tenant,
    TenantKey,
    Tenants,
    file_error,
)
from prefixgate.internal.config.text import decode

__all__ = [
    "NAME_RULE",
    "POLL_SECONDS",
    "Content",
    "Key",
    "PublicPrefix",
    "Tenant",
    "TenantKey",
    "Tenants",
    "TenantsFile",
    "key_digest",
    "new_api_key",
    "parse",
    "read",
]

POLL_SECONDS = 0.5

Content = bytes | str  # A tenants file's bytes, or why they cannot be read.


def new_api_key() -> str:
    return f"pg-{secrets.token_hex(24)}"


def key_digest(api_key: str) -> str:
    return hashlib.sha256(api_key.encode(errors="replace")).hexdigest()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Collections would go over a large file's nodes again and again, holding the GIL."""
    with contextlib.ExitStack() as stack:
        if gc.isenabled():
            gc.disable()
            stack.callback(gc.enable)
        yield


@_collector_paused()
def parse(content: bytes, source: object) -> Tenants:
    """Raises ConfigError, naming `source` and the line, for anything but a wholly valid file."""
    text = decode(content, source)
    try:
        tenants = checked_file(text)
    except ConfigError as error:
        raise file_error(source, str(error)) from None
    tenants.remember_origin(source, text)
    return tenants


def read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the tenants file {path}: {error.strerror}") from None


class TenantsFile:
    """The last good version of a tenants file. A bad file at start raises ConfigError."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._source = str(path)  # What error messages name.
        self._content = read(path)
        self._handled: Content = self._content
        self.current = parse(self._content, path)

    async def catch_up(self) -> None:
        """Updates `current` from a source that is ahead of the file. A plain file has none."""

    async def edits(self) -> AsyncIterator[Tenants | ConfigError]:
        """Yields each new version, or what is wrong with it."""
        async for content in self._contents():
            if content != self._handled:
                self._handled = content
                yield await self._load(content)

    async def follow(
        self,
        apply: Callable[[QuotaChanges], Awaitable[None]],
        reject: Callable[[ConfigError], object],
    ) -> None:
        """For a service that needs only the quotas."""
        before = self.current.by_full_name()
        async for edit in self.edits():
            if isinstance(edit, ConfigError):
                reject(edit)
            else:
                after = edit.by_full_name()
                await apply(dict.fromkeys(before) | after)
                before = after

    async def _contents(self) -> AsyncIterator[Content]:
        """Yields each new content of the file.

        Content is compared, as Kubernetes swaps the file under a symlink. It must hold for two
        polls, because half of a file that is being saved can be valid, and would purge tenants.
        """
        settled: Content = self._content
        previous = settled
        while True:
            await asyncio.sleep(POLL_SECONDS)
            seen = await asyncio.to_thread(self._content_or_problem)
            if seen == previous and seen != settled:
                settled = seen
                yield seen
            previous = seen

    def _content_or_problem(self) -> Content:
        try:
            return read(self._path)
        except ConfigError as error:
            return str(error)

    async def _load(self, seen: Content) -> Tenants | ConfigError:
        if isinstance(seen, str):
            return ConfigError(seen)
        try:
            self.current = await asyncio.to_thread(parse, seen, self._source)
        except ConfigError as error:
            return error
        return self.current
