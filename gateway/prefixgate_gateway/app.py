"""Starts and stops a gateway."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from grpc_health.v1 import health as grpc_health
from grpc_reflection.v1alpha import reflection

from prefixgate.internal.checkpoint import Checkpoint
from prefixgate.internal.rpc import public_server
from prefixgate.internal.serving import Health, background, http_listener, metrics_app
from prefixgate.internal.settings import GatewaySettings
from prefixgate.internal.tenants import TenantsFile
from prefixgate.v1 import admin_pb2_grpc, gateway_pb2_grpc
from prefixgate_gateway.fleet import Fleet
from prefixgate_gateway.gateway import Gateway
from prefixgate_gateway.grpc_api import AdminService, GatewayService
from prefixgate_gateway.openai.routes import http_app
from prefixgate_gateway.tokenizer import Tokenizer

_SERVICES = ("prefixgate.v1.GatewayService", "prefixgate.v1.AdminService")


@contextlib.asynccontextmanager
async def run_gateway(settings: GatewaySettings) -> AsyncIterator[Gateway]:
    """Serves during the block, and drains on leaving it.

    gRPC health says whether a request would succeed. /readyz says only that this process takes
    requests: a gateway without workers should tell callers so, not vanish from its Service.
    """
    tenants = TenantsFile(settings.tenants)
    gateway = Gateway(settings, tenants, await asyncio.to_thread(_load_tokenizer, settings))
    server = public_server(settings, settings.max_request_bytes)
    gateway_pb2_grpc.add_GatewayServiceServicer_to_server(GatewayService(gateway), server)
    admin_pb2_grpc.add_AdminServiceServicer_to_server(AdminService(gateway), server)
    health = Health(server, *_SERVICES)
    await health.set(False)
    listed = (*_SERVICES, grpc_health.SERVICE_NAME, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(listed, server)

    ready = False
    async with contextlib.AsyncExitStack() as stack:
        await server.start()
        stack.push_async_callback(server.stop, None)
        await stack.enter_async_context(gateway.running())
        probes = metrics_app(gateway.metrics.registry, lambda: ready)
        await stack.enter_async_context(
            http_listener(probes, settings, settings.metrics_port, "--metrics-port")
        )
        drain_http = await stack.enter_async_context(
            http_listener(http_app(gateway), settings, settings.http_port, "--http-port")
        )
        ready = True
        async with background(_report_health(gateway.fleet, health)):
            yield gateway
        ready = False
        await health.set(False)
        drain_http()
        await server.stop(settings.drain_seconds)


def _load_tokenizer(settings: GatewaySettings) -> Tokenizer:
    return Tokenizer(Checkpoint.find(settings.model, settings.revision, weights=False))


async def _report_health(fleet: Fleet, health: Health) -> None:
    while True:
        fleet.changed.clear()
        await health.set(bool(fleet.serving))
        await fleet.changed.wait()
