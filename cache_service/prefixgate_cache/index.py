"""The index in Redis. Each method is one atomic script on one tenant's shard; see lua/."""

import asyncio
import struct
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any, NamedTuple

from prefixgate.internal.cache.hashing import UNRESUMABLE
from prefixgate.internal.v1 import cache_pb2 as pb
from prefixgate.internal.v1 import limits_pb2
from prefixgate_cache import limits
from prefixgate_cache.scripts import IndexFull, Script, ScriptRunner

# In every key. Raise it with any change to the keys or their content: the workers fill the new
# keys, and the old ones expire.
FORMAT_VERSION = 3
POOL_TTL_SECONDS = 60
MAX_EVICTED_PER_SCRIPT = 512

# tree.lua calls the third `refs`.
_TREE_KEYS = ("entries", "leaves", "pins", "leases", "expiry")
_SIZES = struct.Struct("<5I")
_PUBLISH = struct.Struct("<cId16s")
_RANK = struct.Struct("<cd16s")
_EVICTED = struct.Struct("<16sI")


class Tree(NamedTuple):
    """One tenant's entries in one pool, after a script."""

    num_entries: int
    digest: int
    oldest_leaf: float | None
    num_leases: int

    @classmethod
    def parse(cls, reply: Sequence[Any]) -> "Tree":
        num_entries, digest, oldest, num_leases = reply
        return cls(num_entries, digest, float(oldest) if oldest else None, num_leases)


class CrampedTree(Tree):
    """A tree in a full Redis, to which no block could be added."""


_ACQUIRE, _APPLY = Script("tree", "limits", "acquire"), Script("tree", "apply")
_REPORT = Script("limits", "report")
_APPLY_IF_FULL = Script("tree", "apply", even_if_full=True)
_EVICT = Script("tree", "evict", even_if_full=True)


def key_prefix(tenant: str) -> str:
    """The braces put all of a tenant's keys on one Cluster shard."""
    return f"prefixgate:{FORMAT_VERSION}:{{{tenant}}}:"


def tree_keys(tenant: str, pool_id: str, names: Sequence[str] = _TREE_KEYS) -> list[str]:
    prefix = key_prefix(tenant)
    return [f"{prefix}{pool_id}:{name}" for name in names]


