"""What the worker's API asks of an engine, be it our own or vLLM, and what both refuse alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple, Protocol

import numpy as np
import structlog
from prometheus_client import Metric

from prefixgate.internal.config.quotas import QuotaChanges
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.v1.gateway_pb2 import CacheStatus
from prefixgate_worker.grammars.matchers import GrammarError
from prefixgate_worker.kv.indexed_cache import IndexedCache
from prefixgate_worker.policy.pins import OverLimit
from prefixgate_worker.request import Request
from prefixgate_worker.stats import Stats

log = structlog.get_logger()


class Occupancy(NamedTuple):
    total_blocks: int
    free_blocks: int
    blocks_in_use: int
    running_requests: int
    waiting_requests: int


class HeldPrefixes(Protocol):
    @property
    def state(self) -> "pb.PublicState.ValueType": ...


class ServingEngine(Protocol):
    """An engine, as the worker's API uses it. The calls that only report change nothing."""

    @property
    def cache(self) -> IndexedCache:
        """The blocks that the index should know of."""

    @property
    def stats(self) -> Stats: ...

    @property
    def block_size(self) -> int: ...

    @property
    def problem(self) -> str:
        """Why the engine takes no requests now. Empty when it takes them."""

    def status(self) -> pb.WatchResponse:
        """Returns the fields that describe the engine: its limits, fingerprints and store."""

    def capabilities(self) -> list["pb.Capability.ValueType"]: ...

    def requests(self) -> list[Request]: ...

    def submit(self, request: Request) -> None:
        """Queues a request, or raises Refusal. In both cases the caller must call `end` later."""

    def end(self, request: Request, refusal: Refusal | None = None) -> None:
        """Removes a request in any state. Safe to call twice."""

    def resume(self, request: Request) -> None:
        """Lets a paused answer go on, after its `allowed_tokens` were raised."""

    async def purge(self, tenant: str, scope_id: bytes) -> int:
        """Erases a scope, and returns how many blocks were cached. May raise Refusal.

        An empty `scope_id` means all of the tenant's scopes.
        """

    async def update_tenants(self, changes: QuotaChanges) -> None:
        """Applies new quotas, and purges the tenants that are gone."""

    def holding(self, watch: pb.WatchRequest) -> AbstractAsyncContextManager[HeldPrefixes]:
        """Holds a gateway's public prefixes inside an `async with` statement, if the engine can."""

    def is_saving(self) -> bool:
        """Returns whether a stop would lose writes to the store."""

    async def refresh(self, tenants: Sequence[str], *, counts_leaks: bool = False) -> None:
        """Brings `occupancy` and these tenants' `cache_status` up to date, and `num_leaked` too."""

    def occupancy(self) -> Occupancy: ...

    def cache_status(self, tenant: str) -> CacheStatus: ...

    def held_tokens(self) -> dict[str, int]:
        """Returns the tokens in tenants' blocks, by the tenants' labels."""

    def num_leaked(self) -> int:
        """Counts the blocks that are not free, not cached and in no block table. It should be 0."""

    def metrics(self) -> Iterator[Metric]:
        """Yields the metrics that `occupancy` and `stats` do not cover."""


def check(request: Request, context_tokens: int, vocab_size: int) -> None:
    """Raises Refusal for what the model could not take."""
    if not request.num_input or request.num_input + request.spec.max_tokens > context_tokens:
        problem = f"and the input must be 1 to {context_tokens} tokens in all"
        raise Refusal(Kind.INVALID, problem, field=("max_tokens",))
    if np.frombuffer(request.tokens, np.uint32).max() >= vocab_size:
        raise Refusal(Kind.INVALID, f"must be below {vocab_size}", field=("token_ids",))
    if max(request.sampling.logit_bias, default=0) >= vocab_size:
        raise Refusal(Kind.INVALID, f"must name tokens below {vocab_size}", field=("logit_bias",))


def check_is_text(request: Request, refused_ids: Sequence[int]) -> None:
    """Raises Refusal if the input has one of `refused_ids`."""
    if refused_ids and (found := np.intersect1d(request.tokens, refused_ids)).size:
        raise Refusal(
            Kind.INVALID,
            f"the input has the token {found[0]}, which stands for padding, an image or a sound; "
            "this model is served for text only",
        )


def queue_is_full(max_waiting: int) -> Refusal:
    message = f"the queue is full: {max_waiting} of this tenant's requests are waiting"
    return Refusal(Kind.WORKER_FULL, message, retry_seconds=1)


def pin_refusal(over: OverLimit, tokens_in: Callable[[int], int]) -> Refusal:
    if over.unit == "blocks":
        wanted, share = tokens_in(over.wanted), tokens_in(over.allowed)
        problem = f"pins would hold {wanted} tokens, over the share of {share}"
    else:
        problem = f"a tenant can have {over.allowed} pins on a worker"
    return Refusal(
        Kind.WORKER_FULL, f": {problem}", field=("pin_seconds",), retry_seconds=over.retry_seconds
    )


def grammar_refusal(request: Request, error: BaseException) -> Refusal:
    """Returns the refusal for an error in compiling the request's grammar or in making a mask."""
    if isinstance(error, GrammarError):
        return Refusal(Kind.INVALID, str(error))
    # Only the system's own errors are sure not to quote the schema.
    said = str(error) if isinstance(error, OSError) else type(error).__name__
    log.error("a grammar failed", **request.log_fields, error=said)
    return refusals.model_failed()
