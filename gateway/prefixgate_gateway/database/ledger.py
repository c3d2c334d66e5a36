"""Writes the meter's counts to the database, once each, and reads them back."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, islice
from typing import Any

import structlog
from sqlalchemy import Row

from prefixgate_gateway.admin.requests import UsageQuery
from prefixgate_gateway.database import usage_rows
from prefixgate_gateway.database.connection import Database, DatabaseAway
from prefixgate_gateway.meter import Line, Meter

WRITE_SECONDS = 2.0
LAST_WRITE_SECONDS = 5.0
_MAX_BATCH_LINES = 1000  # After a long outage, all of them at once could never beat the timeout.
_RETRY_SECONDS = 0.25

log = structlog.get_logger()


class Ledger:
    def __init__(self, database: Database, meter: Meter) -> None:
        self._database = database
        self._meter = meter
        self._id = secrets.token_hex(16)
        self._numbers = count(1)
        self._batch: usage_rows.Batch | None = None  # sent unchanged, until it is known to be in
        self._written_up_to = time.monotonic()
        self._writing = asyncio.Lock()
        self._admins_reading, self._tenants_reading = asyncio.Lock(), asyncio.Lock()

    def unwritten_seconds(self) -> float:
        return time.monotonic() - self._written_up_to if self._batch else 0

    async def keep_writing(self) -> None:
        while True:
            await asyncio.sleep(WRITE_SECONDS)
            with contextlib.suppress(DatabaseAway):
                await self._write()

    async def finish(self) -> None:
        """What cannot be written goes to the log, from where it can still be billed."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_WRITE_SECONDS):
                while True:
                    with contextlib.suppress(DatabaseAway):
                        await self._write()
                        return
                    await asyncio.sleep(_RETRY_SECONDS)
        sent = self._batch.lines if self._batch else {}
        for lines, in_doubt in (sent, True), (self._meter.lines, False):
            for row in usage_rows.rows_of(lines):
                fields = dict(zip(usage_rows.COLUMNS, row, strict=True))
                log.error("usage not written", **fields, in_doubt=in_doubt)

    async def read(self, query: UsageQuery, *, for_admin: bool) -> list[Row[Any]]:
        """This gateway's usage is up to date in it. Raises DatabaseAway."""
        async with self._database.turn(
            self._admins_reading if for_admin else self._tenants_reading
        ):
            if not query.after:
                await self._write()
            return await self._database.transact(partial(usage_rows.page, query=query))

    async def _write(self) -> None:
        """Writes all that has been used by now."""
        async with self._database.turn(self._writing):
            self._meter.catch_up()
            started, due = time.monotonic(), iter(list(self._meter.lines))
            while batch := self._batch or self._next_batch(due):
                self._batch = batch
                await self._database.transact(partial(usage_rows.add, batch=batch))
                self._batch = None
            self._written_up_to = started

    def _next_batch(self, due: Iterator[Line]) -> usage_rows.Batch | None:
        lines = {each: self._meter.lines.pop(each) for each in islice(due, _MAX_BATCH_LINES)}
        return usage_rows.Batch(self._id, next(self._numbers), lines) if lines else None
