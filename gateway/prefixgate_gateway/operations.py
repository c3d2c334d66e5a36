"""Calls that go to every worker: purges, status and the check of the index."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import grpc
import structlog
from google.protobuf.message import Message

from prefixgate.internal.cache import hashing
from prefixgate.internal.config.full_names import name_of
from prefixgate.internal.rpc import refusals
from prefixgate.internal.rpc.calls import Refusal
from prefixgate.internal.runtime.serving import is_cancelling
from prefixgate.internal.v1 import cache_pb2, worker_pb2
from prefixgate.v1 import admin_pb2, gateway_pb2
from prefixgate_gateway.index_client import IndexClient
from prefixgate_gateway.roster import Roster
from prefixgate_gateway.worker import Worker

_REPORT_SECONDS = 2.0
_THOROUGH_SECONDS = 60.0
_MAX_NAMED = 10
_SUMMED_STATUS = [
    field.name for field in gateway_pb2.CacheStatus.DESCRIPTOR.fields if "tokens" in field.name
]

log = structlog.get_logger()


async def purge(
    roster: Roster,
    index: IndexClient,
    tenant: str,
    cache_scope: str,
    in_flight: list[bytes],
    *,
    must_erase: bool,
) -> int:
    """Returns the tokens purged, once every worker has confirmed and the store has none left."""
    scope_id = hashing.scope_id(tenant, cache_scope) if cache_scope else b""
    request = worker_pb2.EraseRequest(tenant=tenant, scope_id=scope_id, lease_ids=in_flight)
    workers, blind_spot = _every_worker(roster), roster.blind_spot()
    able = [worker for worker in workers if worker_pb2.ABILITY_FORGET in worker.abilities]
    replies = await _ask_all(able, "Erase", request, _THOROUGH_SECONDS)
    await _hear_from(replies)
    left = ""
    # After the workers, which have stopped writing by now. If one failed, still erase what we can.
    if any(worker.has_store for worker in (*workers, *roster.workers.values())):
        objects = cache_pb2.EraseObjectsRequest(tenant=tenant, scope_id=scope_id)
        left = await index.erase_objects(objects, _THOROUGH_SECONDS)
    _check("the purge", _unconfirmed(replies), left and f"Stored objects may be left: {left}")
    demanded = worker_pb2.ABILITY_ERASE if must_erase else worker_pb2.ABILITY_FORGET
    if unable := [worker for worker in workers if demanded not in worker.abilities]:
        names = ", ".join(map(_describe, unable[:_MAX_NAMED]))
        message = f"the purge is incomplete: {names} cannot erase"
        if all(worker in able for worker in unable):
            message += ". The blocks are out of reach, which --purge-without-erasing accepts"
        raise Refusal(grpc.StatusCode.FAILED_PRECONDITION, message)
    if blind_spot:
        raise Refusal(grpc.StatusCode.UNAVAILABLE, f"the purge is incomplete: {blind_spot}")
    return sum(reply.num_tokens for reply in replies.values())


async def _hear_from(replies: dict[Worker, Any]) -> None:
    """A worker that has just started may answer before it has said whether it has a store."""
    deadline = time.monotonic() + _REPORT_SECONDS
    while unheard := [w for w, r in replies.items() if not (isinstance(r, str) or w.is_watched)]:
        if time.monotonic() >= deadline:
            replies.update(dict.fromkeys(unheard, "it has not said whether it has a store"))
        await asyncio.sleep(0.02)


async def check_index(roster: Roster, tenants: Sequence[str]) -> admin_pb2.CheckIndexResponse:
    request = worker_pb2.CompareRequest(tenants=tenants)
    replies = await _ask_all(_every_worker(roster), "Compare", request, _THOROUGH_SECONDS)
    _check("the check", _unconfirmed(replies))
    names = [field.name for field in worker_pb2.CompareResponse.DESCRIPTOR.fields]
    sums = {name: sum(getattr(reply, name) for reply in replies.values()) for name in names}
    clean = not (sums["leaked_blocks"] or sums["stale_entries"] or sums["stale_leases"])
    return admin_pb2.CheckIndexResponse(clean=clean, **sums)


async def cache_statuses(roster: Roster, tenants: Sequence[str]) -> list[gateway_pb2.CacheStatus]:
    reports, missing = await _reports(roster, tenants)
    places = {fleet.model.name: place for place, fleet in enumerate(roster.fleets)}
    models = [
        gateway_pb2.ModelCacheStatus(
            model=name, missing_workers=sum(worker.model == name for worker in missing)
        )
        for name in places
    ]
    totals = {
        tenant: gateway_pb2.CacheStatus(
            tenant=name_of(tenant), missing_workers=len(missing), models=models
        )
        for tenant in tenants
    }
    for worker, report in reports.items():
        for part in report.tenants:
            total = totals[part.tenant]
            _add(total, part)
            if worker.model:
                _add(total.models[places[worker.model]], part)
    return list(totals.values())


def _add(total: Message, part: gateway_pb2.CacheStatus) -> None:
    for name in _SUMMED_STATUS:
        if count := getattr(part, name):
            setattr(total, name, getattr(total, name) + count)


async def list_workers(roster: Roster) -> list[admin_pb2.Worker]:
    reports, missing = await _reports(roster, [])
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
            model=worker.model,
        )
        for worker, report in sorted(reports.items(), key=lambda item: item[0].address)
    ]


async def _reports(
    roster: Roster, tenants: Sequence[str]
) -> tuple[dict[Worker, worker_pb2.ReportResponse], set[Worker]]:
    """Also returns the workers that did not answer. Their reports are empty."""
    request = worker_pb2.ReportRequest(tenants=tenants)
    replies = await _ask_all([*roster.workers.values()], "Report", request, _REPORT_SECONDS)
    missing = {worker for worker, reply in replies.items() if isinstance(reply, str)}
    return replies | dict.fromkeys(missing, worker_pb2.ReportResponse()), missing


def _every_worker(roster: Roster) -> list[Worker]:
    """Of any model or none. Raises Refusal if there is none, as they may only be out of sight."""
    if not roster.workers:
        raise Refusal(grpc.StatusCode.UNAVAILABLE, "no worker is available (none found)")
    return [*roster.workers.values()]


def _describe(worker: Worker) -> str:
    return f"worker {worker.id or 'unknown'} at {worker.address}"


def _unconfirmed(replies: dict[Worker, Any]) -> str:
    """Names the workers that failed, if any."""
    failures = [f"{_describe(w)} ({why})" for w, why in replies.items() if isinstance(why, str)]
    return f"Not confirmed by {', '.join(failures[:_MAX_NAMED])}" if failures else ""


def _check(what: str, *problems: str) -> None:
    if causes := ". ".join(filter(None, problems)):
        raise Refusal(grpc.StatusCode.UNAVAILABLE, f"{what} is incomplete; retry it. {causes}")


async def _ask_all(
    workers: list[Worker], method: str, request: Message, seconds: float
) -> dict[Worker, Any]:
    """Maps each worker to its reply or to a string saying why not."""

    async def ask(worker: Worker) -> Any:
        call = getattr(worker.stub, method)(request, metadata=worker.metadata, timeout=seconds)
        worker.on_lost.add(call.cancel)
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            if refusals.is_store_away(error):  # The rest may name the store, so it is only logged.
                log.warning("store away", worker_id=worker.id, error=error.details())
                return refusals.STORE_AWAY
            return f"{error.code().name}: {str(error.details())[:100]}"
        except asyncio.CancelledError:
            if is_cancelling():
                raise
            return "it has gone silent"
        finally:
            worker.on_lost.discard(call.cancel)

    return dict(zip(workers, await asyncio.gather(*map(ask, workers)), strict=True))
