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
from prefixgate_worker.vllm.stock.resumption import Group, Resumption
from prefixgate_worker.vllm.survey import PROBE_TOKEN

PROBE_SECONDS = 1.0
_PROBES = 5  # A subscriber misses what is sent while it connects.
_DOUBT_SECONDS = 600
_FULL_ATTENTION = ("full_attention", "mla_attention", "sink_full_attention", None)
_LATE_SECONDS = 0.1  # A step's events and its tokens come by different ways.

log = structlog.get_logger()


class Guessing:
    """Takes vLLM to keep what it has computed for us, until that has filled its pool."""

    def __init__(self, mirror: Mirror) -> None:
        self.resets = Counter(dict.fromkeys(("away", "cleared", "gap"), 0))
        self.resumes_anywhere = True  # See `survey.resumes_anywhere`.
        self._mirror = mirror

    @property
    def wants_reports(self) -> bool:
        """Whether vLLM should also send events for the blocks that a request reuses."""
        return False

    def computed(self, request: Request, num_resumable: int = 0) -> None:
        """Notes that vLLM has computed the request's prompt, or its answer too.

        If `num_resumable` is above 0, vLLM is known to be able to resume after that many blocks.
        """
        hashes = request.hashes[: request.num_computed // request.block_size]
        blocks = self._mirror.extend(namespace_of(request), None, hashes, self.resumes_anywhere)
        if 0 < num_resumable <= len(blocks):
            self._mirror.mark(blocks[num_resumable - 1], True)

    async def settled(self, request: Request) -> None:
        """Returns when the mirror has the prompt of a request that vLLM has finished."""

    def reset(self, cause: str) -> None:
        self.resets[cause] += 1
        self._mirror.clear()


@dataclass(slots=True)
class _Held:
    block: Block  # Its hash is empty once the mirror has dropped it.
    namespace: Namespace
    copies: int  # vLLM keeps a block that is computed twice, and removes each apart.


class Following(Guessing):
    """Caches what the events say. After a loss it starts empty, and learns from each request.

    Only a full-attention group's events tie every block to its tokens and its salt. For a model
    that has no such group, it guesses.
    """

    def __init__(self, mirror: Mirror, salts: Salts, block_size: int) -> None:
        super().__init__(mirror)
        self._salts = salts
        self._block_size = block_size
        self._held: dict[TheirHash, _Held] = {}  # the followed group's blocks
        self._followed: Event | None = None  # an event of that group
        self._resumption = Resumption(mirror, block_size, {})
        self._doubt_until = 0.0
        self._probed_salt = ""
        self._probed_step: list[Event] = []
        self._news = asyncio.Event()

    @property
    def wants_reports(self) -> bool:
        """Not always, since a report takes time in vLLM's step for each block of a prompt."""
        return bool(self._followed) and self._mirror.clock() < self._doubt_until

    def computed(self, request: Request, num_resumable: int = 0) -> None:
        if not self._followed:
            super().computed(request, num_resumable)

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
        self._resumption.clear()
        if cause != "cleared":
            self._doubt()

    async def run(self, steps: AsyncIterator[list[Event]]) -> None:
        async for events in steps:
            self.apply(events)
            await asyncio.sleep(0)  # A backlog must not hold up the tokens.

    async def tune_in(self, probe: Callable[[str], Awaitable[object]]) -> bool:
        """Learns vLLM's cache groups from the events of a prompt of ours.

        Returns whether any came, with blocks that divide ours.
        """
        for _ in range(_PROBES):
            self._probed_salt, self._probed_step = random_salt(), []
            await probe(self._probed_salt)
            if await self._until(lambda: self._probed_step, PROBE_SECONDS):
                return self._choose_groups(self._probed_step)
        return False

    def apply(self, events: list[Event]) -> None:
        """Applies the events of one of vLLM's steps."""
        others: list[Event] = []  # They wait for the followed group, which gives their positions.
        for event in events:
            if event.type in (GAP, CLEARED):
                self._forget("gap" if event.type == GAP else "cleared")
                others.clear()
            elif self._probed_salt and self._is_probed(event):
                stored = (e for e in events if e.type == STORED and e.medium == event.medium)
                self._probed_salt, self._probed_step = "", [*stored]
            elif not self._followed or event.medium != self._followed.medium:
                continue
            elif event.group_idx in self._resumption.groups:
                others.append(event)
            elif event.group_idx != self._followed.group_idx:
                continue
            elif event.type == STORED:
                self._stored(event)
            elif event.type == REMOVED:
                self._removed(event)
        for event in others:
            if event.type == STORED:
                self._resumption.stored(event)
            elif event.type == REMOVED:
                self._resumption.removed(event)
        self._resumption.mark_changed()
        self._news.set()

    def _is_probed(self, event: Event) -> bool:
        """A group that has not kept the prompt's first block gives the tokens, but no salt."""
        if event.type != STORED or event.parent_block_hash is not None:
            return False
        if event.kv_cache_spec_kind in _FULL_ATTENTION:
            return event.salt == self._probed_salt
        return {*event.token_ids} == {PROBE_TOKEN}

    def _choose_groups(self, step: list[Event]) -> bool:
        # An event of smaller blocks than its group has is about a block that is not full.
        by_group = {e.group_idx: e for e in sorted(step, key=lambda each: each.block_size)}
        if any(not e.block_size or self._block_size % e.block_size for e in by_group.values()):
            return False
        whole = (e for e in by_group.values() if e.kv_cache_spec_kind in _FULL_ATTENTION)
        self._followed = followed = next(whole, None)
        groups = {index: Group.of(e) for index, e in by_group.items() if e is not followed}
        self._resumption = Resumption(self._mirror, self._block_size, groups)
        if not followed:
            log.info("vLLM's blocks are guessed, as the model has no full-attention layers")
        return True

    def _forget(self, cause: str) -> None:
        if self._held:
            log.warning("vLLM's blocks forgotten", cause=cause)
        self.reset(cause)

    def _stored(self, event: Event) -> None:
        if not event.is_whole or not event.token_ids or len(event.token_ids) % self._block_size:
            return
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
        blocks = self._mirror.extend(namespace, parent, hashes, not self._resumption.groups)
        # vLLM computes cached blocks again from the first one only if it can resume at none.
        is_report = event.may_be_a_report and any(block.resumable for block in blocks)
        num_parts = self._block_size // event.block_size
        for number, their_hash in enumerate(event.block_hashes[: len(blocks) * num_parts], 1):
            block, held = blocks[(number - 1) // num_parts], self._held.get(their_hash)
            # vLLM may still have a copy of a block that the mirror dropped with its parent.
            copies = held.copies + (not is_report) if held else 1
            self._held[their_hash] = _Held(block, namespace, copies)
            if number % num_parts == 0 and not (held and held.block is block):
                self._resumption.block_added(block, their_hash)

    def _removed(self, event: Event) -> None:
        for their_hash in event.block_hashes:
            if held := self._held.get(their_hash):
                held.copies -= 1
                if not held.copies:
                    del self._held[their_hash]
                    self._resumption.block_removed(their_hash)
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
