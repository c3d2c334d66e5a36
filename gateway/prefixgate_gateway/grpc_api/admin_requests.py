"""Reads admin requests. Each function raises Refusal, naming the field."""

import re
from datetime import UTC, datetime
from typing import Any

from google.protobuf.message import Message

from prefixgate.internal.client.admin_wire import given_in
from prefixgate.internal.config.full_names import ID_PATTERN, NAME_PATTERN
from prefixgate.internal.config.quotas import LIMITS, NAMES, KeyQuota
from prefixgate.internal.config.tenants_schema import MAX_LABEL_CHARS, NAME_RULE
from prefixgate.v1 import admin_pb2 as pb
from prefixgate_gateway.request.refusals import bad_field, invalid
from prefixgate_gateway.tenants.records import KeyRecord, TenantUpdate, checked
from prefixgate_gateway.tenants.usage import UsageQuery
from prefixgate_gateway.tenants.usage_pages import row_before

MAX_USAGE_ROWS = 5000
_LABEL = re.compile(r"[ -~]{0,128}")


def checked_name(name: str, field: str = "name") -> str:
    if not re.fullmatch(NAME_PATTERN, name):
        raise bad_field(field, f"{NAME_RULE}")
    return name


def checked_id(tenant_id: str, field: str) -> str:
    if tenant_id and not re.fullmatch(ID_PATTERN, tenant_id):
        raise bad_field(field, "must be a tenant's id: t or f, and 16 hex digits")
    return tenant_id


def checked_label(label: str, field: str) -> str:
    if not _LABEL.fullmatch(label):
        raise bad_field(field, "must be at most 128 printable ASCII characters")
    return label


def read_quotas(request: pb.CreateTenantRequest | pb.UpdateTenantRequest) -> dict[str, Any]:
    """Returns the quotas that the request sets, by name. An unlimited quota is None."""
    given = given_in(request.quotas)
    for name in request.unlimited:
        if name not in LIMITS:
            raise invalid(f"the quotas that can be unlimited are {', '.join(LIMITS)}")
        if given.setdefault(name, None) is not None:
            raise bad_field(name, "is both in quotas and in unlimited")
    return given


def tenant_update(request: pb.UpdateTenantRequest) -> TenantUpdate:
    quotas = read_quotas(request)
    for name in request.inherit:
        if name not in NAMES:
            raise bad_field("inherit", f"must name quotas; they are {', '.join(NAMES)}")
        if name in quotas:
            raise bad_field(name, "is both set and inherited")
    given = {
        name: getattr(request, name) for name in ("plan", "suspended") if request.HasField(name)
    }
    return TenantUpdate(quotas, [*request.inherit], **given)


def new_key(request: pb.CreateKeyRequest, sha256: str) -> KeyRecord:
    key_id, expires_at = checked_label(request.key_id, "key_id"), read_time(request, "expire_time")
    if expires_at and expires_at <= datetime.now(UTC):
        raise invalid("the expiry is in the past")
    if len(request.label) > MAX_LABEL_CHARS or "\0" in request.label:
        raise bad_field("label", f"must be at most {MAX_LABEL_CHARS} characters, none of them NUL")
    if others := (quotas := given_in(request.quotas)).keys() - KeyQuota.model_fields.keys():
        problem = f"is a tenant's quota; a key can have {', '.join(KeyQuota.model_fields)}"
        raise bad_field(min(others), problem)
    return KeyRecord(key_id, sha256, None, expires_at, request.label, checked(KeyQuota, quotas))


def read_time(request: Message, field: str) -> datetime | None:
    if not request.HasField(field):
        return None
    try:
        moment: datetime = getattr(request, field).ToDatetime(UTC)
    except (ValueError, OverflowError):
        raise bad_field(field, "must be a time in the years 1 to 9999") from None
    return moment


def usage_query(request: pb.GetUsageRequest) -> UsageQuery:
    start, end = read_time(request, "start_time"), read_time(request, "end_time")
    if start and end and start >= end:
        raise invalid("the start must be before the end, which is not included")
    matching = {
        "tenant": request.tenant and checked_name(request.tenant, "tenant"),
        "tenant_id": checked_id(request.tenant_id, "tenant_id"),
    }
    after = None
    if request.page_token and not (after := row_before(request.page_token)):
        raise bad_field("page_token", "is not a next_page_token of GetUsage")
    return UsageQuery(
        {column: value for column, value in matching.items() if value},
        start,
        end,
        after,
        min(request.page_size or MAX_USAGE_ROWS, MAX_USAGE_ROWS),
    )
