"""The two ways to keep the mirror like vLLM's cache: by its events, or by what it was sent."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import structlog

from prefixgate.internal.cache import hashing
from prefixgate_worker.policy.blocks import Block
from prefixgate_worker.policy.events import Cause
from prefixgate_worker.request import Request
from prefixgate_worker.vllm.mirror import Mirror
from prefixgate_worker.vllm.salts import Namespace, Salts, namespace_of, random_salt
from prefixgate_worker.vllm.stock.events import CLEARED, GAP, REMOVED, STORED, Event, TheirHash

PROBE_SECONDS = 1.0
_PROBES = 5  # A subscriber misses what is sent while it connects.
_DOUBT_SECONDS = 600
_LATE_SECONDS = 0.1  # A step's events and its tokens come by different ways.

log = structlog.get_logger()


class Tracker:
    def __init__(self, mirror: Mirror) -> None:
        self.resets = Counter(dict.fromkeys(("away", "cleared", "gap"), 0))
        self._mirror = mirror

    @property
    def wants_reports(self) -> bool:
        """Whether vLLM should also send events for the blocks that a request reuses."""
        return False

    def computed(self, request: Request) -> None:
        """vLLM has computed the request's prompt, or its answer too."""

    async def settled(self, request: Request) -> None:
        """Returns when the mirror has the prompt of a request that vLLM has finished."""

    def reset(self, cause: str) -> None:
        self.resets[cause] += 1
        self._mirror.clear()


class Guessing(Tracker):
    """Takes vLLM to keep what it has computed for us, until that has filled its pool."""

    def computed(self, request: Request) -> None:
        hashes = request.hashes[: request.num_computed // request.block_size]
        self._mirror.extend(namespace_of(request), None, hashes)


@dataclass(slots=True)
class _Held:
    block: Block  # Its hash is empty once the mirror has dropped it.
    namespace: Namespace
    copies: int = 1  # vLLM keeps a block that is computed twice, and removes each apart.


class Following(Tracker):
    """Caches what the events say. After a loss it starts empty, and learns from each request."""

    def __init__(self, mirror: Mirror, salts: Salts, block_size: int) -> None:
        super().__init__(mirror)
        self._salts = salts
        self._block_size = block_size
        self._held: dict[TheirHash, _Held] = {}
        self._source: tuple[str | None, int | None] | None = None  # the medium and the group
        self._doubt_until = 0.0
        self._probed: dict[str, list[Event]] = {}  # by salt
        self._news = asyncio.Event()

    @property
    def wants_reports(self) -> bool:
        """Not always, since a report takes time in vLLM's step for each block of a prompt."""
        return self._mirror.clock() < self._doubt_until

    async def settled(self, request: Request) -> None:
        if not (prompt := request.hashes[: request.num_input // self._block_size]):
            return

        def is_cached() -> bool:
            return prompt[-1] in self._mirror.pool.cached(request.tenant)

        if not await self._until(is_cached, _LATE_SECONDS):
            self._doubt()

    def reset(self, cause: str) -> None:
        super().reset(cause)
        self._held.clear()
        if cause != "cleared":
            self._doubt()

    async def run(self, steps: AsyncIterator[list[Event]]) -> None:
        async for events in steps:
            for event in events:
                self.apply(event)
            self._news.set()
            await asyncio.sleep(0)  # A backlog must not hold up the tokens.

    async def tune_in(self, probe: Callable[[str], Awaitable[object]]) -> bool:
        """Picks the events to follow by those of a prompt of ours. Returns whether it found any."""
        for _ in range(_PROBES):
            self._probed = {(salt := random_salt()): (seen := list[Event]())}
            await probe(salt)
            if await self._until(seen.__len__, PROBE_SECONDS):
                # Layers that attend to the whole prompt keep all of its blocks. Others do not.
                event = max(seen, key=lambda each: each.kv_cache_spec_kind == "full_attention")
                self._source = (event.medium, event.group_idx)
                return True
        return False

    def apply(self, event: Event) -> None:
        if event.type in (GAP, CLEARED):
            cause = "gap" if event.type == GAP else "cleared"
            if self._held:
                log.warning("vLLM's blocks forgotten", cause=cause)
            self.reset(cause)
            return
        is_whole = len(event.token_ids) == len(event.block_hashes) * self._block_size
        is_followed = (event.medium, event.group_idx) == self._source
        if event.type == STORED and is_whole and event.salt in self._probed:
            self._probed[event.salt].append(event)
        elif event.type == STORED and is_whole and is_followed:
            self._stored(event)
        elif event.type == REMOVED and is_followed:
            for their_hash in event.block_hashes:
                self._removed(their_hash)

    def _stored(self, event: Event) -> None:
        parent, namespace = None, self._salts.owner(event.salt)
        if event.parent_block_hash is not None:
            above = self._held.get(event.parent_block_hash)
            if not above or not above.block.hash:
                return
            parent, namespace = above.block, above.namespace
        if not namespace:  # It bypasses the cache, has been purged, or is not ours.
            return
        tokens = hashing.pack_tokens(event.token_ids)
        start = parent.hash if parent else b""
        hashes = hashing.chain(namespace.key, tokens, self._block_size, start)
        blocks = self._mirror.extend(namespace, parent, hashes)
        for their_hash, block in zip(event.block_hashes, blocks, strict=False):
            held = self._held.get(their_hash)
            if not held or held.block is not block:
                self._held[their_hash] = _Held(block, namespace)
            elif parent:  # From the first block on, it is a report of blocks that are reused.
                held.copies += 1

    def _removed(self, their_hash: TheirHash) -> None:
        if held := self._held.get(their_hash):
            held.copies -= 1
            if not held.copies:
                del self._held[their_hash]
                self._mirror.drop(held.namespace.tenant, [held.block], Cause.WORKER)

    def _doubt(self) -> None:
        self._doubt_until = self._mirror.clock() + _DOUBT_SECONDS

    async def _until(self, condition: Callable[[], object], seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not condition():
                    self._news.clear()
                    await self._news.wait()
        return bool(condition())
