"""Loads a request's runs ahead of the steps that copy them into its blocks."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from prefixgate.internal.cache.runs import Run
from prefixgate.internal.store.errors import StoreUnavailable
from prefixgate.internal.store.paths import SecretPath
from prefixgate.internal.store.store import Store
from prefixgate_worker.policy.sealing import OVERHEAD_BYTES, RunCipher
from prefixgate_worker.store.buffers import Buffers
from prefixgate_worker.store.chain import Chain
from prefixgate_worker.store.scope_secrets import Secrets
from prefixgate_worker.store.speeds import Speeds
from prefixgate_worker.store.tasks import ScopedTasks
from prefixgate_worker.store.trials import Trials

OUTCOMES = ("loaded", "missing", "damaged", "late", "failed", "skipped")
_TICK_SECONDS = 0.05


@dataclass(eq=False)
class Piece:
    run: Run
    blocks: memoryview | None = None  # once it has arrived, and until it is `spent`
    fault: str = ""
    spent: asyncio.Event = field(default_factory=asyncio.Event)


class Load:
    def __init__(self, chain: Chain, runs: list[Run], outcomes: dict[str, int]) -> None:
        """Counts its end in `outcomes`, unless it is stopped."""
        self.chain = chain
        self.pieces = deque(map(Piece, runs))  # those that the engine has yet to take
        self._outcomes = outcomes

    @property
    def has_piece(self) -> bool:
        return bool(self.pieces) and self.pieces[0].blocks is not None

    def take(self) -> Piece:
        """Set its `spent` once it is copied."""
        piece = self.pieces.popleft()
        self._outcomes["loaded"] += not self.pieces
        self.check()
        return piece

    def check(self) -> None:
        """Ends the load if it has come to a piece that will never arrive."""
        if self.pieces and (fault := self.pieces[0].fault):
            if fault != "late":
                self.chain.lose(self.pieces[0].run)
            self._outcomes[fault] += 1
            self.stop()

    def stop(self) -> None:
        while self.pieces:
            self.pieces.pop().spent.set()


class Reader:
    def __init__(
        self,
        store: Store,
        buffers: Buffers,
        speeds: Speeds,
        block_bytes: int,
        tasks: ScopedTasks,
        wake: Callable[[], None],
    ) -> None:
        """Calls `wake` whenever a piece arrives, or a load ends early."""
        self.outcomes = dict.fromkeys(OUTCOMES, 0)
        self.trials = Trials(store, buffers, speeds)
        self._store = store
        self._secrets = Secrets(store)
        self._buffers = buffers
        self._speeds = speeds
        self._block_bytes = block_bytes
        self._tasks = tasks
        self._wake = wake
        self._num_reads = 0  # under way
        self._answered_at = 0.0

    def is_worthwhile(self, chain: Chain, runs: list[Run]) -> bool:
        return self._speeds.favours_loading(len(runs), _num_tokens(chain, runs))

    def skip(self) -> None:
        self.outcomes["skipped"] += 1
        self.trials.is_wanted = True

    def start(self, chain: Chain, runs: list[Run]) -> Load:
        load = Load(chain, runs, self.outcomes)
        reading = self._tasks.start(chain.scope, self._read_ahead(load, list(load.pieces)))
        patience = self._speeds.patience(_num_tokens(chain, runs))
        self._tasks.start(chain.scope, self._hold_to_deadline(load, patience, reading))
        return load

    async def _hold_to_deadline(
        self, load: Load, patience: float, reading: asyncio.Task[None]
    ) -> None:
        """Counts ticks, since neither a wait for a step nor a stalled loop is the store's fault."""
        left = patience
        while load.pieces:
            await asyncio.sleep(_TICK_SECONDS)
            if not load.has_piece and (self._num_reads or self.trials.is_under_way):
                left -= _TICK_SECONDS
            if load.pieces and left < 0:
                if time.monotonic() - self._answered_at > patience / 2:
                    self.trials.failed("it does not answer")
                self._settle(load, load.pieces[0], "late")
        reading.cancel()

    async def _read_ahead(self, load: Load, pieces: list[Piece]) -> None:
        chain = load.chain
        for (sealing_key, scope), own in groupby(pieces, lambda piece: chain.owner(piece.run)):
            owned = [*own]
            if not (load.pieces and (secret := await self._find_secret(load, owned[0], scope))):
                return
            cipher = RunCipher(sealing_key, scope, secret)
            for piece in owned:
                if load.pieces:
                    buffer = await self._buffers.take(scope.tenant)
                    self._tasks.start(chain.scope, self._lend(buffer, load, piece, cipher))

    async def _find_secret(self, load: Load, piece: Piece, scope: SecretPath) -> bytes | None:
        """Returns the scope's secret. Without it, the load ends at `piece`."""
        started = time.monotonic()
        try:
            with self._reading():
                secret = await self._secrets.find(scope)
        except StoreUnavailable:
            self._settle(load, piece, "failed")
            return None
        self._speeds.read_secret(time.monotonic() - started)
        if not secret:
            self._settle(load, piece, "missing")
        return secret

    async def _lend(self, buffer: memoryview, load: Load, piece: Piece, cipher: RunCipher) -> None:
        """Keeps the buffer until the read has really ended, so that a frozen store gets no more."""
        blocks = buffer[: (piece.run.end - piece.run.start) * self._block_bytes]
        if not piece.spent.is_set():
            fault = await self._read(piece, cipher, blocks)
            piece.blocks = None if fault else blocks
            self._settle(load, piece, fault)
        await piece.spent.wait()
        await self._buffers.give_back(buffer)

    def _settle(self, load: Load, piece: Piece, fault: str) -> None:
        piece.fault = fault
        load.check()
        self._wake()

    async def _read(self, piece: Piece, cipher: RunCipher, blocks: memoryview) -> str:
        """Returns what went wrong, if anything."""
        started = time.monotonic()
        self.trials.subject = (cipher.path(piece.run), len(blocks) + OVERHEAD_BYTES)
        try:
            with self._reading():
                sealed = await self._store.read(*self.trials.subject)
        except StoreUnavailable:
            return "failed"
        if sealed is None:
            return "missing"
        if not await self._buffers.work(cipher.unseal, piece.run, sealed, blocks):
            return "damaged"
        self._speeds.read_run(time.monotonic() - started)
        return ""

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        self._num_reads += 1
        try:
            yield
        except StoreUnavailable as error:
            self.trials.failed(str(error))
            raise
        finally:
            self._num_reads -= 1
        self._answered_at = time.monotonic()


def _num_tokens(chain: Chain, runs: list[Run]) -> int:
    return ((runs[-1].snapshot or runs[-1].end) - runs[0].start) * chain.request.block_size
