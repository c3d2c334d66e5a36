"""Puts the gateway's parts together, and keeps them in step with the tenants file."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Sequence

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
from prefixgate_gateway.answer_reader import Readers
from prefixgate_gateway.dispatch import Dispatcher
from prefixgate_gateway.fleet import Fleet
from prefixgate_gateway.generation import Generation
from prefixgate_gateway.index_client import IndexClient
from prefixgate_gateway.metrics import NO_MODEL, GatewayMetrics
from prefixgate_gateway.prompts import Prompts
from prefixgate_gateway.public_prefixes import PublicPrefixes, checked
from prefixgate_gateway.roster import Roster
from prefixgate_gateway.router import Router
from prefixgate_gateway.served_model import LoadedModel, ServedModel, ServedModels
from prefixgate_gateway.threads import Threads
from prefixgate_gateway.validation import MAX_SCOPE_CHARS

_HOUSEKEEPING_SECONDS = 10

log = structlog.get_logger()


class Gateway:
    def __init__(
        self, settings: GatewaySettings, file: TenantsFile, models: Sequence[LoadedModel]
    ) -> None:
        self.settings = settings
        self.access = Access(file.current)
        presumed = models[0].spec.name if len(models) == 1 else NO_MODEL
        self.metrics = metrics = GatewayMetrics(presumed, settings.max_tenant_labels)
        self.admission = Admission(self.access, metrics, settings.max_cache_calls)
        self.serving_changed = asyncio.Event()
        self._id = secrets.token_hex(8)
        dialer = Dialer(settings, settings.client_tls_cert, settings.client_tls_key)
        self._index = IndexClient(dialer, metrics)
        self._router = Router(self._index, settings.index_timeout_seconds, metrics)
        self.models = ServedModels([self._served_model(model) for model in models])
        self.roster = Roster(self._id, dialer, [model.fleet for model in self.models])
        self.threads = Threads()
        self.generation = Generation(
            self.models, metrics, self.threads, clamps=settings.clamp_max_tokens
        )
        self._file = file
        self._tenants = file.current
        self._purges = Detached()
        self._public = public = PublicPrefixes(self.models, metrics)

        public.declare(checked(public.render(file.current.public_prefixes)))
        metrics.count_workers(self.roster)
        self._open_series()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with background(
                self._index.run(self.settings.cache_addresses),
                self.roster.run(self.settings.worker_addresses),
                self._follow_tenants(),
                self._keep_house(),
            ):
                yield
        finally:
            await self._purges.close()
            self.threads.close()

    @property
    def num_serving(self) -> int:
        return self.roster.num_serving

    @property
    def max_values(self) -> int:
        """For any model that has workers, since a body is counted before its model can be read."""
        return shape.max_values(max(model.fleet.context_tokens for model in self.models))

    async def purge(self, tenant: str, cache_scope: str) -> int:
        if len(cache_scope) > MAX_SCOPE_CHARS:
            return 0  # No request can have used it.
        for model in self.models:
            model.prompts.memo.forget(tenant)
        jobs = [job for job in self.admission.jobs if job.tenant == tenant]
        for job in jobs:
            job.purge(cache_scope)
        in_flight = [a.lease_id for job in jobs if job.purged for a in job.answers if a.lease_id]
        must_erase = not self.settings.purge_without_erasing
        num_tokens = await operations.purge(
            self.roster, self._index, tenant, cache_scope, in_flight, must_erase=must_erase
        )
        log.info("purged", tenant=tenant, whole=not cache_scope, tokens=num_tokens)
        return num_tokens

    def _served_model(self, model: LoadedModel) -> ServedModel:
        spec, tokenizer, defaults = model
        for problem in tokenizer.template_problems:
            self.metrics.template_problem.labels(spec.name, problem.cause).set(1)
        prompts = Prompts(tokenizer, self.settings.secret, spec.name, spec.block_size)
        fleet = Fleet(spec, tokenizer.fingerprint, prompts.public_sealing_key, self._on_serving)
        waives = self.settings.route_without_quotas
        dispatcher = Dispatcher(self._id, fleet, self._router, self.metrics, waives_quotas=waives)
        readers = Readers(tokenizer.markup, tokenizer.special_ids)
        return ServedModel(
            spec.name, spec.aliases, tokenizer, defaults, prompts, readers, fleet, dispatcher
        )

    def _on_serving(self) -> None:
        self.serving_changed.set()
        self._public.report()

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
        public = checked(await asyncio.to_thread(self._public.render, tenants.public_prefixes))
        removed = self._tenants.tenants.keys() - tenants.tenants.keys()
        self._tenants = tenants
        self.access.set(tenants)
        self._public.declare(public)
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
            public = await asyncio.to_thread(self._public.render, tenants.public_prefixes)
            if tenants is self._tenants:
                self._public.declare(public)

    def _open_series(self) -> None:
        """If every tenant can have a label, none waits for its first request to get one."""
        if len(self._tenants.tenants) <= self.settings.max_tenant_labels:
            for tenant in self._tenants.tenants:
                self.metrics.outcomes(tenant, "")
                for model in self.models:
                    self.metrics.of(tenant, model.name)
