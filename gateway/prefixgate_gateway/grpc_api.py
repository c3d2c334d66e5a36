"""The public gRPC handlers."""

import functools
import re
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from prefixgate.internal.rpc import Context, Refusal, abort
from prefixgate.internal.tenants import NAME_PATTERN, NAME_RULE
from prefixgate.v1 import admin_pb2, admin_pb2_grpc, gateway_pb2_grpc
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway import operations
from prefixgate_gateway.gateway import Gateway, request_id
from prefixgate_gateway.generation import Caller
from prefixgate_gateway.validation import invalid

Handler = TypeVar("Handler", bound=Callable[..., Coroutine[Any, Any, Any]])


def _refusing(handler: Handler) -> Handler:
    @functools.wraps(handler)
    async def wrapped(self: object, request: object, context: Context) -> object:
        try:
            return await handler(self, request, context)
        except Refusal as refusal:
            await abort(context, refusal)

    return cast(Handler, wrapped)


def _header(context: Context, name: str) -> str:
    metadata: Any = context.invocation_metadata() or ()
    return next((str(value) for key, value in metadata if key == name), "")


class GatewayService(gateway_pb2_grpc.GatewayServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @_refusing
    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        await self._gateway.generation.generate(self._caller(context), request, context.write)

    @_refusing
    async def Warm(self, request: pb.WarmRequest, context: Context) -> pb.WarmResponse:
        return await self._gateway.generation.warm(self._caller(context), request)

    @_refusing
    async def ListModels(
        self, request: pb.ListModelsRequest, context: Context
    ) -> pb.ListModelsResponse:
        self._tenant(context)
        model = pb.Model(
            id=self._gateway.model,
            context_tokens=self._gateway.fleet.context_tokens,
            block_size=self._gateway.settings.block_size,
        )
        return pb.ListModelsResponse(models=[model])

    @_refusing
    async def GetCacheStatus(
        self, request: pb.GetCacheStatusRequest, context: Context
    ) -> pb.GetCacheStatusResponse:
        [status] = await operations.cache_statuses(self._gateway.fleet, [self._tenant(context)])
        return pb.GetCacheStatusResponse(status=status)

    @_refusing
    async def Purge(self, request: pb.PurgeRequest, context: Context) -> pb.PurgeResponse:
        num_tokens = await self._gateway.purge(self._tenant(context), request.cache_scope)
        return pb.PurgeResponse(purged_tokens=num_tokens)

    def _tenant(self, context: Context) -> str:
        return self._gateway.access.tenant(_header(context, "authorization")).tenant

    def _caller(self, context: Context) -> Caller:
        return self._gateway.caller(
            _header(context, "authorization"),
            request_id(_header(context, "x-request-id")),
            context.time_remaining(),
        )


class AdminService(admin_pb2_grpc.AdminServiceServicer):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    @_refusing
    async def ListTenants(
        self, request: admin_pb2.ListTenantsRequest, context: Context
    ) -> admin_pb2.ListTenantsResponse:
        self._authorize(context)
        tenants = sorted(self._gateway.access.accounts)
        statuses = await operations.cache_statuses(self._gateway.fleet, tenants)
        return admin_pb2.ListTenantsResponse(tenants=statuses)

    @_refusing
    async def ListWorkers(
        self, request: admin_pb2.ListWorkersRequest, context: Context
    ) -> admin_pb2.ListWorkersResponse:
        self._authorize(context)
        workers = await operations.list_workers(self._gateway.fleet)
        return admin_pb2.ListWorkersResponse(workers=workers)

    @_refusing
    async def PurgeTenantCache(
        self, request: admin_pb2.PurgeTenantCacheRequest, context: Context
    ) -> admin_pb2.PurgeTenantCacheResponse:
        self._authorize(context)
        if not re.fullmatch(NAME_PATTERN, request.tenant):
            raise invalid(f"tenant {NAME_RULE}")
        num_tokens = await self._gateway.purge(request.tenant, request.cache_scope)
        return admin_pb2.PurgeTenantCacheResponse(purged_tokens=num_tokens)

    @_refusing
    async def CheckIndex(
        self, request: admin_pb2.CheckIndexRequest, context: Context
    ) -> admin_pb2.CheckIndexResponse:
        self._authorize(context)
        return await operations.check_index(self._gateway.fleet, [*self._gateway.access.accounts])

    def _authorize(self, context: Context) -> None:
        self._gateway.access.admin(_header(context, "authorization"))
