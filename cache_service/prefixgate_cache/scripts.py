"""Runs Lua scripts on Redis. The calls that one pass of the event loop makes share a round trip.

A round trip costs redis-py and Redis more than a short script does. Only calls of one script to one
shard share a pipeline. So a lookup never queues behind a worker's updates, and a lost Cluster shard
holds up only its own tenants.
"""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Any, NamedTuple

import hiredis
from redis.exceptions import (
    NoScriptError,
    OutOfMemoryError,
    RedisClusterException,
    RedisError,
    ResponseError,
)
from redis.exceptions import TimeoutError as RedisTimeoutError

from prefixgate.internal.runtime.serving import Detached, is_cancelling
from prefixgate_cache.connection import connect, disconnect, run_pipeline, shard_of

REDIS_FULL = "Redis is full; raise its maxmemory"

_CALL_TIMEOUT_SECONDS = 2
_pack: Any = hiredis.pack_command  # Its stub allows only one argument in the tuple.
_FAILURES = (RedisError, RedisClusterException, OSError)


class IndexUnavailable(Exception):
    """Redis did not answer. The script may or may not have run."""


class IndexFull(IndexUnavailable):
    """Redis is at its `maxmemory`. The script did not run."""


class Script:
    """A full Redis refuses a script with a shebang whole, unless it is `even_if_full`.

    Without one it checks only the first write, so a script that starts by deleting has no limit.
    """

    def __init__(self, *names: str, even_if_full: bool = False) -> None:
        folder = files("prefixgate_cache") / "lua"
        self.source = "#!lua flags=allow-oom\n" if even_if_full else "#!lua\n"
        self.source += "".join((folder / f"{name}.lua").read_text() for name in names)
        self.sha = hashlib.sha1(self.source.encode(), usedforsecurity=False).hexdigest()


class _Queue(NamedTuple):
    script: Script
    shard: str


class _Call(NamedTuple):
    arguments: tuple[Any, ...]  # those of EVALSHA: the number of keys, the keys, and the rest
    reply: asyncio.Future[Any]

    def answer(self, result: object) -> None:
        """Settles the call with a script's result or with an error, unless it is withdrawn."""
        if self.reply.done():
            return
        if isinstance(result, Exception):
            self.reply.set_exception(_translated(result))
        else:
            self.reply.set_result(result)


class ScriptRunner:
    def __init__(self, url: str, max_connections: int) -> None:
        self._redis: Any = connect(url, max_connections)
        # Callers wait for a connection; redis-py would raise.
        self._connections = asyncio.Semaphore(max_connections)
        self._unsent: dict[_Queue, list[_Call]] = {}
        self._working: set[_Queue] = set()  # The shard answered last time, and has the script.
        self._tasks = Detached()

    def run(self, script: Script, keys: list[str], *args: object) -> asyncio.Future[Any]:
        """Queues a call, and returns its future reply, which may fail with IndexUnavailable.

        Cancelling the future withdraws a call that is still unsent, but stops no round trip.
        A lookup's deadline is too short to get past a silent Sentinel or Cluster node. If it ended
        every attempt, the client would never find its way to Redis again.
        """
        queue = _Queue(script, shard_of(self._redis, keys[0]))
        if (calls := self._unsent.get(queue)) is None:
            calls = self._unsent[queue] = []
            self._tasks.start(self._send(queue, calls))
        reply = asyncio.get_running_loop().create_future()
        calls.append(_Call((len(keys), *keys, *args), reply))
        return reply

    @contextlib.asynccontextmanager
    async def connection(self) -> AsyncIterator[Any]:
        """Yields the client, for one command at a time. Raises IndexUnavailable."""
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_SECONDS), self._connections:
                try:
                    yield self._redis
                finally:
                    # On Python 3.11 redis-py can swallow a cancel, whether its send fails or not.
                    if is_cancelling():
                        raise asyncio.CancelledError
        except _FAILURES as error:
            raise _translated(error) from error

    async def close(self) -> None:
        await self._tasks.close()
        await disconnect(self._redis)

    async def _send(self, queue: _Queue, calls: list[_Call]) -> None:
        """Waits for a connection, and answers all the calls that have been queued by then."""
        try:
            async with self.connection():
                del self._unsent[queue]
                await self._run_all(queue, [call for call in calls if not call.reply.done()])
        except Exception as error:
            self._working.discard(queue)
            for call in calls:
                call.answer(error)
        except asyncio.CancelledError:
            for call in calls:
                call.answer(IndexUnavailable("the index is closed"))
            raise
        finally:
            if self._unsent.get(queue) is calls:
                del self._unsent[queue]

    async def _run_all(self, queue: _Queue, calls: list[_Call]) -> None:
        """Runs the calls in a pipeline. After any failure they go one by one, until one succeeds.

        A call that goes alone loads a missing script, and lets redis-py follow a failover or a slot
        that has moved.
        """
        while calls:
            if queue in self._working:
                calls = await self._run_together(queue.script, calls)
            if calls:
                self._working.discard(queue)
                call = calls.pop(0)
                call.answer(result := await self._run_alone(queue.script, call))
                if _is_final(result):
                    self._working.add(queue)

    async def _run_together(self, script: Script, calls: list[_Call]) -> list[_Call]:
        """Runs the calls in one round trip, and returns those that should be repeated."""
        commands = [_pack(("EVALSHA", script.sha, *call.arguments)) for call in calls]
        results: list[object] = []
        try:
            await run_pipeline(self._redis, calls[0].arguments[1], commands, results)
        except RedisTimeoutError:
            raise  # Redis may still run them.
        except _FAILURES:
            pass
        finally:
            for call, result in zip(calls, results, strict=False):
                if _is_final(result):
                    call.answer(result)
        return [call for call in calls if not call.reply.done()]

    async def _run_alone(self, script: Script, call: _Call) -> object:
        """Returns the script's result, or the error that Redis gave."""
        try:
            try:
                return await self._redis.evalsha(script.sha, *call.arguments)
            except NoScriptError:
                return await self._redis.eval(script.source, *call.arguments)
        except ResponseError as error:
            return error


def _is_final(result: object) -> bool:
    """Tells whether this is a reply that repeating the call would not improve on."""
    return not isinstance(result, Exception) or isinstance(result, OutOfMemoryError)


def _translated(error: Exception) -> Exception:
    if isinstance(error, OutOfMemoryError):
        return IndexFull(REDIS_FULL)
    if isinstance(error, _FAILURES):
        return IndexUnavailable(f"{type(error).__name__}: {error}")
    return error
