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
from prefixgate_gateway.threads import Threads
from prefixgate_gateway.tokenizer import Tokenizer
from prefixgate_gateway.validation import MAX_SCOPE_CHARS

_HOUSEKEEPING_SECONDS = 10

log = structlog.get_logger()


class Gateway:
    def __init__(self, settings: GatewaySettings, file: TenantsFile, tokenizer: Tokenizer) -> None:
        self.settings = settings
        self.model = model = settings.model_name or settings.model
        self.access = Access(file.current)
        self.metrics = metrics = GatewayMetrics(model, settings.max_tenant_labels)
        self.admission = Admission(self.access, metrics, settings.max_cache_calls)
        size = settings.block_size
        dialer = Dialer(settings, settings.client_tls_cert, settings.client_tls_key)
        self.fleet = fleet = Fleet(secrets.token_hex(8), dialer, size, tokenizer.fingerprint)
        self._router = Router(dialer, size, settings.index_timeout_seconds, metrics)
        self._prompts = Prompts(tokenizer, settings.secret, model, size)
        self.threads = Threads()
        dispatcher = Dispatcher(fleet, self._router, size, metrics)
        self.generation = Generation(model, self._prompts, fleet, dispatcher, metrics, self.threads)
        self._file = file
        self._tenants = file.current
        self._purges = Detached()

        fleet.declare_public(self._prompts.public_tokens(file.current.public_prefixes))
        metrics.workers.labels("serving").set_function(lambda: len(fleet.serving))
        metrics.workers.labels("not_serving").set_function(
            lambda: len(fleet.workers) - len(fleet.serving)
        )
        self._open_series()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with background(
                self._router.run(self.settings.cache_addresses),
                self.fleet.run(self.settings.worker_addresses),
                self._follow_tenants(),
                self._keep_house(),
            ):
                yield
        finally:
            await self._purges.close()
            self.threads.close()

    @property
    def max_values(self) -> int:
        return shape.max_values(self.fleet.context_tokens)

    async def purge(self, tenant: str, cache_scope: str) -> int:
        if len(cache_scope) > MAX_SCOPE_CHARS:
            return 0  # No request can have used it.
        self._prompts.memo.forget(tenant)
        jobs = [job for job in self.admission.jobs if job.tenant == tenant]
        for job in jobs:
            job.purge(cache_scope)
        in_flight = [job.lease_id for job in jobs if job.purged and job.lease_id]
        num_tokens = await operations.purge(self.fleet, tenant, cache_scope, in_flight)
        log.info("purged", tenant=tenant, whole=not cache_scope, tokens=num_tokens)
        return num_tokens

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
        public = await asyncio.to_thread(self._prompts.public_tokens, tenants.public_prefixes)
        removed = self._tenants.tenants.keys() - tenants.tenants.keys()
        self._tenants = tenants
        self.access.set(tenants)
        self.fleet.declare_public(public)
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
            self._prompts.memo.expire()
            # Some chat templates put today's date before the system message.
            tenants = self._tenants
            public = await asyncio.to_thread(self._prompts.public_tokens, tenants.public_prefixes)
            if tenants is self._tenants:
                self.fleet.declare_public(public)

    def _open_series(self) -> None:
        """If every tenant can have a label, none waits for its first request to get one."""
        if len(self._tenants.tenants) <= self.settings.max_tenant_labels:
            for tenant in self._tenants.tenants:
                self.metrics.of(tenant)
