"""Builds the admin API's replies from records and rows."""

from collections.abc import Mapping, Sequence
from typing import Any

from prefixgate.internal.client.admin_wire import quotas_message, timestamp
from prefixgate.internal.config.full_names import id_of, name_of
from prefixgate.internal.config.money import money_text
from prefixgate.internal.config.quotas import KeyQuota
from prefixgate.internal.rpc.quotas import message_of
from prefixgate.v1 import admin_pb2 as pb
from prefixgate_gateway.grpc_api.admin_requests import next_page_token
from prefixgate_gateway.tenants.catalog import Catalog
from prefixgate_gateway.tenants.records import KeyRecord, TenantRecord
from prefixgate_gateway.tenants.spending import Spending, this_month
from prefixgate_gateway.tenants.usage import COUNTS, money_in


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
        spent_this_month=_money(spending.of_tenant(month, own)) if spending else "",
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
        spent_this_month="" if spent is None else _money(spent),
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


def usage(rows: Sequence[Any], page_size: int) -> pb.GetUsageResponse:
    """Returns one page of usage. A row beyond `page_size` means that there is another page."""
    reply = pb.GetUsageResponse()
    for row in rows[:page_size]:
        reply.rows.add(
            hour=timestamp(row.hour),
            tenant=row.tenant,
            tenant_id=row.tenant_id,
            key_id=row.key_id,
            model=row.model,
            # A restored database may have a correction without what it corrects.
            **{name: max(0, getattr(row, name)) for name in COUNTS},
            **{name: _money(picos) for name, picos in money_in(row._mapping).items()},
        )
    if len(rows) > page_size:
        reply.next_page_token = next_page_token(rows[page_size - 1])
    return reply


def _money(picos: int) -> str:
    return money_text(max(0, picos))
