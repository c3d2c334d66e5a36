"""All that a gateway does with a database, and its start and stop."""

import contextlib
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

import structlog

from prefixgate.internal.runtime.serving import background, wait_for
from prefixgate_gateway.database.connection import Database, DatabaseUnavailable
from prefixgate_gateway.database.directory import TenantDirectory
from prefixgate_gateway.database.journal import Journal
from prefixgate_gateway.database.ledger import Ledger
from prefixgate_gateway.telemetry.metrics import GatewayMetrics
from prefixgate_gateway.tenants.budgets import Budgets
from prefixgate_gateway.tenants.meter import Meter
from prefixgate_gateway.tenants.spending import Spending, costs_of
from prefixgate_gateway.tenants.usage import UsageCounts, UsageKey

_START_SECONDS = 5.0
_SLOW_START = "it is being migrated or restored, or something else holds a lock on it"

log = structlog.get_logger()


class TenantDatabase:
    """The database's tenants (`directory`), their usage (`meter`, `journal` and `ledger`), and
    their money (`spending` and `budgets`).
    """

    def __init__(self, url: str, state_dir: Path | None, metrics: GatewayMetrics) -> None:
        self._database = database = Database(url)
        self.directory = directory = TenantDirectory(database, self._load_spending)
        state_dir = state_dir or database.default_state_dir
        self.journal = Journal(state_dir / "journal" / database.location)
        self.meter = Meter(self._record)
        self.spending = Spending()
        self.budgets = Budgets(self.spending)
        self.ledger = Ledger(database, self.meter, self.journal, self.spending)
        metrics.database_unavailable.set_function(
            lambda: directory.is_unavailable or database.writes_fail
        )
        metrics.usage_journal_failing.set_function(lambda: self.journal.is_failing)
        metrics.usage_unwritten_seconds.set_function(self.ledger.unwritten_seconds)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Runs the background tasks, even if the database is unavailable at start.

        Leave the block after the last request, since it then writes the remaining usage.
        """
        with contextlib.closing(self._database):
            self.journal.open()
            try:
                async with background(
                    self.directory.follow(),
                    self.meter.keep_catching_up(),
                    self.ledger.keep_writing(),
                    self.ledger.keep_reading_spending(),
                    self.budgets.keep_ending_answers(),
                    self._recover(),
                ):
                    await self._wait_for_tenants()
                    yield
            finally:
                await self.ledger.finish()

    def _record(self, rows: Mapping[UsageKey, UsageCounts]) -> None:
        self.journal.add(rows)
        self.spending.add(costs_of(rows))

    async def _wait_for_tenants(self) -> None:
        """Waits a few seconds for the database to open, and then for as long as it answers."""
        if await wait_for(self.directory.has_tried, _START_SECONDS) or self._database.is_open:
            await self.directory.has_tried.wait()
        else:
            self.directory.is_unavailable = True
            log.warning("waiting for the database", error=_SLOW_START)

    async def _load_spending(self) -> None:
        """Reads the month's spending, with dead gateways' journals. Raises DatabaseUnavailable."""
        with contextlib.suppress(DatabaseUnavailable):  # A full database can still be read.
            await self.ledger.recovery.recover()
        await self.ledger.read_spending()

    async def _recover(self) -> None:
        await self.directory.has_tried.wait()  # By then the database is open, if it answers.
        await self.ledger.recovery.run()
