"""All that a gateway does with a database, and its start and stop."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable

import structlog

from prefixgate.internal.runtime.serving import background, wait_for
from prefixgate_gateway.database.connection import Database
from prefixgate_gateway.database.directory import Directory, OnNews
from prefixgate_gateway.database.erasure import Eraser
from prefixgate_gateway.database.ledger import Ledger
from prefixgate_gateway.meter import Meter
from prefixgate_gateway.metrics import GatewayMetrics

_START_SECONDS = 5.0
_SLOW_START = "it is being migrated or restored, or something else holds a lock on it"

log = structlog.get_logger()


class Books:
    def __init__(
        self,
        url: str,
        meter: Meter,
        metrics: GatewayMetrics,
        on_news: OnNews,
        purge: Callable[[str], Awaitable[object]],
    ) -> None:
        self.database = Database(url)
        self.directory = directory = Directory(self.database, on_news)
        self.ledger = Ledger(self.database, meter)
        self.eraser = Eraser(directory, purge)
        metrics.database_away.set_function(lambda: directory.is_away)
        metrics.usage_unwritten_seconds.set_function(self.ledger.unwritten_seconds)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Leave it after the last request. It starts even if the database is away."""
        with contextlib.closing(self.database):
            jobs = self.directory.follow(), self.ledger.keep_writing(), self.eraser.run()
            try:
                async with background(*jobs):
                    if not await wait_for(self.directory.has_tried, _START_SECONDS):
                        self.directory.is_away = True
                        log.warning("waiting for the database", error=_SLOW_START)
                    yield
            finally:
                await self.ledger.finish()
