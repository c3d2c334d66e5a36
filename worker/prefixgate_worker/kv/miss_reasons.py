"""Explains why a request missed the cache, from the worker's memory of the same namespace.

The worker remembers only keyed digests, in bounded tables that each belong to one tenant. Traffic
of another tenant or end user can push a digest out, but can never cause a match.
"""

import re
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import takewhile
from typing import Any

from prefixgate.internal.cache.hashing import PUBLIC, TOKEN_BYTES
from prefixgate.internal.cache.scopes import outer_scope, purge_covers
from prefixgate.v1 import gateway_pb2 as public
from prefixgate_worker.policy.events import Cause, Dropped
from prefixgate_worker.request import Request

PURGE_MEMORY_SECONDS = 600
_MAX_TENANTS = 256
_MAX_EVICTED = 8192
_MAX_PASSAGES = 4096
_MAX_PURGES = 256

# A passage is 16 tokens that start at a token whose id is a multiple of 8. The start depends on
# content and not on position, so a passage is found again after an edit has shifted it.
_PASSAGE_START = re.compile(b"[%s]" % b"".join(b"\\x%02x" % low for low in range(0, 256, 8)))
_PASSAGE_TOKENS = 16
_SCANNED_TOKENS = 2048
_PASSAGES_FOR_DIVERGENCE = 3


@dataclass
class _Memory:
    """What the worker remembers of one tenant."""

    evicted: OrderedDict[bytes, Cause] = field(default_factory=OrderedDict)
    # Maps a passage's digest to the hash of the block in which the passage was last seen.
    passages: OrderedDict[bytes, bytes] = field(default_factory=OrderedDict)
    purged_at: OrderedDict[bytes, float] = field(default_factory=OrderedDict)  # b"" is all scopes


class MissMemory:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._memories: OrderedDict[str, _Memory] = OrderedDict()

    def dropped(self, event: Dropped) -> None:
        """Remembers the hash of a block that was evicted or has expired."""
        if event.cause is not Cause.PURGE and event.tenant != PUBLIC:
            _remember(self._memory(event.tenant).evicted, event.hash, event.cause, _MAX_EVICTED)

    def purged(self, tenant: str, scope_id: bytes, *, had_blocks: bool) -> None:
        """Forgets all of the tenant's content, and keeps only the time of the purge."""
        memory = self._memory(tenant)
        memory.evicted.clear()
        memory.passages.clear()
        if had_blocks:
            _remember(memory.purged_at, scope_id, self._clock(), _MAX_PURGES)

    def explain(
        self,
        request: Request,
        num_reused: int,
        num_stored: int = 0,
        num_cached: int = 0,
        lost_to: Cause | None = None,
    ) -> "public.MissReason.ValueType":
        """Returns the miss reason of a request that reuses its first `num_reused` blocks.

        `num_stored` is how many of its blocks the index believed to be in the store. `num_cached`
        is the length of its cached chain, for an engine that can resume only at some blocks. All
        three counts include the public blocks. `lost_to` is why a snapshot on that chain was
        dropped. The call also remembers the request's new content, to explain later misses.
        """
        if not request.caches:
            return public.MISS_REASON_BYPASSED
        if not request.num_reusable:
            return public.MISS_REASON_SHORTER_THAN_BLOCK
        if num_reused == request.num_reusable:
            return public.MISS_REASON_NONE
        memory = self._memory(request.tenant)
        num_moved = _note_passages(memory, request, num_reused)
        if num_stored > num_reused:
            return public.MISS_REASON_NOT_LOADED
        if num_cached > num_reused and not lost_to:
            return public.MISS_REASON_NOT_RESUMABLE
        if cause := lost_to or memory.evicted.get(request.hashes[num_reused]):
            expired = cause is Cause.TTL
            return public.MISS_REASON_EXPIRED_OR_PURGED if expired else public.MISS_REASON_EVICTED
        if num_moved >= _PASSAGES_FOR_DIVERGENCE:
            return public.MISS_REASON_EARLY_DIVERGENCE
        if self._was_purged(memory, request, num_reused):
            return public.MISS_REASON_EXPIRED_OR_PURGED
        return public.MISS_REASON_NEW_CONTENT

    def _was_purged(self, memory: _Memory, request: Request, depth: int) -> bool:
        """Returns whether a span starts at `depth`, and a recent purge has covered its scope."""
        if depth == request.spans[-1].first_block:
            scope_id = request.scope_id
        elif depth == request.num_public:
            scope_id = outer_scope(request.scope_id)
        else:
            return False
        since = self._clock() - PURGE_MEMORY_SECONDS
        recent = takewhile(lambda purge: purge[1] > since, reversed(memory.purged_at.items()))
        return any(purge_covers(purged, scope_id) for purged, _ in recent)

    def _memory(self, tenant: str) -> _Memory:
        memory = self._memories.get(tenant) or _Memory()
        _remember(self._memories, tenant, memory, _MAX_TENANTS)
        return memory


def _note_passages(memory: _Memory, request: Request, num_reused: int) -> int:
    """Remembers the uncached passages, and returns how many were seen after another prefix."""
    size, packed = request.block_size, request.spec.token_ids
    first = num_reused * size
    end = min(first + _SCANNED_TOKENS, len(request.hashes) * size - _PASSAGE_TOKENS + 1)
    low_bytes = packed[first * TOKEN_BYTES : max(first, end) * TOKEN_BYTES : TOKEN_BYTES]
    shared, own = (
        blake2b(key=span.key, digest_size=8, person=b"passage").copy
        for span in (request.spans[1], request.spans[-1])
    )
    last_shared = request.num_shared * size - _PASSAGE_TOKENS
    passages = {}
    for found in _PASSAGE_START.finditer(low_bytes):
        start = first + found.start()
        state = shared() if start <= last_shared else own()
        state.update(packed[start * TOKEN_BYTES : (start + _PASSAGE_TOKENS) * TOKEN_BYTES])
        passages[state.digest()] = start // size
    num_moved = 0
    for digest, depth in passages.items():
        block_hash = request.hashes[depth]
        # The first missed block may start with the end of the shared prefix, which has not moved.
        num_moved += depth > num_reused and memory.passages.get(digest, block_hash) != block_hash
        _remember(memory.passages, digest, block_hash, _MAX_PASSAGES)
    return num_moved


def _remember(table: OrderedDict[Any, Any], key: object, value: object, limit: int) -> None:
    """Sets a key in an LRU table of at most `limit` keys."""
    table[key] = value
    table.move_to_end(key)
    if len(table) > limit:
        table.popitem(last=False)
