"""Erases deleted tenants. Every gateway tries, until one has had every confirmation."""

import asyncio
import random
from collections.abc import Awaitable, Callable

import structlog

from prefixgate.internal.config.full_names import id_of
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.outage import Outage
from prefixgate_gateway.database.directory import Directory

_LEAST_PAUSE_SECONDS = 1.0
_MOST_PAUSE_SECONDS = 10.0

log = structlog.get_logger()


class Eraser:
    def __init__(self, directory: Directory, purge: Callable[[str], Awaitable[object]]) -> None:
        self._directory = directory
        self._purge = purge
        self._outage = Outage()

    async def erase(self, tenant: str) -> str:
        """Returns why it is still pending, if so."""
        try:
            await self._purge(tenant)
            await self._directory.change(None, lambda w: w.confirm_erasure(id_of(tenant)))
        except Refusal as refusal:
            if self._outage.is_news(refusal.message):
                log.warning("erasure pending", tenant=tenant, error=refusal.message)
            return refusal.message
        self._outage.end()
        return ""

    async def run(self) -> None:
        pause, pending = _LEAST_PAUSE_SECONDS, self._directory.unerased
        while True:
            await asyncio.sleep(pause)
            # At random, so that gateways share a backlog, and no one tenant holds it up.
            while pending and not await self.erase(random.choice([*pending])):
                pass
            pause = min(2 * pause, _MOST_PAUSE_SECONDS) if pending else _LEAST_PAUSE_SECONDS
