"""Follows a tenants file that is mounted from a Kubernetes Secret.

The kubelet can take 90 s to update a mounted file, so edits are read from the API server. The file
is the fallback for when the API server does not answer.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import AsyncIterator
from pathlib import Path

import structlog

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.tenants import Content, TenantsFile, parse
from prefixgate.internal.runtime.kubernetes import ApiError, SecretKey
from prefixgate.internal.runtime.outage import Outage
from prefixgate.internal.runtime.serving import cancel

KEY = "tenants.yaml"
RETRY_SECONDS = 3.0
MAX_FILE_LAG_SECONDS = 300.0

log = structlog.get_logger()


def open_tenants(path: Path, secret: str | None) -> TenantsFile:
    """Reads the file, without calling the API server. Raises ConfigError for a bad file."""
    return TenantsSecret(path, secret) if secret else TenantsFile(path)


class FileLag:
    """Tells whether a new content of the mounted file is newer than the API server's last answer.

    The file carries no version. It shows some of the Secret's contents, in order, and late.
    """

    def __init__(self) -> None:
        self._awaited: list[bytes] = []  # Digests of what the file may still show, oldest first.
        self._unsure_until = 0.0

    def expect(self, content: bytes, *, after_gap: bool) -> None:
        """Notes a content from the API server. A gap may have hidden other contents before it."""
        self._awaited.append(hashlib.sha256(content).digest())
        if after_gap:
            self._unsure_until = time.monotonic() + MAX_FILE_LAG_SECONDS

    def is_newer(self, content: bytes) -> bool:
        """Notes the file's next content, and returns whether that is certain to be newer."""
        digest = hashlib.sha256(content).digest()
        if digest in self._awaited:
            del self._awaited[: self._awaited.index(digest) + 1]
            if not self._awaited:
                self._unsure_until = 0.0
            return False
        if time.monotonic() < self._unsure_until:
            return False
        self._awaited.clear()
        return True


class TenantsSecret(TenantsFile):
    """The last good version of a Secret's tenants. It never goes back to an older version."""

    def __init__(self, path: Path, secret: str) -> None:
        super().__init__(path)
        self._source = f"the Secret {secret}"
        self._key = SecretKey(secret, KEY)
        self._lag = FileLag()
        self._outage = Outage()
        self._accepted: asyncio.Queue[Content] = asyncio.Queue()
        self._latest: Content = self._content
        self._mounted = self._content
        self._held_back: bytes | None = None  # The file's, in case the watch has died silently.
        self._follows_file = False

    async def catch_up(self) -> None:
        with contextlib.suppress(ApiError, ConfigError):  # `edits` meets them again, and reports.
            await self._read_secret()
            if isinstance(self._latest, bytes):
                self.current = await asyncio.to_thread(parse, self._latest, self._source)
                self._handled = self._latest

    async def _contents(self) -> AsyncIterator[Content]:
        tasks = [asyncio.create_task(job) for job in (self._follow_api(), self._follow_file())]
        try:
            while True:
                yield await self._accepted.get()
        finally:
            cancel(*tasks)

    async def _follow_api(self) -> None:
        is_announced = False
        while True:
            try:
                await self._read_secret()
                if not is_announced:
                    is_announced = True
                    log.info("following the tenants Secret")
                await self._key.watch(self._secret_changed)
                self._outage.end()
            except ApiError as error:
                self._fall_back()
                if self._outage.is_news(str(error)):
                    is_announced = False
                    log.warning("cannot watch the tenants Secret", error=str(error))
            await asyncio.sleep(RETRY_SECONDS)

    async def _read_secret(self) -> None:
        value = await self._key.read()
        self._follows_file, self._held_back = False, None
        self._secret_changed(value, after_gap=True)

    def _secret_changed(self, value: bytes | None, *, after_gap: bool = False) -> None:
        if value == self._held_back:
            self._held_back = None
        if value is None:
            self._accept(f"{self._source} does not exist, or has no key {KEY}")
        elif value != self._latest:
            self._lag.expect(value, after_gap=after_gap and value != self._mounted)
            self._accept(value)

    def _fall_back(self) -> None:
        self._follows_file = True
        if self._held_back is not None:
            self._accept(self._held_back)
            self._held_back = None

    async def _follow_file(self) -> None:
        async for content in super()._contents():
            if isinstance(content, str) or content == self._mounted:
                continue  # A file that was unreadable for a while says nothing about the Secret.
            self._mounted = content
            if self._lag.is_newer(content):
                if self._follows_file:
                    self._accept(content)
                else:
                    self._held_back = content

    def _accept(self, content: Content) -> None:
        if content != self._latest:
            self._latest = content
            self._accepted.put_nowait(content)
