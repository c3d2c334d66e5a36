"""The public gRPC handlers.

The generated servicers would have gRPC read and decode a message before any code of ours had run.
So each method is registered as a two-way stream, the same on the wire, and reads for itself.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from prefixgate.internal.config.tenants import NAME_PATTERN, NAME_RULE
from prefixgate.internal.rpc.calls import Context, Refusal, read_message, refuse
from prefixgate.internal.rpc.decoding import decode, inflate, is_compressed
from prefixgate.internal.rpc.grpc_connections import GrpcConnections
from prefixgate.v1 import admin_pb2
from prefixgate.v1 import gateway_pb2 as pb
from prefixgate_gateway import operations, shape
from prefixgate_gateway.admission import Caller, Kind, request_id
from prefixgate_gateway.gateway import Gateway
from prefixgate_gateway.validation import invalid

Request = TypeVar("Request", bound=Message)

_TENANT_SERVICE = pb.DESCRIPTOR.services_by_name["GatewayService"]
_ADMIN_SERVICE = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]
SERVICES = (_TENANT_SERVICE.full_name, _ADMIN_SERVICE.full_name)

_KINDS = {
    "Generate": Kind.GENERATE,
    "Warm": Kind.WARM,
    "ListModels": Kind.MODELS,
    "GetCacheStatus": Kind.STATUS,
    "Purge": Kind.PURGE,
}
_INLINE_BYTES = 32 * 1024


def add_services(server: grpc.aio.Server, gateway: Gateway, connections: GrpcConnections) -> None:
    calls = _Calls(gateway, connections)
    for service, serve in ((_TENANT_SERVICE, calls.tenant), (_ADMIN_SERVICE, calls.admin)):
        handlers = {
            method.name: _handler(partial(serve, method.name, GetMessageClass(method.input_type)))
            for method in service.methods
        }
        generic = grpc.method_handlers_generic_handler(service.full_name, handlers)
        server.add_generic_rpc_handlers([generic])
        # A registered method has a queue of its own, which a flood of another cannot fill.
        server.add_registered_method_handlers(service.full_name, handlers)


def _handler(serve: Callable[[Context], Awaitable[None]]) -> Any:
    async def handle(_: object, context: Any) -> None:
        try:
            await serve(context)
        except Refusal as refusal:
            refuse(context, refusal)

    return grpc.stream_stream_rpc_method_handler(handle, None, lambda m: m.SerializeToString())


class _Calls:
    def __init__(self, gateway: Gateway, connections: GrpcConnections) -> None:
        self._gateway = gateway
        self._connections = connections
        self._tenant_service = _GatewayService(gateway)
        self._admin_service = _AdminService(gateway)

    async def tenant(self, method: str, kind: type[Message], context: Context) -> None:
        admission, purpose = self._gateway.admission, _KINDS[method]
        authorization, call_id = _credentials(context)
        account = await admission.identify(purpose, authorization, call_id)
        serve = getattr(self._tenant_service, method)
        async with admission.admit(purpose, account, call_id, context.time_remaining()) as caller:
            with self._connections.in_use(context.peer(), caller.job.tenant):
                last = await serve(caller, await self._request(caller, kind, context), context)
        await context.write(last)

    async def admin(self, method: str, kind: type[Message], context: Context) -> None:
        await self._gateway.admission.admin(*_credentials(context))
        with self._connections.in_use(context.peer(), "_admin"):
            request = self._decode(kind, await self._read(context))
            await context.write(await getattr(self._admin_service, method)(request))

    async def _request(self, caller: Caller, kind: type[Request], context: Context) -> Request:
        async with caller.account.turns.to_read():
            data = await self._read(context)
            caller.account.turns.reading.spend(len(data))
        largest = self._gateway.settings.max_request_bytes
        caller.input_bytes = largest if is_compressed(data) else len(data)
        is_long = caller.input_bytes > _INLINE_BYTES
        return await self._gateway.threads.run(
            caller, partial(self._decode, kind, data), is_long=is_long
        )

    def _decode(self, kind: type[Request], data: bytes) -> Request:
        data = inflate(data, self._gateway.settings.max_request_bytes)
        shape.check_protobuf(data, kind, self._gateway.max_values)
        return decode(kind.FromString, data)

    async def _read(self, context: Context) -> bytes:
        seconds = self._gateway.settings.body_seconds
        try:
            async with asyncio.timeout(seconds):
                data = await read_message(context)
        except TimeoutError:
            problem = f"the message took over {seconds:g} s to arrive"
            raise Refusal(grpc.StatusCode.DEADLINE_EXCEEDED, problem) from None
        if data is None:  # Or it was too large, which gRPC has told the caller by now.
            raise invalid("the call has no message")
        return data


def _credentials(context: Context) -> tuple[str, str]:
    metadata: Any = context.invocation_metadata() or ()
    headers = {key: str(value) for key, value in reversed(metadata)}
    return headers.get("authorization", ""), request_id(headers.get("x-request-id", ""))


class _GatewayService:
    """Each method returns the call's last message."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def Generate(
        self, caller: Caller, request: pb.GenerateRequest, context: Context
    ) -> pb.GenerateResponse:
        return await self._gateway.generation.generate(caller, request, context.write)

    async def Warm(self, caller: Caller, request: pb.WarmRequest, _: Context) -> pb.WarmResponse:
        return await self._gateway.generation.warm(caller, request)

    async def ListModels(
        self, caller: Caller, request: pb.ListModelsRequest, _: Context
    ) -> pb.ListModelsResponse:
        models = [
            pb.Model(
                id=name,
                context_tokens=model.fleet.context_tokens,
                block_size=model.prompts.block_size,
                alias_of=model.name if name in model.aliases else "",
            )
            for name, model in self._gateway.models.by_id.items()
        ]
        return pb.ListModelsResponse(models=models)

    async def GetCacheStatus(
        self, caller: Caller, request: pb.GetCacheStatusRequest, _: Context
    ) -> pb.GetCacheStatusResponse:
        [status] = await operations.cache_statuses(self._gateway.roster, [caller.job.tenant])
        return pb.GetCacheStatusResponse(status=status)

    async def Purge(self, caller: Caller, request: pb.PurgeRequest, _: Context) -> pb.PurgeResponse:
        num_tokens = await self._gateway.purge(caller.job.tenant, request.cache_scope)
        return pb.PurgeResponse(purged_tokens=num_tokens)


class _AdminService:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    async def ListTenants(self, _: admin_pb2.ListTenantsRequest) -> admin_pb2.ListTenantsResponse:
        tenants = sorted(self._gateway.access.accounts)
        statuses = await operations.cache_statuses(self._gateway.roster, tenants)
        return admin_pb2.ListTenantsResponse(tenants=statuses)

    async def ListWorkers(self, _: admin_pb2.ListWorkersRequest) -> admin_pb2.ListWorkersResponse:
        workers = await operations.list_workers(self._gateway.roster)
        return admin_pb2.ListWorkersResponse(workers=workers)

    async def PurgeTenantCache(
        self, request: admin_pb2.PurgeTenantCacheRequest
    ) -> admin_pb2.PurgeTenantCacheResponse:
        if not re.fullmatch(NAME_PATTERN, request.tenant):
            raise invalid(f"tenant {NAME_RULE}")
        num_tokens = await self._gateway.purge(request.tenant, request.cache_scope)
        return admin_pb2.PurgeTenantCacheResponse(purged_tokens=num_tokens)

    async def CheckIndex(self, _: admin_pb2.CheckIndexRequest) -> admin_pb2.CheckIndexResponse:
        return await operations.check_index(self._gateway.roster, [*self._gateway.access.accounts])