class Index:
    def __init__(
        self,
        url: str,
        *,
        lease_seconds: float = 10,
        max_connections: int = 32,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.clock = clock
        self._scripts = ScriptRunner(url, max_connections)
        self._lease_seconds = lease_seconds

    async def acquire(self, request: pb.AcquireRequest, store_id: str = "") -> pb.AcquireResponse:
        """Returns each candidate's match and the store's, and leases the deepest candidate's.

        If the request has a claim that its limits refuse, the result has only the verdict.
        """
        candidates, chains = request.candidates, request.run_chains if store_id else ()
        trees = [each.pool_id for each in candidates] + [store_id] * bool(chains)
        reply, claim = pb.AcquireResponse(), b""
        if not trees:
            return reply
        keys = [key for tree in trees for key in tree_keys(request.tenant, tree)]
        if request.HasField("claim"):
            keys += limits.limit_keys(key_prefix(request.tenant), request.claim.limits)
            claim = limits.pack_claim(request.claim)
        lease = request.lease_id, self.clock() + self._lease_seconds
        gaps, run_gaps = request.gaps, request.run_gaps
        sizes = _SIZES.pack(
            len(candidates), gaps.count, gaps.stride, run_gaps.count, run_gaps.stride
        )
        if request.needs_snapshots:
            sizes += bytes(request.needs_snapshots)
        answer = await self.run(_ACQUIRE, keys, *lease, request.hashes, sizes, claim, *chains)
        if not answer:
            return pb.AcquireResponse(needs_whole_chains=True)
        verdict, packed = answer
        if verdict:
            limits.unpack_verdict(verdict, reply.verdict)
        if packed:
            leased, *numbers = struct.unpack(f"<{len(packed) // 4}I", packed)
            for at in range(0, 2 * len(candidates), 2):
                reply.plans.add(num_blocks=numbers[at], last_block=numbers[at + 1])
            if chains:
                reply.stored_runs[:] = numbers[2 * len(candidates) :: 2]
                reply.resumable_runs[:] = numbers[2 * len(candidates) + 1 :: 2]
            if leased:
                reply.pool_id = trees[leased - 1]
                reply.plan.CopyFrom(reply.plans[leased - 1])
        return reply

    def report(self, report: limits_pb2.Report) -> asyncio.Future[int]:
        """Queues a report. Returns the future milliseconds until its wanted tokens have room."""
        keys, now = limits.limit_keys(key_prefix(report.limits.tenant), report.limits), self.clock()
        return self._scripts.run(_REPORT, keys, now, *limits.pack_report(report, now))

    async def apply(
        self, tenant: str, pool_id: str, changes: Sequence[pb.Change], quiet_seconds: int = 0
    ) -> Tree:
        """Applies the changes in order, ends expired leases, and keeps the tree's keys alive.

        They outlive, with a margin, the `quiet_seconds` that may pass until the next call.

        A full Redis takes all but the publishes. It takes holds because eviction goes on, and a
        worker has only one for each request and pin.
        """
        now = self.clock()
        packed = [_pack(change, now) for change in changes]
        keys, deadline = tree_keys(tenant, pool_id), now + self._lease_seconds
        head = (deadline, 2 * quiet_seconds * 1000)
        try:
            return Tree.parse(await self.run(_APPLY, keys, *head, *packed))
        except IndexFull:
            rest = [_pack(change, now) for change in changes if not change.HasField("publish")]
            return CrampedTree.parse(await self.run(_APPLY_IF_FULL, keys, *head, *rest))

    async def evict(
        self, tenant: str, pool_id: str, num_blocks: int, not_after: float
    ) -> tuple[list[pb.Entry], Tree]:
        """Removes unleased leaves, least recently used first. It may take fewer than asked."""
        limit = min(num_blocks, MAX_EVICTED_PER_SCRIPT)
        tree, packed = await self.run(_EVICT, tree_keys(tenant, pool_id), limit, not_after)
        evicted = [_entry(hash, number) for hash, number in _EVICTED.iter_unpack(packed)]
        return evicted, Tree.parse(tree)

    async def inspect(self, tenant: str, pool_id: str) -> AsyncIterator[pb.InspectResponse]:
        """Yields the live leases, then the entries in pages. It is not a snapshot."""
        *_, expiry = tree_keys(tenant, pool_id)
        async with self._scripts.connection() as redis:
            lease_ids = await redis.zrangebyscore(expiry, self.clock(), "+inf")
        yield pb.InspectResponse(lease_ids=lease_ids)
        async for page in self.scan(tenant, pool_id):
            yield pb.InspectResponse(
                entries=[
                    _entry(hash, int.from_bytes(packed[:4], "little"))
                    for hash, packed in page.items()
                ]
            )

    async def scan(self, tenant: str, pool_id: str) -> AsyncIterator[dict[bytes, bytes]]:
        """Yields a tree's packed entries by hash, in pages."""
        entries, cursor = tree_keys(tenant, pool_id)[0], None
        while cursor != 0:
            async with self._scripts.connection() as redis:
                cursor, page = await redis.hscan(entries, cursor or 0, count=1000)
            page.pop(b"digest", None)
            yield page

    async def close(self) -> None:
        await self._scripts.close()

    def run(self, script: Script, keys: list[str], *args: object) -> asyncio.Future[Any]:
        """Queues a script, whose first arguments are the time and the life of its keys."""
        return self._scripts.run(script, keys, self.clock(), POOL_TTL_SECONDS * 1000, *args)


def _entry(block_hash: bytes, number: int) -> pb.Entry:
    """Splits the number that the index keeps for a block into its id and its flag."""
    return pb.Entry(hash=block_hash, block=number % UNRESUMABLE, unresumable=number >= UNRESUMABLE)


def _pack(change: pb.Change, now: float) -> bytes:
    match change.WhichOneof("kind"):
        case "publish":
            entry = change.publish
            used = now - entry.idle_seconds
            number = entry.block + UNRESUMABLE * entry.unresumable
            return _PUBLISH.pack(b"P", number, used, entry.hash) + entry.parent
        case "mark":
            return b"M" + bytes([change.mark.unresumable]) + change.mark.hash
        case "rank":
            return _RANK.pack(b"U", now - change.rank.idle_seconds, change.rank.hash)
        case "drop":
            return b"D" + change.drop
        case "hold":
            return b"H" + change.hold.hash + change.hold.lease_id
        case "release":
            return b"R" + change.release
        case "reset":
            return b"X"
    raise ValueError("a change of an unknown kind")
