"""What this gateway offers: the tenants file's plans and prices, applied to the served models."""

import difflib
from collections.abc import Iterable, Sequence
from functools import lru_cache

from prefixgate.internal.config.models import ModelSpec
from prefixgate.internal.config.money import picos_of
from prefixgate.internal.config.quotas import CEILING_TOO_LOW, NO_KEY_QUOTA, KeyQuota, Quota
from prefixgate.internal.config.tenants_checks import needs_prices, no_such_plan
from prefixgate.internal.config.tenants_schema import Price, Tenant, Tenants
from prefixgate_gateway.request.rates import Rates
from prefixgate_gateway.request.refusals import bad_field, invalid

_PRICED_TOKENS = 1_000_000
_LIKE_A_TYPO = 0.85  # the least similarity of two names, as difflib measures it
_NEEDS_A_DATABASE = "needs a database; give the gateway --database-url, or give `up` a --state-dir"


class Catalog:
    """One version of the offer. It never changes, so a running request keeps its prices.

    The file may call a model by its name or by an alias. It may also name a model that this gateway
    does not serve, so that a new model can be private before any gateway has it.
    """

    def __init__(self, file: Tenants, models: Sequence[ModelSpec], *, has_database: bool) -> None:
        """Raises ConfigError if the file cannot be applied to these models."""
        self.plans = file.plans
        # By the identity of a tenant's own quotas, which many tenants share, and by its plan.
        self._in_force: dict[tuple[int, str], tuple[Quota, Quota]] = {}
        self._names = {alias: m.name for m in models for alias in (m.name, *m.aliases)}
        self._known = {*self._names, *file.private_models, *file.prices}
        self._public = frozenset(self._names.values()) - self._served(file.private_models)
        self._allowed = lru_cache(1024)(self._find_allowed)
        self.rates = self._rates(file)  # by the model's name
        self._unpriced = frozenset(self._names.values()) - self.rates.keys()
        offered = _models_offered_in(file)
        unserved = ", ".join(sorted({*offered, *file.private_models} - self._names.keys()))
        self.warning = unserved and f"the tenants file names {unserved}, which is not served"
        self._check_private_names(file, models, offered)
        for budget in file.budgets():
            # A plan that no tenant is on needs no database.
            if not has_database and isinstance(budget.quota, Tenant):
                raise file.error_at(budget.key_path, _NEEDS_A_DATABASE)
            if unpriced := self._unpriced_for(budget.quota, budget.key):
                raise file.error_at(budget.key_path, needs_prices(unpriced, budget))

    def quota_of(self, own: Quota, plan: str) -> Quota | None:
        """Returns the quotas in force for a tenant on `plan`, or None if that plan is gone."""
        if known := self._in_force.get((id(own), plan)):
            return known[1]
        if plan and plan not in self.plans:
            return None
        quota = own.on_plan(self.plans.get(plan))
        if quota.ceiling_is_too_low:  # The plan was edited after the tenant got its own value.
            ceiling = quota.max_cached_tokens_per_worker
            quota = quota.model_copy(update={"reserved_tokens_per_worker": ceiling})
        self._in_force[id(own), plan] = own, quota  # While `own` is kept, its id is not reused.
        return quota

    def unpriced_under_budget(self, quota: Quota, keys: Iterable[KeyQuota]) -> set[str]:
        """Returns the models without a price that a budget of a tenant, or of its keys, covers."""
        if not self._unpriced:
            return set()
        if quota.monthly_budget is not None:
            return {*self._unpriced_for(quota, NO_KEY_QUOTA)}
        budgeted = (key for key in keys if key.monthly_budget is not None)
        return {name for key in budgeted for name in self._unpriced_for(quota, key)}

    def models_for(self, quota: Quota, key: KeyQuota) -> frozenset[str]:
        """Returns the names of the served models that a key of a tenant may use."""
        return self._allowed(quota.models, key.models)

    def check_tenant(self, own: Quota, plan: str) -> None:
        """Raises Refusal, for an admin, unless a tenant can have this plan and these quotas."""
        if plan and plan not in self.plans:
            raise bad_field("plan", no_such_plan(plan, self.plans))
        self._check_known(own.models)
        if (quota := own.on_plan(self.plans.get(plan))).ceiling_is_too_low:
            raise invalid(CEILING_TOO_LOW)
        if quota.monthly_budget is not None:
            self._check_budget(quota, NO_KEY_QUOTA)

    def check_key(self, own: Quota, plan: str, key: KeyQuota) -> None:
        """Raises Refusal, for an admin, unless that tenant's key can have these quotas."""
        self._check_known(key.models)
        if key.monthly_budget is not None:
            self._check_budget(self.quota_of(own, plan) or own, key)

    def _served(self, names: Iterable[str]) -> frozenset[str]:
        return frozenset(self._names[name] for name in names if name in self._names)

    def _find_allowed(
        self, tenants: Sequence[str] | None, keys: Sequence[str] | None
    ) -> frozenset[str]:
        allowed = self._served(tenants) if tenants else self._public
        return allowed & self._served(keys) if keys else allowed

    def _rates(self, file: Tenants) -> dict[str, Rates]:
        rates: dict[str, Rates] = {}
        for name in filter(self._names.__contains__, file.prices):
            model, own = self._names[name], _rates_of(file.prices[name])
            if rates.setdefault(model, own) != own:
                raise file.error_at(("prices", name), f"is a second price for the model {model}")
        return rates

    def _check_private_names(
        self, file: Tenants, models: Sequence[ModelSpec], offered: set[str]
    ) -> None:
        """Refuses a private name that seems meant for a model which it would leave public.

        A name that is only similar passes if the file also offers it, as a model that is to come.
        """
        meant = {
            _simplified(spelling): model.name
            for model in models
            if model.name in self._public
            for spelling in (model.name, *model.aliases, model.source)
        }
        for i, name in enumerate(file.private_models):
            similarity = 1 if name in offered else _LIKE_A_TYPO
            similar = difflib.get_close_matches(_simplified(name), meant, 1, similarity)
            if similar and name not in self._names:
                problem = f"{name!r} is not served, and {meant[similar[0]]!r} would stay public"
                if similar != [_simplified(name)]:
                    problem += ". If it is another model, name it in `prices` or some `models` too"
                raise file.error_at(("private_models", i), problem)

    def _unpriced_for(self, quota: Quota, key: KeyQuota) -> list[str]:
        return sorted(self.models_for(quota, key) & self._unpriced)

    def _check_budget(self, quota: Quota, key: KeyQuota) -> None:
        if unpriced := self._unpriced_for(quota, key):
            raise bad_field("monthly_budget", f"{needs_prices(unpriced)} in the tenants file")

    def _check_known(self, models: Sequence[str] | None) -> None:
        if unknown := [name for name in models or () if name not in self._known]:
            problem = "has {name!r}, which is not a model; this gateway serves {served}"
            raise bad_field("models", problem, name=unknown[0][:100], served=", ".join(self._names))


def _rates_of(price: Price) -> Rates:
    cached = price.input if price.cached_input is None else price.cached_input
    return Rates(*(picos_of(p) // _PRICED_TOKENS for p in (price.input, cached, price.output)))


def _models_offered_in(file: Tenants) -> set[str]:
    """Returns the names that have a price, or are in the `models` of a plan, tenant or key."""
    tenants = file.tenants.values()
    lists = [each.models for each in (*file.plans.values(), *tenants)]
    lists += [key.models for tenant in tenants for key in tenant.keys]
    return {*file.prices}.union(*filter(None, lists))


def _simplified(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
