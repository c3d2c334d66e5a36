"""Holds tenants and keys to their monthly budgets: at the door, and while their answers run."""

import asyncio
from collections.abc import Iterable, Iterator
from datetime import date, timedelta
from decimal import Decimal

import structlog

from prefixgate.internal.config.money import money_text, picos_of
from prefixgate.internal.rpc.refusals import Kind, Refusal
from prefixgate_gateway.telemetry.budget_use import BudgetUse
from prefixgate_gateway.tenants.account import Account
from prefixgate_gateway.tenants.caller import Caller
from prefixgate_gateway.tenants.meter import CATCH_UP_SECONDS
from prefixgate_gateway.tenants.spending import Spending, this_month

NEARLY_SPENT = 0.8  # The alert PrefixgateBudgetNearlySpent has the same threshold.

log = structlog.get_logger()


class Budgets:
    def __init__(self, spending: Spending) -> None:
        self._spending = spending
        self._running: dict[Caller, str] = {}  # with the month in which each arrived
        self._warned: dict[tuple[str, str], tuple[str, int]] = {}  # the month and the budget

    def begin(self, caller: Caller) -> None:
        """Starts following a request. Raises Refusal if its tenant or key has spent its budget."""
        month = this_month()
        if refusal := self._refusal(caller, month):
            raise refusal
        self._running[caller] = month

    def end(self, caller: Caller) -> None:
        self._running.pop(caller, None)

    async def keep_ending_answers(self) -> None:
        while True:
            await asyncio.sleep(CATCH_UP_SECONDS)
            within_budget = set()
            for caller, month in self._running.items():
                if (payer := (caller.account, id(caller.key), month)) in within_budget:
                    continue
                if not (refusal := self._refusal(caller, month)):
                    within_budget.add(payer)
                elif caller.job.interrupt:
                    caller.job.interrupt(refusal)

    def use(self, accounts: Iterable[Account]) -> Iterator[BudgetUse]:
        """Yields how much is spent of each budget above 0, in this month."""
        month, spending = this_month(), self._spending
        for account in accounts:
            tenant = account.tenant
            if budget := account.quota.monthly_budget:
                spent = spending.of_tenant(month, tenant)
                yield BudgetUse(spent / picos_of(budget), tenant, is_keys=False)
            for key in account.record.keys:
                if budget := key.quota.monthly_budget:
                    spent = spending.of_key(month, tenant, key.id)
                    yield BudgetUse(spent / picos_of(budget), tenant, is_keys=True)

    def _refusal(self, caller: Caller, month: str) -> Refusal | None:
        tenant, key = caller.account.tenant, caller.key
        if (budget := caller.account.quota.monthly_budget) is not None:
            spent = self._spending.of_tenant(month, tenant)
            if self._is_spent(budget, spent, month, tenant, key_id=""):
                return _spent("your", budget, month)
        if (budget := key.quota.monthly_budget) is not None:
            spent = self._spending.of_key(month, tenant, key.id)
            if self._is_spent(budget, spent, month, tenant, key.id):
                return _spent("this API key's", budget, month)
        return None

    def _is_spent(self, budget: Decimal, spent: int, month: str, tenant: str, key_id: str) -> bool:
        """Tells whether a budget is spent, and logs once a month that it nearly is."""
        limit = picos_of(budget)
        is_near = spent >= NEARLY_SPENT * limit > 0
        if is_near and self._warned.get((tenant, key_id)) != (month, limit):
            self._warned[tenant, key_id] = month, limit
            amounts = {"spent": money_text(spent), "budget": money_text(limit)}
            log.warning("budget nearly spent", tenant=tenant, key_id=key_id, **amounts)
        return spent >= limit


def _spent(whose: str, budget: Decimal, month: str) -> Refusal:
    renewal = (date.fromisoformat(f"{month}-01") + timedelta(days=31)).replace(day=1)
    return Refusal(
        Kind.BUDGET_SPENT,
        f"{whose} monthly budget of {money_text(picos_of(budget))} is spent. "
        f"It starts again on {renewal}, at 00:00 UTC",
    )
