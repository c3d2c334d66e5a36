"""The connection to SQLite or PostgreSQL. Queries run on threads, and none can hold up a caller."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import grpc
import structlog
from sqlalchemy import URL, Connection, Engine, create_engine, make_url
from sqlalchemy.exc import DBAPIError, OperationalError, SQLAlchemyError

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.outage import Outage
from prefixgate_gateway.database.migration import migrate

Result = TypeVar("Result")

TIMEOUT_SECONDS = 5.0
_MIGRATION_SECONDS = 600.0
_QUIET_SECONDS = 30  # Reads may work while writes fail, so an answer alone does not end an outage.
# No pings: the polls go round the pool, and the first to find a connection dead renews them all.
_POOL = {"pool_size": 4, "max_overflow": 4, "pool_timeout": 3}
_LOCK = int.from_bytes(b"prefixg8")
# For one transaction, as a pooler needs. The second frees a frozen gateway's lock. In another zone,
# an expiry in the year 9999 could come back in 10000, which Python cannot read.
_SETTINGS = """SELECT
    set_config('statement_timeout', '{seconds:g}s', true),
    set_config('idle_in_transaction_session_timeout', '{seconds:g}s', true),
    set_config('TimeZone', 'UTC', true),
    set_config('DateStyle', 'ISO', true)"""
# A URL may set its own. Without the timeouts, a vanished server keeps a connection for hours.
_LIBPQ = {
    "application_name": "prefixgate",
    "client_encoding": "utf8",
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "10",
    "keepalives_interval": "2",
}

log = structlog.get_logger()


class DatabaseAway(Refusal):
    """The cause may name hosts and users, so it goes to the log and not to callers."""

    def __init__(self) -> None:
        message = "the database does not answer; the gateway's log has the cause"
        super().__init__(grpc.StatusCode.UNAVAILABLE, message)


class Database:
    def __init__(self, url: str) -> None:
        """Does not connect yet. Raises ConfigError."""
        self.is_open = False
        self._is_sqlite = url.startswith("sqlite")
        self._engine = (_sqlite if self._is_sqlite else _postgresql)(_parsed(url))
        self._failed_at = 0.0
        self._outage = Outage()

    async def open(self) -> str | None:
        """Migrates it, and returns its new version if so. Raises DatabaseAway or ConfigError.

        Only once: tables that vanish later are being restored, and new ones would be in the way.
        """
        version = await self._run(self._migrate, _MIGRATION_SECONDS)
        self.is_open = True
        return version

    def check(self) -> None:
        """Connects and migrates on this thread. Raises ConfigError."""
        try:
            self._migrate()
        except SQLAlchemyError as error:
            raise ConfigError(f"cannot reach the database: {_describe(error)}") from None

    def close(self) -> None:
        self._engine.dispose()

    async def transact(
        self, work: Callable[[Connection], Result], *, alone: bool = False
    ) -> Result:
        """`alone` waits for others that are, on any gateway. Raises DatabaseAway.

        After that error, the work may have been committed or not, or may yet be.
        """
        if not self.is_open:
            raise DatabaseAway

        def run() -> Result:
            with self._transaction(TIMEOUT_SECONDS, alone=alone) as connection:
                return work(connection)

        return await self._run(run, TIMEOUT_SECONDS)

    @contextlib.asynccontextmanager
    async def turn(self, queue: asyncio.Lock) -> AsyncIterator[None]:
        """Those in a queue share a failure, in place of each waiting for a timeout of its own."""
        joined = time.monotonic()
        async with queue:
            if self._failed_at > joined:
                raise DatabaseAway
            yield

    async def _run(self, work: Callable[[], Result], seconds: float) -> Result:
        try:
            async with asyncio.timeout(seconds):  # Not wait_for, which can swallow a cancel.
                return await _on_a_thread(work)
        except TimeoutError:
            cause = f"no answer in {seconds:g} s"
        except SQLAlchemyError as error:
            cause = _describe(error)
        if time.monotonic() > self._failed_at + _QUIET_SECONDS:
            self._outage.end()
        if self._outage.is_news(cause):
            log.error("database away", error=cause)
        self._failed_at = time.monotonic()
        raise DatabaseAway

    @contextlib.contextmanager
    def _transaction(self, seconds: float, *, alone: bool) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            if not self._is_sqlite:
                connection.exec_driver_sql(_SETTINGS.format(seconds=seconds))
            if alone:
                connection.exec_driver_sql(
                    "BEGIN IMMEDIATE"
                    if self._is_sqlite
                    else f"SELECT pg_advisory_xact_lock({_LOCK})"
                )
            yield connection

    def _migrate(self) -> str | None:
        try:
            with self._transaction(_MIGRATION_SECONDS, alone=True) as connection:
                version = migrate(connection)
        except DBAPIError as error:
            if isinstance(error, OperationalError) and not self._is_sqlite:
                raise  # Waiting may mend it.
            where = self._engine.url.database if self._is_sqlite else "the database"
            raise ConfigError(f"cannot use {where}: {_describe(error)}") from None
        if self._is_sqlite:
            # Readers then wait for no writer. It fails only while another gateway is setting it.
            with self._engine.connect() as connection, contextlib.suppress(OperationalError):
                connection.exec_driver_sql("PRAGMA journal_mode = WAL")
        return version


def _parsed(url: str) -> URL:
    with contextlib.suppress(SQLAlchemyError, ValueError):  # Their messages quote the password.
        if url.startswith("sqlite") or url.count("@") < 2:  # Or a part of it would be the host.
            return make_url(url)
    raise ConfigError("--database-url is malformed; in a password, percent-encode @ : / ? and #")


def _sqlite(url: URL) -> Engine:
    if url.host or url.query or url.database in (None, "", ":memory:"):
        raise ConfigError("--database-url must be sqlite:///RELATIVE/FILE or sqlite:////FILE")
    path = Path(str(url.database))
    try:
        if not path.exists():
            path.touch(0o600)
    except OSError as error:
        raise ConfigError(f"cannot use {path}: {error.strerror}") from None
    return create_engine(url, hide_parameters=True, **_POOL)


def _postgresql(url: URL) -> Engine:
    return create_engine(
        url.set(drivername="postgresql+psycopg", query=_LIBPQ | dict(url.query)),
        connect_args={"prepare_threshold": None},  # A pooler would lose prepared statements.
        isolation_level="READ COMMITTED",  # What follows the lock must see what came before it.
        hide_parameters=True,
        **_POOL,
    )


def _describe(error: SQLAlchemyError) -> str:
    return str(error.orig if isinstance(error, DBAPIError) else error).partition("\n")[0]


def _on_a_thread(work: Callable[[], Result]) -> asyncio.Future[Result]:
    """Not an executor's: Python waits for those at exit, and a frozen server never lets one go."""
    future: Future[Result] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="database", daemon=True).start()
    return asyncio.wrap_future(future)
