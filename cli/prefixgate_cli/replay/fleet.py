"""Model-free workers and the real index, driven one request at a time on a trace's clock."""

import asyncio
import contextlib
import itertools
import os
import struct
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Sequence
from dataclasses import dataclass, field

from prefixgate.internal.cache.hashing import namespace_key
from prefixgate.internal.cache.routing import cheapest, rendezvous
from prefixgate.internal.cache.snapshots import Role, interval_blocks
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.settings.worker import ComputeOptions
from prefixgate.internal.v1 import cache_pb2, worker_pb2
from prefixgate_cache.index import Index
from prefixgate_cache.scripts import IndexUnavailable
from prefixgate_cache.sync import SyncSession
from prefixgate_cli.replay.store import ObjectFreeStore
from prefixgate_cli.replay.trace import Row
from prefixgate_worker.api.service import new_worker_id
from prefixgate_worker.engine.engine import Engine
from prefixgate_worker.index_sync.link import pump
from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.kv.snapshot_pool import SnapshotPool
from prefixgate_worker.kv.states import StatefulKVManager
from prefixgate_worker.model_free import ModelFreeRunner
from prefixgate_worker.request import Request
from prefixgate_worker.runner import StateShape

# A trace has no tokens. Each of its blocks becomes two, which hold the block's 64-bit id, and a
# partial block becomes one.
_BLOCK_TOKENS = 2
_PARTIAL_BLOCK = bytes(4)


@dataclass(frozen=True)
class Shape:
    kv_blocks: int
    workers: int = 1
    round_robin: bool = False
    block_size: int = 512
    tokens_per_second: float = 8000
    store_blocks: int = 0
    snapshot_tokens: int = 0  # a snapshot's size, as tokens of KV; 0 for a model without state

    @property
    def snapshot_blocks(self) -> int:
        return self.snapshot_tokens and max(1, round(self.snapshot_tokens / self.block_size))


@dataclass
class Outcome:
    shape: Shape
    prompt_tokens: Counter[str] = field(default_factory=Counter)  # by tenant
    cached_tokens: Counter[str] = field(default_factory=Counter)
    loaded_tokens: Counter[str] = field(default_factory=Counter)  # a part of those
    written_tokens: int = 0
    computed_tokens: Counter[int] = field(default_factory=Counter)  # by worker
    num_too_long: int = 0  # requests larger than a pool; they count as misses
    # What the pools hold at the trace's end, for a model with state.
    num_snapshots: int = 0
    num_blocks: int = 0  # without the snapshots' pages

    @property
    def imbalance(self) -> float:
        """The busiest worker's work over the mean."""
        total = self.computed_tokens.total()
        return max(self.computed_tokens.values()) * self.shape.workers / total if total else 1.0


class _Clock:
    """The trace's time, from its first row. It always advances, so the LRU order has no ties."""

    def __init__(self) -> None:
        self.now = 0.0
        self._origin: float | None = None

    def __call__(self) -> float:
        return self.now

    def advance(self, seconds: float) -> None:
        self._origin = seconds if self._origin is None else self._origin
        self.now = max(seconds - self._origin, self.now + 1e-6)


def _new_engine(shape: Shape, index: Index) -> Engine:
    state = StateShape(shape.snapshot_blocks)
    runner = ModelFreeRunner(shape.kv_blocks, _BLOCK_TOKENS, 2**32, state_shape=state)
    engine = Engine(runner, _BLOCK_TOKENS, ComputeOptions(), clock=index.clock)
    if isinstance(engine.kv, StatefulKVManager):
        engine.kv.interval = interval_blocks(shape.block_size)
    return engine


