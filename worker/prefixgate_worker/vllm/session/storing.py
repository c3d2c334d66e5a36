"""Moves runs between the store's buffers and vLLM's blocks. The worker seals and unseals them."""

import asyncio
import contextlib
import sys
import time
from collections.abc import Coroutine

from prefixgate.internal.store.paths import SecretPath
from prefixgate_worker.request import Request
from prefixgate_worker.store.reader import Piece
from prefixgate_worker.store.tier import StoreTier
from prefixgate_worker.store.writer import Copy
from prefixgate_worker.vllm.client import Unavailable
from prefixgate_worker.vllm.session.connection import Connection
from prefixgate_worker.vllm.session.holdings import Holdings
from prefixgate_worker.vllm.session.staging import Staging
from prefixgate_worker.vllm.session.tenants import Tenants
from prefixgate_worker.vllm_plugin import protocol as p

_SAVES = ""  # All saves together take one tenant's turns at the slots, so loads do not wait long.


class Storing:
    def __init__(
        self,
        tier: StoreTier,
        staging: Staging,
        connection: Connection,
        holdings: Holdings,
        tenants: Tenants,
    ) -> None:
        assert connection.server.kv_format
        self.tier = tier
        self._staging = staging
        self._connection = connection
        self._holdings = holdings
        self._tenants = tenants
        self._block_bytes = connection.server.kv_format.block_bytes
        self._tasks: set[asyncio.Task[None]] = set()
        self._loads: set[asyncio.Event] = set()  # each wakes a load that waits for the store

    def advance(self) -> None:
        """Acts on the tier's news: a run has arrived, or there is one to save."""
        for load in self._loads:
            load.set()
        for copy in self.tier.writer.take_copies(self._holdings.locate, sys.maxsize):
            keys = self._holdings.keys_of(copy.transfer.physical_ids)
            self._start(copy.write.scope, self._save(copy, keys))

    def close(self) -> None:
        """Closes the staging file after the copies, which fail as soon as the session has ended.

        A copy is never cancelled, since a thread may be writing to its slot or its buffer.
        """
        copies = asyncio.gather(*self._tasks, return_exceptions=True)
        copies.add_done_callback(lambda _: self._staging.close())

    async def load(self, request: Request, number: int, depth: int) -> None:
        """Sends a request's stored runs after its first `depth` blocks, and then lets it start."""
        if load := self.tier.load(request, depth):
            request.loading_at = request.loading_at or time.monotonic()
            self._loads.add(has_news := asyncio.Event())
            sent = asyncio.Event()
            sent.set()
            try:
                while load.pieces:
                    if not load.has_piece:
                        await has_news.wait()
                        has_news.clear()
                        continue
                    piece, sent = load.take(), asyncio.Event()
                    blocks = range(depth, depth := min(piece.run.end, request.num_reusable))
                    writing = self._write(request.tenant, number, piece, blocks, sent)
                    self._start(load.chain.scope, writing)
                await sent.wait()
            finally:
                self._loads.remove(has_news)
                load.stop()
        self._connection.send(p.Proceed(number))

    async def _write(
        self, tenant: str, number: int, piece: Piece, blocks: range, sent: asyncio.Event
    ) -> None:
        """Outlives a cancelled request, since a slot is in use until the ranks have read it."""
        assert piece.blocks
        size, connection = self._block_bytes, self._connection
        source = piece.blocks[(blocks.start - piece.run.start) * size :][: len(blocks) * size]
        try:
            async with self._staging.slot(tenant) as (slot, offset):
                await self._staging.copy(slot[: len(source)], source)
                command = p.Load(
                    next(connection.numbers), number, blocks.start, len(blocks), offset
                )
                written = connection.call(command, p.Done)
                sent.set()
                piece.spent.set()
                await written  # If vLLM refuses the blocks, the request computes them.
        finally:
            piece.spent.set()

    async def _save(self, copy: Copy, keys: list[bytes]) -> None:
        connection, target, is_whole = self._connection, copy.transfer.buffer, False
        tenant = self._tenants.alias(copy.write.scope.tenant)
        try:
            async with self._staging.slot(_SAVES) as (slot, offset):
                command = p.Save(next(connection.numbers), tenant, keys, offset)
                if not (await connection.call(command, p.Done)).problem:
                    await self._staging.copy(target, slot[: len(target)])
                    is_whole = True
        finally:
            self.tier.writer.copied(copy, has_failed=not is_whole)

    def _start(self, scope: SecretPath, job: Coroutine[None, None, None]) -> None:
        """Starts a copy. A purge of its scope waits for it, and so for its slot to be zeroed."""

        async def until_the_session_ends() -> None:
            with contextlib.suppress(Unavailable):
                await job

        self._tasks.add(task := self.tier.tasks.start(scope, until_the_session_ends()))
        task.add_done_callback(self._tasks.discard)
