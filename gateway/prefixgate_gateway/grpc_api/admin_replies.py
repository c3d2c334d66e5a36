"""Builds the admin API's replies from records and rows."""

from collections.abc import Mapping
from typing import Any

from prefixgate.internal.client.admin_wire import quotas_message, timestamp
from prefixgate.internal.config.full_names import id_of, name_of
from prefixgate.internal.config.quotas import KeyQuota
from prefixgate.internal.rpc.quotas import message_of
from prefixgate.v1 import admin_pb2 as pb
from prefixgate_gateway.tenants.catalog import Catalog
from prefixgate_gateway.tenants.records import KeyRecord, TenantRecord
from prefixgate_gateway.tenants.spending import Spending, this_month
from prefixgate_gateway.tenants.usage_pages import UsagePage, amount_text


def tenant(record: TenantRecord, catalog: Catalog, spending: Spending | None) -> pb.Tenant:
    """Describes a tenant. `spending` is None on a gateway without a database."""
    in_force = catalog.quota_of(record.quota, record.plan)
    month, own = this_month(), record.full_name
    return pb.Tenant(
        name=record.name,
        id=record.id,
        quotas=message_of(in_force or record.quota),
        suspended=record.is_suspended,
        keys=[
            key(each, spending.of_key(month, own, each.id) if spending else None)
            for each in record.keys
        ],
        create_time=timestamp(record.created_at),
        plan=record.plan,
        overrides=record.quota.given(),
        plan_is_gone=not in_force,
        spent_this_month=amount_text(spending.of_tenant(month, own)) if spending else "",
    )


def key(record: KeyRecord, spent: int | None) -> pb.Key:
    return pb.Key(
        id=record.id,
        create_time=timestamp(record.created_at),
        expire_time=timestamp(record.expires_at),
        label=record.label,
        quotas=quotas_message(
            {name: getattr(record.quota, name) for name in KeyQuota.model_fields}
        ),
        spent_this_month="" if spent is None else amount_text(spent),
    )


def change(row: Any) -> pb.TenantChange:
    return pb.TenantChange(
        time=timestamp(row.made_at),
        admin_key_id=row.admin_key_id,
        admin_key_sha256=row.admin_key_sha256,
        action=row.action,
        details=row.details,
    )


def pending_erasures(problems: Mapping[str, str]) -> list[pb.PendingErasure]:
    ordered = sorted((name_of(each), id_of(each), problem) for each, problem in problems.items())
    return [pb.PendingErasure(tenant=n, tenant_id=i, problem=p) for n, i, p in ordered]


def usage(page: UsagePage) -> pb.GetUsageResponse:
    reply = pb.GetUsageResponse(next_page_token=page.next_token)
    for row in page.rows:
        reply.rows.add(**row | {"hour": timestamp(row["hour"])})
    return reply
