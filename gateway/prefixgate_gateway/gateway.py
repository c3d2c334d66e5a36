"""Puts the gateway's parts together, and keeps them in step with the tenants file."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import structlog

from prefixgate.internal.errors import ConfigError
from prefixgate.internal.rpc import Dialer, Refusal
from prefixgate.internal.serving import Detached, background
from prefixgate.internal.settings import GatewaySettings
from prefixgate.internal.tenants import Tenants, TenantsFile
from prefixgate_gateway import operations
from prefixgate_gateway.access import Access
from prefixgate_gateway.dispatch import Dispatcher
from prefixgate_gateway.fleet import Fleet
from prefixgate_gateway.generation import Caller, Generation
from prefixgate_gateway.metrics import GatewayMetrics
from prefixgate_gateway.prompts import Prompts
from prefixgate_gateway.router import Router
from prefixgate_gateway.tokenizer import Tokenizer

MAX_REQUEST_ID_CHARS = 128
_TOKENIZING_THREADS = 8
_HOUSEKEEPING_SECONDS = 10
_PRINTABLE = "".join(map(chr, range(0x20, 0x7F)))

log = structlog.get_logger()


def request_id(given: str) -> str:
    """Makes the caller's id fit for a header and a log line, or makes one up."""
    return quote(given.strip(), safe=_PRINTABLE)[:MAX_REQUEST_ID_CHARS] or secrets.token_hex(12)


class Gateway:
    def __init__(self, settings: GatewaySettings, file: TenantsFile, tokenizer: Tokenizer) -> None:
        self.settings = settings
        self.model = model = settings.model_name or settings.model
        self.access = Access(file.current)
        self.metrics = metrics = GatewayMetrics(model, settings.max_tenant_labels)
        size = settings.block_size
        dialer = Dialer(settings, settings.client_tls_cert, settings.client_tls_key)
        self.fleet = fleet = Fleet(secrets.token_hex(8), dialer, size, tokenizer.fingerprint)
        self._router = Router(dialer, size, settings.index_timeout_seconds, metrics)
        self._prompts = Prompts(tokenizer, settings.secret, model, size)
        self._threads = ThreadPoolExecutor(_TOKENIZING_THREADS, "tokenizer")
        dispatcher = Dispatcher(fleet, self._router, size, metrics)
        self.generation = Generation(
            model, self._prompts, fleet, dispatcher, metrics, self._threads
        )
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
            self._threads.shutdown(wait=False, cancel_futures=True)

    def caller(self, authorization: str, request_id: str, timeout: float | None = None) -> Caller:
        """Authenticates a request for generation, and counts it if that fails."""
        try:
            return Caller(self.access.tenant(authorization), request_id, timeout)
        except Refusal as refusal:
            self.metrics.count_refused_key(refusal.code)
            raise

    async def purge(self, tenant: str, cache_scope: str) -> int:
        in_flight = self.generation.forget(tenant, cache_scope)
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
