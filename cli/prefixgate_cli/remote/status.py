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
from prefixgate_cli.common.output import stderr
from prefixgate_cli.remote.options import RemoteOptions
from prefixgate_cli.remote.status_tables import print_report

_TIMEOUT_SECONDS = 90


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
        print_report(report)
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
