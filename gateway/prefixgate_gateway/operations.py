"""Calls that go to every worker: purges, status and the check of the index."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc
from google.protobuf.message import Message

from prefixgate.internal.cache import hashing
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.serving import is_cancelling
from prefixgate.internal.v1 import worker_pb2
from prefixgate.v1 import admin_pb2, gateway_pb2
from prefixgate_gateway.fleet import Fleet, Worker

_REPORT_SECONDS = 2.0
_THOROUGH_SECONDS = 60.0
_SUMMED_STATUS = [
    field.name for field in gateway_pb2.CacheStatus.DESCRIPTOR.fields if "tokens" in field.name
]


async def purge(fleet: Fleet, tenant: str, cache_scope: str, in_flight: list[bytes]) -> int:
    """Returns the tokens erased, once every worker has confirmed."""
    scope_id = hashing.scope_id(tenant, cache_scope) if cache_scope else b""
    request = worker_pb2.EraseRequest(tenant=tenant, scope_id=scope_id, lease_ids=in_flight)
    replies = await _from_all(fleet, "Erase", request, "the purge")
    return sum(reply.num_tokens for reply in replies)


async def check_index(fleet: Fleet, tenants: Sequence[str]) -> admin_pb2.CheckIndexResponse:
    replies = await _from_all(
        fleet, "Compare", worker_pb2.CompareRequest(tenants=tenants), "the check"
    )
    names = [field.name for field in worker_pb2.CompareResponse.DESCRIPTOR.fields]
    sums = {name: sum(getattr(reply, name) for reply in replies) for name in names}
    clean = not (sums["leaked_blocks"] or sums["stale_entries"] or sums["stale_leases"])
    return admin_pb2.CheckIndexResponse(clean=clean, **sums)


async def cache_statuses(fleet: Fleet, tenants: Sequence[str]) -> list[gateway_pb2.CacheStatus]:
    reports, missing = await _reports(fleet, tenants)
    totals = {t: gateway_pb2.CacheStatus(tenant=t, missing_workers=len(missing)) for t in tenants}
    for report in reports.values():
        for part in report.tenants:
            total = totals[part.tenant]
            for name in _SUMMED_STATUS:
                setattr(total, name, getattr(total, name) + getattr(part, name))
    return list(totals.values())


async def list_workers(fleet: Fleet) -> list[admin_pb2.Worker]:
    reports, missing = await _reports(fleet, [])
    return [
        admin_pb2.Worker(
            worker_id=worker.id,
            address=worker.address,
            problem=worker.problem,
            total_blocks=report.total_blocks,
            free_blocks=report.free_blocks,
            running_requests=report.running_requests,
            waiting_requests=report.waiting_requests,
            load_tokens=worker.load,
            missing=worker in missing,
        )
        for worker, report in sorted(reports.items(), key=lambda item: item[0].address)
    ]


async def _reports(
    fleet: Fleet, tenants: Sequence[str]
) -> tuple[dict[Worker, worker_pb2.ReportResponse], set[Worker]]:
    """Also returns the workers that did not answer. Their reports are empty."""
    request = worker_pb2.ReportRequest(tenants=tenants)
    replies = await _ask_all(fleet, "Report", request, _REPORT_SECONDS)
    missing = {worker for worker, reply in replies.items() if isinstance(reply, str)}
    return replies | dict.fromkeys(missing, worker_pb2.ReportResponse()), missing


async def _from_all(fleet: Fleet, method: str, request: Message, what: str) -> list[Any]:
    """Returns every worker's reply, or raises Refusal naming those that gave none."""
    if not fleet.workers:
        raise Refusal(grpc.StatusCode.UNAVAILABLE, fleet.why_none_serve())
    replies = await _ask_all(fleet, method, request, _THOROUGH_SECONDS)
    failures = [
        f"worker {worker.id or 'unknown'} at {worker.address} ({reply})"
        for worker, reply in replies.items()
        if isinstance(reply, str)
    ]
    if failures:
        message = f"{what} is incomplete; retry it. No answer from {', '.join(failures[:10])}"
        raise Refusal(grpc.StatusCode.UNAVAILABLE, message)
    return list(replies.values())


async def _ask_all(
    fleet: Fleet, method: str, request: Message, seconds: float
) -> dict[Worker, Any]:
    """Maps each known worker, serving or not, to its reply or to a string saying why not."""

    async def ask(worker: Worker) -> Any:
        call = getattr(worker.stub, method)(request, metadata=fleet.metadata, timeout=seconds)
        worker.on_lost.add(call.cancel)
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            return f"{error.code().name}: {str(error.details())[:100]}"
        except asyncio.CancelledError:
            if is_cancelling():
                raise
            return "it has gone silent"
        finally:
            worker.on_lost.discard(call.cancel)

    workers = list(fleet.workers.values())
    return dict(zip(workers, await asyncio.gather(*map(ask, workers)), strict=True))
