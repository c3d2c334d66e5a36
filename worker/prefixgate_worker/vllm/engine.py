"""Takes each request through its grammar's trial, admission and vLLM, in a task of its own."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import NamedTuple

import structlog
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from prefixgate.internal.cache.hashing import purge_covers
from prefixgate.internal.config.quotas import QuotaChanges
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.runtime.telemetry import by_label
from prefixgate.internal.settings.worker import WorkerSettings
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate.v1.gateway_pb2 import CacheStatus
from prefixgate_worker import serving
from prefixgate_worker.grammars.grammars import Grammars
from prefixgate_worker.request import Request, State
from prefixgate_worker.vllm import completion
from prefixgate_worker.vllm.client import Unavailable
from prefixgate_worker.vllm.stock.relay import Relay

CAPABILITIES = [
    pb.CAPABILITY_FORGET,
    pb.CAPABILITY_CONTINUE,
    pb.CAPABILITY_PENALTIES,
    pb.CAPABILITY_TOP_LOGPROBS,
]
_SWEEP_SECONDS = 0.25

log = structlog.get_logger()


class _Unheld(NamedTuple):
    state: "pb.PublicState.ValueType" = pb.PUBLIC_STATE_REFUSED


class VllmEngine:
    def __init__(
        self, relay: Relay, grammars: Grammars, vocab_size: int, settings: WorkerSettings
    ) -> None:
        self.relay = relay
        self.cache, self.stats = relay.mirror, relay.stats
        self.block_size = relay.server.block_size
        self.problem = ""
        self.described = pb.WatchResponse()  # These three are set each time that vLLM is found.
        self.follows_grammars = False
        self.eos_ids: frozenset[int] = frozenset()
        self.suspects = asyncio.Event()  # A request has found vLLM unavailable.
        self._grammars = grammars
        self._vocab_size = vocab_size
        self._max_waiting = settings.max_waiting_requests
        self._tasks: dict[str, dict[Request, asyncio.Task[None]]] = {}  # by tenant

    def status(self) -> pb.WatchResponse:
        status = pb.WatchResponse()
        status.CopyFrom(self.described)
        return status

    def capabilities(self) -> list["pb.Capability.ValueType"]:
        return [*CAPABILITIES, pb.CAPABILITY_GRAMMARS] if self.follows_grammars else CAPABILITIES

    def requests(self) -> list[Request]:
        return [request for tasks in self._tasks.values() for request in tasks]

    def submit(self, request: Request) -> None:
        self.cache.lease(request)
        serving.check(request, self.relay.server.context_tokens, self._vocab_size)
        completion.check(request, self.eos_ids)
        own = self._tasks.get(request.tenant, {})
        if sum(each.state is not State.RUNNING for each in own) >= self._max_waiting:
            raise serving.queue_is_full(self._max_waiting)
        own[request] = asyncio.create_task(self._run(request))
        self._tasks[request.tenant] = own

    def end(self, request: Request, refusal: Refusal | None = None) -> None:
        if request.done:
            return
        own = self._tasks.get(request.tenant, {})
        if task := own.pop(request, None):
            task.cancel()
            if not own:
                del self._tasks[request.tenant]
        self.relay.end(request)
        request.state, request.refusal = State.DONE, refusal
        request.changed.set()

    def resume(self, request: Request) -> None:
        self.relay.resume(request)

    async def purge(self, tenant: str, scope_id: bytes) -> int:
        for request in [*self._tasks.get(tenant, ())]:
            if purge_covers(scope_id, request.scope_id):
                self.end(request, refusals.purged())
        self._grammars.purge(tenant, scope_id)
        num_blocks = self.relay.purge(tenant, scope_id)
        log.info("purged", tenant=tenant, blocks=num_blocks)
        return num_blocks

    async def update_tenants(self, changes: QuotaChanges) -> None:
        weights = self.relay.weights
        weights |= {tenant: quota.weight for tenant, quota in changes.items() if quota}
        self.stats.add_tenants(weights)
        for tenant in (tenant for tenant, quota in changes.items() if not quota):
            weights.pop(tenant, None)
            await self.purge(tenant, b"")
            self._grammars.forget(tenant)
            self.stats.tenant_removed(tenant)

    @contextlib.asynccontextmanager
    async def holding(self, watch: pb.WatchRequest) -> AsyncIterator[_Unheld]:
        """One salt covers a whole prompt, so no part of it can be shared."""
        yield _Unheld()

    def is_saving(self) -> bool:
        return False

    def occupancy(self) -> serving.Occupancy:
        pool, num_running = self.cache.pool, self.relay.admission.num_running
        num_used = sum(holding.num_referenced for holding in pool.holdings.values())
        num_waiting = len(self.requests()) - num_running
        return serving.Occupancy(pool.num_blocks, pool.num_free, num_used, num_running, num_waiting)

    def cache_status(self, tenant: str) -> CacheStatus:
        return CacheStatus(
            tenant=tenant,
            held_tokens=len(self.cache.pool.cached(tenant)) * self.block_size,
            prompt_tokens=self.stats.prompt_tokens[tenant],
            cached_tokens=self.stats.cached_tokens[tenant],
        )

    def num_leaked(self) -> int:
        in_tables = (block for request in self.requests() for block in request.blocks)
        return self.cache.pool.count_leaked(in_tables)

    def metrics(self) -> Iterator[Metric]:
        yield by_label(
            CounterMetricFamily(
                "prefixgate_worker_vllm_resets",
                "Times that the worker forgot vLLM's blocks: `gap`, `cleared` or `away`.",
                labels=["cause"],
            ),
            self.relay.tracker.resets,
        )
        yield GaugeMetricFamily(
            "prefixgate_worker_vllm_budget_tokens",
            "Uncomputed prompt tokens at which requests stop going into vLLM.",
            self.relay.admission.budget,
        )

    async def sweep_periodically(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_SECONDS)
            self.relay.note_drops()
            self._grammars.cache.expire(lambda tenant: math.inf)

    async def _run(self, request: Request) -> None:
        refusal = None
        try:
            if request.sampling.grammar:
                await self._try_grammar(request)
            await self.relay.run(request)
        except Refusal as error:
            refusal = error
        except Unavailable as error:
            self.suspects.set()
            refusal = Refusal(Kind.UNAVAILABLE, f"vLLM failed: {error}")
        except Exception as error:  # Its message could quote the answer.
            fields = {"request_id": request.spec.request_id, "tenant": request.tenant}
            log.error("vLLM's answer was not understood", error=type(error).__name__, **fields)
            refusal = refusals.model_failed()
        self.end(request, refusal)

    async def _try_grammar(self, request: Request) -> None:
        """One that overflowed llguidance's stack would end vLLM, for every tenant."""
        try:
            await self._grammars.vet(request.spec, partial(self.stats.compiled, request.tenant))
        except Exception as error:
            raise serving.grammar_refusal(request, error) from None
