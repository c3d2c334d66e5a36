"""Short ways to talk to an Index about one tenant's blocks in one pool."""

import secrets

from prefixgate.internal.cache.hashing import DIGEST_MODULUS, chain, digest_term, pack_tokens
from prefixgate.internal.v1 import cache_pb2 as pb

FOREVER = float("inf")


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


def hashes(*token_ids):
    """A chain with one token to a block."""
    return chain(b"key", pack_tokens(token_ids), 1)


def digest(entries, unresumable=()):
    terms = (digest_term(each, block, each not in unresumable) for each, block in entries.items())
    return sum(terms) % DIGEST_MODULUS


def publishes(chain, first_block=0, idle_seconds=0, resumable=True):
    parents = [b"", *chain]
    return [
        pb.Change(
            publish=pb.Entry(
                hash=each,
                parent=parents[n],
                block=first_block + n,
                idle_seconds=idle_seconds,
                unresumable=not resumable,
            )
        )
        for n, each in enumerate(chain)
    ]


def mark(block_hash, resumable):
    return pb.Change(mark=pb.Entry(hash=block_hash, unresumable=not resumable))


def hold(lease_id, block_hash):
    return pb.Change(hold=pb.Lease(lease_id=lease_id, hash=block_hash))


def release(lease_id):
    return pb.Change(release=lease_id)


def acquire_request(tenant, chain, lease_id, pool_ids):
    return pb.AcquireRequest(
        tenant=tenant,
        lease_id=lease_id,
        hashes=b"".join(chain),
        candidates=[pb.Candidate(pool_id=each) for each in pool_ids],
    )


class Pool:
    def __init__(self, index, tenant="a", pool_id=None):
        self.index = index
        self.tenant = tenant
        self.id = pool_id or secrets.token_hex(8)

    async def apply(self, *changes):
        return await self.index.apply(self.tenant, self.id, changes)

    async def publish(self, chain, first_block=0, idle_seconds=0):
        return await self.apply(*publishes(chain, first_block, idle_seconds))

    async def acquire(self, chain, lease_id=b"lease"):
        """Returns the length of the match, and its deepest block."""
        request = acquire_request(self.tenant, chain, lease_id, [self.id])
        plan = (await self.index.acquire(request)).plan
        return plan.num_blocks, plan.last_block

    async def evict(self, num_blocks=512, not_after=FOREVER):
        """Returns the blocks evicted, in order."""
        evicted, _ = await self.index.evict(self.tenant, self.id, num_blocks, not_after)
        return [entry.block for entry in evicted]

    async def entries(self):
        pages = self.index.inspect(self.tenant, self.id)
        return {entry.hash: entry.block async for page in pages for entry in page.entries}

    async def leases(self):
        pages = self.index.inspect(self.tenant, self.id)
        return {lease_id async for page in pages for lease_id in page.lease_ids}
