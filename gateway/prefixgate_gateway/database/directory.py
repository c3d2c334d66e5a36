"""Keeps the database's tenants in this gateway's memory, and writes changes to them."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import structlog
from sqlalchemy import Connection, Row

from prefixgate.internal.config.tenants import Key
from prefixgate_gateway.database import tenant_reads
from prefixgate_gateway.database.connection import Database, DatabaseUnavailable
from prefixgate_gateway.database.tenant_writes import TenantWriter
from prefixgate_gateway.database.withdrawals import LostWithdrawals, Withdrawals
from prefixgate_gateway.tenants.records import TenantRecord

POLL_SECONDS = 1.0
_WRITE_BACK_TENANTS = 50  # in one batch, so that each transaction ends well within its timeout

Result = TypeVar("Result")
# Takes the records that are new, the full names that have vanished, and the time of the poll.
Listener = Callable[[Sequence[TenantRecord], Collection[str], float], None]

log = structlog.get_logger()


class TenantDirectory:
    def __init__(self, database: Database, prepare: Callable[[], Awaitable[None]]) -> None:
        """The first poll awaits `prepare`, so that no tenant is served before that has ended."""
        self.is_unavailable = False
        self.read_at = 0.0  # when the last poll that succeeded began
        self.has_tried = asyncio.Event()
        self.unerased: set[str] = set()  # deleted tenants, by full name
        self._database = database
        self._prepare = prepare
        self._listeners: list[Listener] = []
        self._live: set[str] = set()  # by full name
        self._withdrawals = Withdrawals()
        self._position: tenant_reads.Position | None = None
        self._reading, self._writing = asyncio.Lock(), asyncio.Lock()

    def subscribe(self, listener: Listener) -> None:
        """Calls `listener` after the first poll, and after each poll that finds a change."""
        self._listeners.append(listener)

    async def follow(self) -> None:
        """Polls the database for ever.

        Raises ConfigError for a fault that no waiting would mend.
        """
        while True:
            await self._poll()
            self.has_tried.set()
            await asyncio.sleep(POLL_SECONDS)

    async def _poll(self) -> None:
        try:
            if not self._database.is_open and (version := await self._database.open()):
                log.info("database migrated", version=version)
            if not self._position:
                await self._prepare()
            await self.refresh()
            await self._write_back()
        except DatabaseUnavailable:
            self.is_unavailable = True
        else:
            if self.is_unavailable:
                log.info("database back")
            self.is_unavailable = False

    async def refresh(self) -> None:
        """Reads what has changed, and tells the listeners. Raises DatabaseUnavailable."""
        async with self._database.queued(self._reading):
            started = time.time()
            updates = await self._database.transact(
                partial(tenant_reads.read_updates, known=self._position)
            )
            if updates.is_snapshot and self._position and self._position.revision:
                log.warning("database replaced", tenants=len(updates.records))
            self._position, self.read_at = updates.position, max(self.read_at, started)
            if updates.records or updates.is_snapshot:
                self._apply(updates)

    async def change(self, admin: Key | None, edit: Callable[[TenantWriter], Result]) -> Result:
        """Runs `edit` in a transaction, and returns its result. Raises Refusal.

        By the time that it returns, this gateway acts on the change.
        """
        await self._write_back()  # Or the change could apply to a tenant that a restore revived.
        result, recorded = await self._write(admin, edit)
        for change in recorded:
            log.info("tenant changed", **change)
        await self.refresh()
        return result

    async def history(self, tenant_id: str) -> list[Row[Any]]:
        async with self._database.queued(self._reading):
            return await self._database.transact(partial(tenant_reads.history, tenant_id=tenant_id))

    async def _write(
        self, admin: Key | None, edit: Callable[[TenantWriter], Result]
    ) -> tuple[Result, list[dict[str, object]]]:
        """Runs `edit` in a transaction. Returns its result, and the changes that it recorded."""

        def write(connection: Connection) -> tuple[Result, list[dict[str, object]]]:
            writer = TenantWriter(connection, admin)
            return edit(writer), writer.recorded

        async with self._database.queued(self._writing):
            return await self._database.transact(write, exclusive=True)

    async def _write_back(self) -> None:
        """Writes again the withdrawals that a restore lost. Raises DatabaseUnavailable."""

        def write(batch: list[LostWithdrawals], writer: TenantWriter) -> None:
            for each in batch:
                writer.write_back(each)

        lost = self._withdrawals.lost
        while batch := [*islice(lost.values(), _WRITE_BACK_TENANTS)]:
            _, recorded = await self._write(None, partial(write, batch))
            for change in recorded:
                log.warning("change written back", **change)
            for each in batch:
                if lost.get(each.record.id) is each:  # A newer poll may have replaced it.
                    del lost[each.record.id]

    def _apply(self, updates: tenant_reads.TenantUpdates) -> None:
        records = self._withdrawals.enforce(updates)
        names = {record.full_name for record in records}
        vanished = self._live - names if updates.is_snapshot else set()
        self._live -= names | vanished
        self._live |= {record.full_name for record in records if not record.is_deleted}
        self.unerased -= names
        self.unerased |= {r.full_name for r in records if r.is_deleted and not r.is_erased}
        for listener in self._listeners:
            listener(records, vanished, self.read_at)
