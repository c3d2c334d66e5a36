"""Writes the journal's batches to the database, once each, and reads usage and spending back."""

import asyncio
import contextlib
import operator
import time
from collections import deque
from collections.abc import Mapping
from functools import partial
from typing import Any

import structlog
from sqlalchemy import Connection, Row

from prefixgate.internal.config.money import money_text
from prefixgate_gateway.database import spending_rows, usage_rows
from prefixgate_gateway.database.connection import Database, DatabaseUnavailable
from prefixgate_gateway.database.journal import Journal, Segment
from prefixgate_gateway.database.recovery import Recovery
from prefixgate_gateway.database.usage_rows import Batch
from prefixgate_gateway.tenants.meter import Meter
from prefixgate_gateway.tenants.spending import Spending, costs_of
from prefixgate_gateway.tenants.usage import MONEY, UsageCounts, UsageKey, UsageQuery, money_in

WRITE_SECONDS = 2.0
READ_SECONDS = 1.0
LAST_WRITE_SECONDS = 5.0
KEPT_ROWS = 20_000  # of written batches, kept in case a restore of the database loses them
_RETRY_SECONDS = 0.25
_TAKEN = (
    "another gateway took this one for dead, and wrote a part of its batch. Gateways may share "
    "--state-dir only on a file system whose locks work between them"
)

log = structlog.get_logger()


class Ledger:
    def __init__(
        self, database: Database, meter: Meter, journal: Journal, spending: Spending
    ) -> None:
        self.recovery = Recovery(database, journal.files)
        self._database = database
        self._meter = meter
        self._journal = journal
        self._spending = spending
        self._revision: int | None = None  # of the totals that `spending` has
        self._unsettled: deque[Batch] = deque()  # sent, and not yet seen in those totals
        self._writer = journal.files.writer
        self._written: deque[Batch] = deque()  # the latest batches, oldest first
        self._num_kept_rows = 0
        self._last_sent = 0  # a batch's number
        self._writing = asyncio.Lock()
        self._admins_reading, self._tenants_reading = asyncio.Lock(), asyncio.Lock()

    def unwritten_seconds(self) -> float:
        """Returns the age of the oldest usage that waits for the database, dead gateways' too."""
        waiting = self._journal.unwritten if self._journal.sealed else []
        own = time.monotonic() - waiting[0].first_used_at if waiting else 0
        return max(own, self.recovery.waiting_seconds())

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            with contextlib.suppress(DatabaseUnavailable):
                await self._write()

    async def keep_reading_spending(self) -> None:
        while True:
            await asyncio.sleep(READ_SECONDS)
            with contextlib.suppress(DatabaseUnavailable):
                await self.read_spending()

    async def read_spending(self) -> None:
        """Brings the spending up to date with every gateway's. Raises DatabaseUnavailable."""

        def read(connection: Connection) -> tuple[int, spending_rows.Totals]:
            totals = spending_rows.read(connection, self._revision)
            # Read second, so that a write which timed out and commits just now never counts twice.
            last = usage_rows.last_batch(connection, self._writer) if self._unsettled else None
            return last or 0, totals

        # No batch is sent meanwhile, or `last` could name one that the totals lack.
        async with self._database.queued(self._writing):
            last, totals = await self._database.transact(read)
        self._revision = totals.revision
        self._spending.set_ledger(totals.costs, is_snapshot=totals.is_snapshot)
        while self._unsettled and self._unsettled[0].number <= last:
            self._spending.settle(costs_of(self._unsettled.popleft().rows))

    async def finish(self) -> None:
        """Writes what is left and closes the journal. Logs the usage that is not in the ledger."""
        self._meter.catch_up()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LAST_WRITE_SECONDS):
                    while self._journal.unwritten:
                        try:
                            await self._write()
                        except DatabaseUnavailable:
                            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            await asyncio.to_thread(self._journal.close)
        for segment in self._journal.unwritten:
            self._log_unwritten(segment)

    async def read(self, query: UsageQuery, *, for_admin: bool) -> list[Row[Any]]:
        """Returns a page of usage. Raises DatabaseUnavailable.

        Before the first page, it writes this gateway's usage and that of dead gateways.
        """
        async with self._database.queued(
            self._admins_reading if for_admin else self._tenants_reading
        ):
            if not query.after:
                await self._write()
                await self.recovery.recover()
            return await self._database.transact(partial(usage_rows.page, query=query))

    async def _write(self) -> None:
        """Writes all of this gateway's usage so far."""
        async with self._database.queued(self._writing):
            self._meter.catch_up()
            if self._journal.sealed:
                await self._send(self._journal.sealed)
            if self._journal.unwritten or await self._needs_an_empty_batch():
                await self._send(self._journal.seal())

    async def _needs_an_empty_batch(self) -> bool:
        """Tells whether to send a batch although there is no usage.

        An empty batch registers a new writer, finds out whether writes work again, or makes up for
        what a restore lost.
        """
        if not self._written or self._database.writes_fail:
            return True
        last = await self._database.transact(partial(usage_rows.last_batch, writer=self._writer))
        return (last or 0) < self._written[-1].number

    async def _send(self, segment: Segment) -> None:
        """Sends a segment's batch with the earlier ones. The database adds those that it lacks."""
        batch = Batch(segment.number, segment.rows)
        add = partial(usage_rows.add, writer=self._writer, batches=[*self._written, batch])
        is_first_try, self._last_sent = self._last_sent < batch.number, batch.number
        if is_first_try:
            self._unsettled.append(batch)
        last = await self._database.transact(add, writes=True)
        self._journal.release()
        if is_first_try and last >= batch.number:
            log.error("journal taken", folder=str(self._journal.files.folder), error=_TAKEN)
            for fields in _as_fields(batch.rows):
                log.error("usage not written", **fields, in_doubt=True)
        if last < batch.number - 1:
            num_lost = max(0, self._written[0].number - 1 - last)
            report = log.error if num_lost else log.warning
            report("usage written again", batches=batch.number - 1 - last - num_lost, lost=num_lost)
        self._keep(batch)

    def _keep(self, batch: Batch) -> None:
        self._written.append(batch)
        self._num_kept_rows += len(batch.rows) or 1
        while self._num_kept_rows > KEPT_ROWS and len(self._written) > 1:
            self._num_kept_rows -= len(self._written.popleft().rows) or 1

    def _log_unwritten(self, segment: Segment) -> None:
        """Logs a segment's usage that is not known to be in the ledger.

        Rows that the journal has saved are logged too, in case its disk does not outlive this
        gateway.
        """
        saved = self._journal.saved(segment)
        unsaved = {
            key: UsageCounts._make(map(operator.sub, counts, saved.get(key, UsageCounts())))
            for key, counts in segment.rows.items()
            if counts != saved.get(key)
        }
        in_doubt = segment is self._journal.sealed
        for fields in _as_fields(saved):
            log.warning("usage left in the journal", **fields, in_doubt=in_doubt)
        for fields in _as_fields(unsaved):
            log.error("usage not written", **fields, in_doubt=in_doubt)


def _as_fields(rows: Mapping[UsageKey, UsageCounts]) -> list[dict[str, Any]]:
    stored = usage_rows.table_rows(rows.items())
    return [_with_money_as_text(dict(zip(usage_rows.COLUMNS, row, strict=True))) for row in stored]


def _with_money_as_text(row: dict[str, Any]) -> dict[str, Any]:
    money = {name: money_text(picos) for name, picos in money_in(row).items()}
    return {name: value for name, value in row.items() if not name.startswith(MONEY)} | money
