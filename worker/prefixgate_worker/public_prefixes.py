"""Computes and pins the prefixes that gateways declare public, before any tenant uses them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Sequence

import structlog

from prefixgate.internal.cache.hashing import PUBLIC, PUBLIC_KEY, TOKEN_BYTES
from prefixgate.internal.cache.runs import run_blocks
from prefixgate.internal.rpc.refusals import Refusal
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_worker.request import Request
from prefixgate_worker.runner import NO_STATE, StateShape
from prefixgate_worker.serving import ServingEngine

# A prefix's pin is renewed for as long as the prefix is declared. The pin is long enough to outlast
# a gateway's restart. It also keeps an old prefix while the one that replaces it is computed.
_PIN_SECONDS = 60
_RENEW_SECONDS = 10
_POLL_SECONDS = 0.1

log = structlog.get_logger()


@contextlib.asynccontextmanager
async def holding(
    engine: ServingEngine, watch: pb.WatchRequest, shape: StateShape = NO_STATE
) -> AsyncIterator["PublicPrefixes"]:
    """Keeps a gateway's public prefixes pinned inside an `async with` statement."""
    public = PublicPrefixes(engine, watch.public_prefixes, watch.public_sealing_key, shape)
    async with background(public.hold()):
        yield public


class PublicPrefixes:
    """The public prefixes that one gateway has declared."""

    def __init__(
        self,
        engine: ServingEngine,
        prefixes: Sequence[bytes],
        sealing_key: bytes,
        shape: StateShape,
    ) -> None:
        self.state = pb.PUBLIC_STATE_UNSPECIFIED if prefixes else pb.PUBLIC_STATE_HELD
        self._engine = engine
        self._prefixes = prefixes
        self._sealing_key = sealing_key
        self._shape = shape

    async def hold(self) -> None:
        """Keeps the prefixes pinned and `state` current, until cancelled."""
        engine, renew_at = self._engine, 0.0
        while self._prefixes:
            if engine.problem:  # An engine that comes back has lost its pins.
                self.state, renew_at = pb.PUBLIC_STATE_UNSPECIFIED, 0.0
            elif time.monotonic() >= renew_at:
                problem = await self._pin_all()
                if problem and not engine.problem and self.state != pb.PUBLIC_STATE_REFUSED:
                    log.error("public prefixes refused", error=problem)
                self.state = pb.PUBLIC_STATE_REFUSED if problem else pb.PUBLIC_STATE_HELD
                renew_at = time.monotonic() + _RENEW_SECONDS
            await asyncio.sleep(_POLL_SECONDS)

    async def _pin_all(self) -> str:
        """Computes and pins each prefix. Returns what went wrong, or an empty string."""
        engine = self._engine
        requests = [self._request(prefix) for prefix in self._prefixes]
        needed = len({block_hash for request in requests for block_hash in request.hashes})
        needed += needed * self._shape.window_pages + len(requests) * self._shape.state_pages
        if needed > (num_blocks := engine.cache.pool.num_blocks) // 2:
            return f"they need {needed} blocks, over half of the pool's {num_blocks}"
        try:
            for request in requests:
                engine.submit(request)
            for request in requests:
                await request.ended()
                if request.refusal:
                    raise request.refusal
        except Refusal as refusal:
            return refusal.message
        finally:
            for request in requests:
                engine.end(request)
        return ""

    def _request(self, prefix: bytes) -> Request:
        size = self._engine.block_size
        num_runs = len(prefix) // TOKEN_BYTES // size // run_blocks(size)
        spec = pb.RunRequest(
            tenant=PUBLIC,
            namespace_key=PUBLIC_KEY,
            token_ids=prefix,
            pin_seconds=_PIN_SECONDS,
            # No gateway has asked the index about this prefix, so the store is tried for every run.
            stored_runs=num_runs,
            resumable_runs=num_runs,
        )
        request = Request(spec, size)
        request.sealing_key = self._sealing_key  # Anyone could forge objects under PUBLIC_KEY.
        return request
