"""The query and the body of `GET /v1/usage`. The parameters are named as in OpenAI's usage API."""

import contextlib
import re
from collections.abc import Iterable
from datetime import UTC, datetime
from decimal import Decimal

from prefixgate.internal.config.money import money_text, picos_of
from prefixgate_gateway.http.fields import Json
from prefixgate_gateway.request.refusals import bad_field
from prefixgate_gateway.tenants.caller import Caller
from prefixgate_gateway.tenants.spending import Spending, this_month
from prefixgate_gateway.tenants.usage import UsageQuery
from prefixgate_gateway.tenants.usage_pages import MAX_OWN_ROWS, UsagePage, amount_text, row_before

_PARAMETERS = ("start_time", "end_time", "limit", "page")
# Other runs of digits are more likely a year, a date without hyphens, or milliseconds.
_UNIX_SECONDS = re.compile(r"0|[0-9]{9,10}")
_TIME_RULE = (
    "must be a date such as 2026-12-01, a time such as 2026-12-01T09:00Z, or Unix seconds. "
    "In a URL, a zone's + is written %2B"
)


def parse_query(parameters: Iterable[tuple[str, str]]) -> UsageQuery:
    """Returns the query that a URL's parameters ask for. Raises Refusal, naming the parameter."""
    given: dict[str, str] = {}
    for name, value in parameters:
        if name not in _PARAMETERS:
            raise bad_field(name, f"is not supported; the parameters are {', '.join(_PARAMETERS)}")
        if name in given:
            raise bad_field(name, "is given twice")
        given[name] = value

    start, end = (_time(given[name], name) if name in given else None for name in _PARAMETERS[:2])
    if start and end and start >= end:
        raise bad_field("start_time", "must be before end_time, which is not included")
    after = None
    if (token := given.get("page")) and not (after := row_before(token)):
        raise bad_field("page", "must be the next_page of an earlier reply")
    limit = _limit(given["limit"]) if "limit" in given else MAX_OWN_ROWS
    return UsageQuery({}, start, end, after, limit)


def page_body(page: UsagePage) -> Json:
    return {
        "object": "list",
        "data": [row | {"hour": f"{row['hour']:%Y-%m-%dT%H:%M:%SZ}"} for row in page.rows],
        "has_more": bool(page.next_token),
        "next_page": page.next_token or None,
    }


def month_body(caller: Caller, spending: Spending) -> Json:
    """Returns this month's budget and spending, of the caller's tenant and of its key."""
    month, account, key = this_month(), caller.account, caller.key
    tenant_spent = spending.of_tenant(month, account.tenant)
    key_spent = spending.of_key(month, account.tenant, key.id)
    return {
        "month": month,
        "tenant": _budget(account.quota.monthly_budget, tenant_spent),
        "key": {"id": key.id} | _budget(key.quota.monthly_budget, key_spent),
    }


def _budget(budget: Decimal | None, spent: int) -> Json:
    written = None if budget is None else money_text(picos_of(budget))
    return {"budget": written, "spent": amount_text(spent)}


def _time(text: str, name: str) -> datetime:
    if _UNIX_SECONDS.fullmatch(text):
        return datetime.fromtimestamp(int(text), UTC)
    if not text.isdigit():
        with contextlib.suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(text)
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    raise bad_field(name, _TIME_RULE)


def _limit(text: str) -> int:
    if not re.fullmatch(r"[1-9][0-9]{0,8}", text):
        raise bad_field("limit", f"must be a number of rows, from 1 to {MAX_OWN_ROWS}")
    return int(text)