class _Fleet:
    def __init__(self, shape: Shape, index: Index) -> None:
        self.outcome = Outcome(shape)
        self._shape = shape
        self._index = index
        self._store = ObjectFreeStore(index, shape.store_blocks) if shape.store_blocks else None
        self._engines = [_new_engine(shape, index) for _ in range(shape.workers)]
        self._outboxes = [Outbox(engine.kv.cache) for engine in self._engines]
        self._pool_ids = [new_worker_id() for _ in self._engines]
        self._sessions = [SyncSession(index) for _ in self._engines]
        self._busy_until = [0.0] * shape.workers
        self._turns = itertools.cycle(self._pool_ids)
        self._names: dict[str, str] = {}  # A trace's names may be any text; keys get safe ones.

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        jobs = [engine.run() for engine in self._engines]
        for outbox, pool_id, sync in zip(
            self._outboxes, self._pool_ids, self._sessions, strict=True
        ):
            jobs += [outbox.follow_events(), pump(outbox, pool_id, sync.handle)]
        async with background(*jobs), contextlib.AsyncExitStack() as stack:
            if self._store:
                stack.push_async_callback(self._store.close)
            await asyncio.sleep(0)  # The pumps connect.
            yield

    async def run(self, row: Row) -> None:
        shape, outcome = self._shape, self.outcome
        request = self._request(row)
        hashes, num_reusable = [*request.hashes], request.num_reusable
        number, num_stored, num_loadable = await self._route(request)
        engine = self._engines[number]
        try:
            engine.submit(request)
        except Refusal:
            outcome.num_too_long += 1
            hashes, num_stored, num_loadable = [], 0, 0
        if self._store and request.pages:
            request.pages.plan.add(num_loadable, Role.TURN)
            request.pages.plan.add(min(num_stored, num_reusable), Role.TURN)
        await request.ended()
        await self._outboxes[number].flush(request.tenant).wait()
        if error := self._sessions[number].take_error():
            raise IndexUnavailable(error)

        # The engine computes what a worker would load, which leaves the same blocks in its pool.
        held = (request.cached_tokens or 0) // _BLOCK_TOKENS * shape.block_size
        cached = max(held, num_loadable * shape.block_size)
        if self._store:
            taken = request.pages.unstored if request.pages else []
            new = {depth: shape.snapshot_blocks for depth in taken if depth > num_loadable}
            await self._store.write(request.tenant, hashes, num_stored, new)
            outcome.loaded_tokens[row.tenant] += cached - held
            outcome.written_tokens += (len(hashes) - num_stored) * shape.block_size
            outcome.written_tokens += len(new) * shape.snapshot_tokens
        outcome.prompt_tokens[row.tenant] += row.num_tokens
        outcome.cached_tokens[row.tenant] += cached
        outcome.computed_tokens[number] += row.num_tokens - cached
        start = max(self._busy_until[number], self._index.clock())
        self._busy_until[number] = start + (row.num_tokens - cached) / shape.tokens_per_second

    def count_held(self) -> None:
        for engine in self._engines:
            if isinstance(pool := engine.kv.pool, SnapshotPool):
                self.outcome.num_snapshots += len(pool.snapshots)
                num_pages = len(pool.snapshots) * self._shape.snapshot_blocks
                self.outcome.num_blocks += pool.num_blocks - pool.num_free - num_pages

    def _request(self, row: Row) -> Request:
        tenant = self._names.setdefault(row.tenant, f"replay-{len(self._names)}")
        ids = [block_id % 2**64 for block_id in row.block_ids]
        partial = _PARTIAL_BLOCK if row.num_tokens % self._shape.block_size else b""
        spec = worker_pb2.RunRequest(
            tenant=tenant,
            namespace_key=namespace_key(b"replay", tenant, "", "", _BLOCK_TOKENS),
            token_ids=struct.pack(f"<{len(ids)}Q", *ids) + partial,
            lease_id=os.urandom(16),
            max_tokens=1,
        )
        return Request(spec, _BLOCK_TOKENS)

    async def _route(self, request: Request) -> tuple[int, int, int]:
        """Gives the request its plan.

        Returns its worker's number, its stored blocks, and how many of those it could load.
        """
        hashes = request.hashes[: request.num_reusable]
        if self._shape.round_robin:
            order = [next(self._turns)]
        else:
            order = rendezvous(hashes[0] if hashes else request.spec.lease_id, self._pool_ids)
        spec, shape = request.spec, self._shape
        reply = await self._index.acquire(
            cache_pb2.AcquireRequest(
                tenant=request.tenant,
                lease_id=spec.lease_id,
                hashes=b"".join(hashes),
                candidates=[cache_pb2.Candidate(pool_id=pool_id) for pool_id in order],
                run_chains=[b"".join(request.hashes)],
                needs_snapshots=[bool(shape.snapshot_tokens)],
            ),
            self._store.id if self._store else "",
        )
        num_stored, num_loadable = sum(reply.stored_runs), sum(reply.resumable_runs)
        if num_loadable > len(hashes):  # The last token must be computed, from an earlier state.
            num_loadable = 0 if shape.snapshot_tokens else len(hashes)
        plans = dict(zip(order, reply.plans, strict=True))
        busy_until, now = (
            dict(zip(self._pool_ids, self._busy_until, strict=True)),
            self._index.clock(),
        )
        loads = {i: int(max(0.0, busy_until[i] - now) * shape.tokens_per_second) for i in order}
        cached = {i: plans[i].num_blocks * shape.block_size for i in order}
        stored = dict.fromkeys(order, num_loadable * shape.block_size)
        chosen = cheapest(loads, cached, stored)
        if chosen != reply.pool_id and reply.plan.num_blocks:
            release = cache_pb2.Change(release=spec.lease_id)
            await self._index.apply(request.tenant, reply.pool_id, [release])
        spec.plan.CopyFrom(plans[chosen])
        return self._pool_ids.index(chosen), num_stored, num_loadable


async def replay(rows: Iterable[Row], shapes: Sequence[Shape], redis_url: str) -> list[Outcome]:
    """Reads `rows` once, and feeds each to a fleet of every shape."""
    clock = _Clock()
    index = Index(redis_url, clock=clock)
    fleets = [_Fleet(shape, index) for shape in shapes]
    try:
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(index.close)
            for fleet in fleets:
                await stack.enter_async_context(fleet.running())
            for row in rows:
                clock.advance(row.seconds)
                for fleet in fleets:
                    await fleet.run(row)
    except IndexUnavailable as error:
        raise ConfigError(f"Redis did not answer, so the result would be wrong: {error}") from None
    for fleet in fleets:
        fleet.count_held()
    return [fleet.outcome for fleet in fleets]
