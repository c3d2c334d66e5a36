"""The worker's engine for a vLLM without the plug-in."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from prefixgate.internal.config.checkpoint import Checkpoint
from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.per_model import flag_of
from prefixgate.internal.config.quotas import QuotaChanges
from prefixgate.internal.runtime.serving import background
from prefixgate.internal.settings.worker import NEED_THE_PLUGIN, WorkerSettings
from prefixgate.internal.v1 import worker_pb2 as pb
from prefixgate_worker import serving
from prefixgate_worker.grammars.grammars import Grammars
from prefixgate_worker.request import Request
from prefixgate_worker.vllm import survey
from prefixgate_worker.vllm.client import Client
from prefixgate_worker.vllm.engine import VllmEngine
from prefixgate_worker.vllm.stock import events
from prefixgate_worker.vllm.stock.relay import Relay
from prefixgate_worker.vllm.stock.tracking import Following


class _Unheld(NamedTuple):
    state: "pb.PublicState.ValueType" = pb.PUBLIC_STATE_REFUSED


class StockEngine(VllmEngine):
    def __init__(
        self,
        client: Client,
        server: survey.Server,
        checkpoint: Checkpoint,
        grammars: Grammars,
        vocab_size: int,
        settings: WorkerSettings,
    ) -> None:
        """Raises ConfigError for an option that needs the plug-in."""
        for name in NEED_THE_PLUGIN:
            if getattr(settings, name) != WorkerSettings.model_fields[name].default:
                raise ConfigError(
                    f"{flag_of(name)} needs the plug-in, and vLLM at {client.url} does not have "
                    "it; start that server with `prefixgate-vllm serve`"
                )
        super().__init__(server, grammars, vocab_size, settings)
        self.relay = Relay(client, server, settings, self.history)
        self.resets = self.relay.tracker.resets
        self._client = client
        self._checkpoint = checkpoint
        self._endpoint = settings.vllm_events

    async def do_chores(self) -> None:
        if not (self._endpoint and isinstance(tracker := self.relay.tracker, Following)):
            return await super().do_chores()
        with events.subscribe(self._endpoint, self._client.url) as socket:
            async with background(tracker.run(events.read(socket))):
                return await super().do_chores()

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        client, server, tracker = self._client, self.server, self.relay.tracker
        await survey.check_caching(client, server)
        probe = partial(survey.probe, client, server)
        if isinstance(tracker, Following) and not await tracker.tune_in(probe):
            config = f'"enable_kv_cache_events": true, "endpoint": "{self._endpoint}"'
            raise ConfigError(
                f"vLLM at {client.url} sends no events of {server.block_size}-token blocks to this "
                f"worker; start it with --kv-events-config '{{{config}}}', or leave out "
                "--vllm-events"
            )
        self.relay.server = server
        tracker.resumes_anywhere = survey.resumes_anywhere(server, self._checkpoint)
        try:
            yield
        finally:
            tracker.reset("away")

    def resume(self, request: Request) -> None:
        self.relay.resume(request)

    async def update_tenants(self, changes: QuotaChanges) -> None:
        weights = self.relay.weights
        weights |= {tenant: quota.weight for tenant, quota in changes.items() if quota}
        self.stats.add_tenants(weights)
        for tenant in (tenant for tenant, quota in changes.items() if not quota):
            weights.pop(tenant, None)
            await self.purge(tenant, b"")
            self._forget(tenant)

    @contextlib.asynccontextmanager
    async def holding(self, watch: pb.WatchRequest) -> AsyncIterator[_Unheld]:
        """One salt covers a whole prompt, so no part of it can be shared."""
        yield _Unheld()

    def is_saving(self) -> bool:
        return False

    async def refresh(self, tenants: Sequence[str], *, counts_leaks: bool = False) -> None:
        """The mirror is all that the worker can know."""

    def occupancy(self) -> serving.Occupancy:
        pool, num_running = self.cache.pool, self.relay.admission.num_running
        num_used = sum(holding.num_referenced for holding in pool.holdings.values())
        num_waiting = len(self.requests()) - num_running
        return serving.Occupancy(pool.num_blocks, pool.num_free, num_used, num_running, num_waiting)

    def metrics(self) -> Iterator[Metric]:
        yield from super().metrics()
        yield GaugeMetricFamily(
            "prefixgate_worker_vllm_budget_tokens",
            "Uncomputed prompt tokens at which requests stop going into vLLM.",
            self.relay.admission.budget,
        )

    async def _serve(self, request: Request) -> None:
        await self.relay.run(request)

    def _release(self, request: Request) -> None:
        self.relay.end(request)

    async def _erase(self, tenant: str, scope_id: bytes) -> None:
        self.relay.salts.purge(tenant, scope_id)
