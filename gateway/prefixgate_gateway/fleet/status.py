"""Gathers every worker's report: tenants' cache status, the workers' own, and the index check."""

import asyncio
from collections.abc import Collection, Sequence

from prefixgate.internal.config.full_names import name_of
from prefixgate.internal.rpc.protocol import RELEASE
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate.internal.v1 import worker_pb2
from prefixgate.v1 import admin_pb2, gateway_pb2
from prefixgate_gateway.fleet import broadcast
from prefixgate_gateway.fleet.index_client import IndexClient
from prefixgate_gateway.fleet.registry import WorkerRegistry
from prefixgate_gateway.fleet.worker import Worker
from prefixgate_gateway.tenants.caller import Caller

_REPORT_SECONDS = 2.0
_CHECK_SECONDS = 60.0
_SUMMED_STATUS = [
    field.name for field in gateway_pb2.CacheStatus.DESCRIPTOR.fields if "tokens" in field.name
]


async def check_index(
    registry: WorkerRegistry, tenants: Sequence[str]
) -> admin_pb2.CheckIndexResponse:
    request = worker_pb2.CompareRequest(tenants=tenants)
    if not (workers := [*registry.workers.values()]):  # They may only be out of sight.
        raise Refusal(Kind.UNAVAILABLE, "no worker is available (none found)")
    replies, failures = await broadcast.ask_all(
        workers, lambda w: w.stub.Compare, request, _CHECK_SECONDS
    )
    if failures:
        message = f"the check is incomplete; retry it. {broadcast.unconfirmed(failures)}"
        raise Refusal(Kind.UNAVAILABLE, message)
    names = [field.name for field in worker_pb2.CompareResponse.DESCRIPTOR.fields]
    sums = {name: sum(getattr(reply, name) for reply in replies.values()) for name in names}
    clean = not (sums["leaked_blocks"] or sums["stale_entries"] or sums["stale_leases"])
    return admin_pb2.CheckIndexResponse(clean=clean, **sums)


async def own_cache_status(registry: WorkerRegistry, caller: Caller) -> gateway_pb2.CacheStatus:
    """Returns a tenant's status on the models that the caller may use, and shows no others."""
    [own] = await cache_statuses(registry, [caller.job.tenant], caller.models)
    return own


async def cache_statuses(
    registry: WorkerRegistry, tenants: Sequence[str], only: Collection[str] | None = None
) -> list[gateway_pb2.CacheStatus]:
    """Returns each tenant's status, on all models or `only` on those that are named."""
    names = [f.model.name for f in registry.fleets if only is None or f.model.name in only]
    # A worker that has not said which model it has may have one that is left out.
    is_whole = len(names) == len(registry.fleets)
    workers = [w for w in registry.workers.values() if is_whole or w.model in names]
    reports, missing = await _reports(workers, tenants)
    positions = {name: i for i, name in enumerate(names)}
    models = [
        gateway_pb2.ModelCacheStatus(
            model=name, missing_workers=sum(worker.model == name for worker in missing)
        )
        for name in positions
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
            if worker.model in positions:
                _add(total.models[positions[worker.model]], part)
    return list(totals.values())


def _add(
    total: gateway_pb2.CacheStatus | gateway_pb2.ModelCacheStatus, part: gateway_pb2.CacheStatus
) -> None:
    """Adds one worker's figures to a total, and keeps the costliest miss reason first."""
    for name in _SUMMED_STATUS:
        if count := getattr(part, name):
            setattr(total, name, getattr(total, name) + count)
    if not part.recent_misses:
        return
    by_reason = {misses.reason: misses for misses in total.recent_misses}
    for misses in part.recent_misses:
        summed = by_reason.get(misses.reason) or total.recent_misses.add(reason=misses.reason)
        summed.requests += misses.requests
        summed.missed_tokens += misses.missed_tokens
    total.recent_misses.sort(key=lambda misses: (-misses.missed_tokens, misses.reason))


async def list_services(
    registry: WorkerRegistry, index: IndexClient
) -> admin_pb2.ListWorkersResponse:
    workers, cache_services = await asyncio.gather(
        _list_workers(registry), index.describe_replicas(_REPORT_SECONDS)
    )
    return admin_pb2.ListWorkersResponse(
        workers=workers, cache_services=cache_services, gateway_version=RELEASE
    )


async def _list_workers(registry: WorkerRegistry) -> list[admin_pb2.Worker]:
    reports, missing = await _reports([*registry.workers.values()], [])
    return [
        admin_pb2.Worker(
            worker_id=worker.id,
            address=worker.address,
            problem=str(worker.problem or ""),
            total_blocks=report.total_blocks,
            free_blocks=report.free_blocks,
            running_requests=report.running_requests,
            waiting_requests=report.waiting_requests,
            load_tokens=worker.load,
            missing=worker in missing,
            model=worker.model,
            version=worker.status.declaration.version,
        )
        for worker, report in sorted(reports.items(), key=lambda item: item[0].address)
    ]


async def _reports(
    workers: Sequence[Worker], tenants: Sequence[str]
) -> tuple[dict[Worker, worker_pb2.ReportResponse], set[Worker]]:
    """Returns each worker's report, and the workers that gave none. Their reports are empty."""
    request = worker_pb2.ReportRequest(tenants=tenants)
    replies, missing = await broadcast.ask_all(
        workers, lambda w: w.stub.Report, request, _REPORT_SECONDS
    )
    return replies | dict.fromkeys(missing, worker_pb2.ReportResponse()), set(missing)
