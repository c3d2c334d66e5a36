"""`prefixgate status`."""

import json
from dataclasses import asdict
from typing import Any

import grpc
from pydantic import Field

from prefixgate import Error
from prefixgate.internal.client import wire
from prefixgate.v1 import admin_pb2
from prefixgate.v1.admin_pb2_grpc import AdminServiceStub
from prefixgate_cli.common.output import percent, print_table, printable, stderr
from prefixgate_cli.remote.options import RemoteOptions

_TIMEOUT_SECONDS = 90
_COUNTS = ("prompt", "held", "pinned", "share", "reserved")


class StatusOptions(RemoteOptions):
    check_index: bool = Field(
        False, description="Compare the index with the workers too, and exit 1 if they differ."
    )
    json_: bool = Field(False, description="Print JSON.")


def status(options: StatusOptions) -> None:
    """Show tenants, services and pending erasures. A tenant's key shows that tenant only."""
    try:
        report = _as_admin(options)
    except Error as error:
        if error.code != grpc.StatusCode.PERMISSION_DENIED or options.check_index:
            raise
        with options.client() as client:
            report = {"tenants": [asdict(client.cache_status(timeout=_TIMEOUT_SECONDS))]}
    if options.json_:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if missing := max((tenant["missing_workers"] for tenant in report["tenants"]), default=0):
        stderr.print(f"warning: the figures are partial; {missing} of the workers did not answer")
    if options.check_index and not report["index"]["clean"]:
        raise SystemExit(1)


def _as_admin(options: StatusOptions) -> dict[str, Any]:
    channel = wire.open_channel(
        grpc, options.address, options.tls, options.ca_file, options.tls_server_name
    )
    call: dict[str, Any] = {
        "metadata": wire.authorization(options.api_key),
        "timeout": _TIMEOUT_SECONDS,
    }
    with channel, wire.translating_errors():
        admin = AdminServiceStub(channel)
        listed = admin.ListTenants(admin_pb2.ListTenantsRequest(), **call)
        fleet = admin.ListWorkers(admin_pb2.ListWorkersRequest(), **call)
        report: dict[str, Any] = {
            "tenants": [asdict(wire.cache_status(tenant)) for tenant in listed.tenants],
            "gateway": {"address": options.address, "version": fleet.gateway_version},
            "cache_services": [_fields(each) for each in fleet.cache_services],
            "workers": [_fields(worker) for worker in fleet.workers],
            "pending_erasures": [_fields(each) for each in listed.pending_erasures],
        }
        if options.check_index:
            report["index"] = _fields(admin.CheckIndex(admin_pb2.CheckIndexRequest(), **call))
    return report


def _fields(message: Any) -> dict[str, Any]:
    return {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}


def _figures(part: dict[str, Any]) -> list[object]:
    hit_rate = percent(part["cached_tokens"], part["prompt_tokens"])
    return [hit_rate, *(part[f"{name}_tokens"] for name in _COUNTS)]


def _print_versions(report: dict[str, Any]) -> None:
    services = [
        ("gateway", report["gateway"]),
        *(("cache service", each) for each in report["cache_services"]),
        *(("worker", each) for each in report["workers"]),
    ]
    print_table(
        ("service", "address", "version"),
        [(kind, each["address"], each["version"] or "unknown") for kind, each in services],
        "Versions",
    )
    for each in report["cache_services"]:
        if each["problem"]:
            problem = f"the cache service at {each['address']} did not answer ({each['problem']})"
            stderr.print("warning:", printable(problem))


def _print(report: dict[str, Any]) -> None:
    tenants = report["tenants"]
    print_table(
        ("tenant", "hit rate", *_COUNTS),
        [(tenant["tenant"], *_figures(tenant)) for tenant in tenants],
        "Tenants, in tokens",
    )
    if any(len(tenant["models"]) > 1 for tenant in tenants):
        print_table(
            ("tenant", "model", "hit rate", *_COUNTS),
            [
                (t["tenant"], part["model"], *_figures(part))
                for t in tenants
                for part in t["models"]
            ],
            "By model",
        )
    if "workers" in report:
        _print_versions(report)
        print_table(
            ("worker", "address", "model", "blocks used", "running", "waiting", "load", "state"),
            [
                (
                    *(w.worker_id, w.address, w.model),
                    f"{w.total_blocks - w.free_blocks:,} / {w.total_blocks:,}",
                    *(w.running_requests, w.waiting_requests, w.load_tokens),
                    w.problem or ("did not answer" if w.missing else "serving"),
                )
                for w in (admin_pb2.Worker(**worker) for worker in report["workers"])
            ],
            "Workers",
        )
    if pending := report.get("pending_erasures"):
        print_table(
            ("tenant", "id", "cause"),
            [
                (p["tenant"], p["tenant_id"] or "-", p["problem"] or "not tried yet")
                for p in pending
            ],
            "Pending erasures",
        )
    if index := report.get("index"):
        counts = {name.replace("_", " "): n for name, n in index.items() if name != "clean"}
        print_table(
            [*counts], [[*counts.values()]], f"Index: {'' if index['clean'] else 'not '}clean"
        )
