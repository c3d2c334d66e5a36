"""Puts the gateway's parts together, and keeps them in step with the tenants file."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator

import structlog

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.settings import GatewaySettings
from prefixgate.internal.config.tenants import Tenants, TenantsFile
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.rpc.channels import Dialer
from prefixgate.internal.runtime.serving import Detached, background
from prefixgate_gateway import operations, shape
from prefixgate_gateway.access import Access
from prefixgate_gateway.admission import Admission
from prefixgate_gateway.dispatch import Dispatcher
from prefixgate_gateway.fleet import Fleet
from prefixgate_gateway.generation import Generation
from prefixgate_gateway.metrics import GatewayMetrics
from prefixgate_gateway.prompts import Prompts
from prefixgate_gateway.router import Router
from prefixgate_gateway.served_model import ServedModel, ServedModels
from prefixgate_gateway.threads import Threads
from prefixgate_gateway.tokenizer import Tokenizer
from prefixgate_gateway.validation import MAX_SCOPE_CHARS

_HOUSEKEEPING_SECONDS = 10

log = structlog.get_logger()


class Gateway:
    def __init__(self, settings: GatewaySettings, file: TenantsFile, tokenizer: Tokenizer) -> None:
        self.settings = settings
        name = settings.model_name or settings.model
        self.access = Access(file.current)
        self.metrics = metrics = GatewayMetrics(name, settings.max_tenant_labels)
        self.admission = Admission(self.access, metrics, settings.max_cache_calls)
        self.serving_changed = asyncio.Event()
        self._id = secrets.token_hex(8)
        self._dialer = Dialer(settings, settings.client_tls_cert, settings.client_tls_key)
        timeout = settings.index_timeout_seconds
        self._router = Router(self._dialer, settings.block_size, timeout, metrics)
        self.models = ServedModels([self._served_model(name, tokenizer)])
        self.fleets = fleets = [model.fleet for model in self.models]
        self.threads = Threads()
        self.generation = Generation(self.models, metrics, self.threads)
        self._file = file
        self._tenants = file.current
        self._purges = Detached()

        _declare(self._public_tokens(file.current))
        metrics.workers.labels("serving").set_function(lambda: self.num_serving)
        metrics.workers.labels("not_serving").set_function(
            lambda: sum(len(fleet.workers) for fleet in fleets) - self.num_serving
        )
        self._open_series()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with background(
                self._router.run(self.settings.cache_addresses),
                *(fleet.run(self.settings.worker_addresses) for fleet in self.fleets),
                self._follow_tenants(),
                self._keep_house(),
            ):
                yield
        finally:
            await self._purges.close()
            self.threads.close()

    @property
    def num_serving(self) -> int:
        return sum(len(fleet.serving) for fleet in self.fleets)

    @property
    def max_values(self) -> int:
        """For any model, since a body is counted before its model can be read."""
        return max(shape.max_values(fleet.context_tokens) for fleet in self.fleets)

    async def purge(self, tenant: str, cache_scope: str) -> int:
        if len(cache_scope) > MAX_SCOPE_CHARS:
            return 0  # No request can have used it.
        for model in self.models:
            model.prompts.memo.forget(tenant)
        jobs = [job for job in self.admission.jobs if job.tenant == tenant]
        for job in jobs:
            job.purge(cache_scope)
        in_flight = [job.lease_id for job in jobs if job.purged and job.lease_id]
        num_tokens = await operations.purge(self.fleets, tenant, cache_scope, in_flight)
        log.info("purged", tenant=tenant, whole=not cache_scope, tokens=num_tokens)
        return num_tokens

    def _served_model(self, name: str, tokenizer: Tokenizer) -> ServedModel:
        size = self.settings.block_size
        prompts = Prompts(tokenizer, self.settings.secret, name, size)
        fleet = Fleet(self._id, self._dialer, size, tokenizer.fingerprint, self.serving_changed.set)
        dispatcher = Dispatcher(fleet, self._router, size, self.metrics)
        return ServedModel(name, tokenizer, prompts, fleet, dispatcher)

    def _public_tokens(self, tenants: Tenants) -> dict[Fleet, list[bytes]]:
        prefixes = tenants.public_prefixes
        return {
            m.fleet: [*filter(None, m.prompts.public_tokens(prefixes).values())]
            for m in self.models
        }

    async def _follow_tenants(self) -> None:
        async for edit in self._file.edits():
            try:
                if isinstance(edit, ConfigError):
                    raise edit
                await self._apply(edit)
            except ConfigError as error:
                self.metrics.tenants_file_rejected.set(1)
                log.error("tenants file rejected", error=str(error))
            else:
                self.metrics.tenants_file_rejected.set(0)
                log.info("tenants file loaded", tenants=len(edit.tenants))

    async def _apply(self, tenants: Tenants) -> None:
        public = await asyncio.to_thread(self._public_tokens, tenants)
        removed = self._tenants.tenants.keys() - tenants.tenants.keys()
        self._tenants = tenants
        self.access.set(tenants)
        _declare(public)
        self._open_series()
        self._purges.start(self._purge_removed(removed))

    async def _purge_removed(self, tenants: set[str]) -> None:
        for tenant in tenants:
            try:
                await self.purge(tenant, "")
            except Refusal as refusal:  # Each worker also purges when it reads the file itself.
                log.warning("purge incomplete", tenant=tenant, error=refusal.message)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(_HOUSEKEEPING_SECONDS)
            for model in self.models:
                model.prompts.memo.expire()
            # Some chat templates put today's date before the system message.
            tenants = self._tenants
            public = await asyncio.to_thread(self._public_tokens, tenants)
            if tenants is self._tenants:
                _declare(public)

    def _open_series(self) -> None:
        """If every tenant can have a label, none waits for its first request to get one."""
        if len(self._tenants.tenants) <= self.settings.max_tenant_labels:
            for tenant in self._tenants.tenants:
                self.metrics.of(tenant)


def _declare(public: dict[Fleet, list[bytes]]) -> None:
    for fleet, prefixes in public.items():
        fleet.declare_public(prefixes)
