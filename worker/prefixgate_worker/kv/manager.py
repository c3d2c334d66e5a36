"""A request's chain of blocks: finding it in the pool, taking it, listing it and letting it go."""

from prefixgate_worker.index_sync.outbox import Outbox
from prefixgate_worker.kv.blocks import PUBLIC, Block, BlockPool
from prefixgate_worker.request import Request


class Chains:
    """Changes the pool, and tells the index."""

    def __init__(self, pool: BlockPool, outbox: Outbox) -> None:
        self._pool = pool
        self._outbox = outbox

    def match(self, request: Request) -> list[Block]:
        """Returns the longest listed prefix that it may reuse. Retain it before any await."""
        public, own = self._pool.listed(PUBLIC), self._pool.listed(request.tenant)
        num_public = request.num_public
        prefix = []
        for depth, block_hash in enumerate(request.hashes[: request.num_reusable]):
            block = (public if depth < num_public else own).get(block_hash)
            if block is None:
                break
            prefix.append(block)
        return prefix

    def adopt_plan(self, request: Request) -> None:
        """Keeps the plan's lease alive while the request waits."""
        depth = request.num_public + request.spec.plan.num_blocks
        if request.num_public < depth <= len(request.hashes):
            self._outbox.adopt(request.tenant, request.spec.lease_id, request.hashes[depth - 1])

    def lease(self, request: Request, depth: int) -> None:
        """Moves the request's lease to the last of its first `depth` blocks."""
        if depth > request.num_public:
            self._outbox.hold(request.tenant, request.spec.lease_id, request.hashes[depth - 1])

    def take(self, request: Request, prefix: list[Block]) -> None:
        """Starts the request's table with `prefix`."""
        self._pool.retain(prefix)
        request.blocks = prefix
        request.table = [block.id for block in prefix]
        request.num_computed = len(prefix) * request.block_size
        request.num_published = len(prefix)
        self.lease(request, len(prefix))

    def grow(self, request: Request) -> bool:
        """Gives the request blocks for all its tokens, if that many are free."""
        missing = request.num_blocks_needed - len(request.blocks)
        if missing > self._pool.num_free:
            return False
        blocks = self._pool.allocate(request.tenant, request.spec.scope_id, missing)
        request.blocks += blocks
        request.table += [block.id for block in blocks]
        return True

    def publish(self, request: Request) -> None:
        """Lists the request's written, full blocks, first relisting any that were dropped."""
        hashes, first = request.hashes, request.num_public
        end = min(request.num_computed // request.block_size, len(hashes))
        listed = self._pool.listed(request.tenant)
        start = max(first, request.num_published)
        while start > first and hashes[start - 1] not in listed:
            start -= 1
        new = []
        for depth in range(start, end):
            if hashes[depth] not in listed:  # A duplicate stays private to its request.
                parent = listed[hashes[depth - 1]] if depth > first else None
                self._pool.enlist(request.blocks[depth], hashes[depth], parent)
                new.append(request.blocks[depth])
        request.num_published = end
        if new:
            request.has_listed = True
            self._outbox.publish(request.tenant, new)
        if start < end:
            self.lease(request, end)

    def let_go(self, request: Request) -> None:
        """Releases the request's blocks and its lease. What it listed stays cached."""
        self._pool.release(request.blocks)
        request.blocks, request.table = [], []
        request.num_computed = request.num_published = 0
        self._outbox.release(request.tenant, request.spec.lease_id)
