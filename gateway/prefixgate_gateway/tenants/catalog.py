"""What this gateway offers: the tenants file's plans and prices, applied to the served models."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.models import ModelSpec
from prefixgate.internal.config.money import picos_of
from prefixgate.internal.config.quotas import CEILING_TOO_LOW, NO_KEY_QUOTA, KeyQuota, Quota
from prefixgate.internal.config.tenants import Price, Tenants, needs_prices, no_such_plan
from prefixgate.internal.rpc.refusals import path_text
from prefixgate_gateway.request.rates import Rates
from prefixgate_gateway.request.refusals import bad_field, invalid

_PRICED_TOKENS = 1_000_000
_NEEDS_A_DATABASE = "needs a database; give the gateway --database-url, or give `up` a --state-dir"


class Catalog:
    """One version of the offer. It never changes, so a request keeps the one that it arrived to.

    The file may call a model by its name or by an alias. It may also name a model that this gateway
    does not serve, so that a new model can be private before any gateway has it.
    """

    def __init__(self, file: Tenants, models: Sequence[ModelSpec], *, has_database: bool) -> None:
        """Raises ConfigError if the file cannot be applied to these models."""
        self._plans = file.plans
        self._names = {alias: m.name for m in models for alias in (m.name, *m.aliases)}
        self._known = {*self._names, *file.private_models, *file.prices}
        self._public = frozenset(self._names.values()) - self._served(file.private_models)
        self._allowed = lru_cache(1024)(self._find_allowed)
        self.rates = self._rates(file)  # by the model's name
        unserved = ", ".join(sorted(_models_named_in(file) - self._names.keys()))
        self.warning = unserved and f"the tenants file names {unserved}, which is not served"
        self._check_private_names(file, models)
        for owner, quota, key in file.budgets():
            problem = self._budget_problem(quota, key or NO_KEY_QUOTA)
            if not has_database and owner[0] == "tenants":
                problem = _NEEDS_A_DATABASE
            if problem:
                raise ConfigError(f"the tenants file's {path_text(owner)}.monthly_budget {problem}")

    def quota_of(self, own: Quota, plan: str) -> Quota | None:
        """Returns the quotas in force for a tenant on `plan`, or None if that plan is gone."""
        if plan and plan not in self._plans:
            return None
        quota = own.on_plan(self._plans.get(plan))
        if quota.ceiling_is_too_low:  # The plan was edited after the tenant got its own value.
            ceiling = quota.max_cached_tokens_per_worker
            return quota.model_copy(update={"reserved_tokens_per_worker": ceiling})
        return quota

    def models_for(self, quota: Quota, key: KeyQuota) -> frozenset[str]:
        """Returns the names of the served models that a key of a tenant may use."""
        return self._allowed(quota.models, key.models)

    def check_tenant(self, own: Quota, plan: str) -> None:
        """Raises Refusal, for an admin, unless a tenant can have this plan and these quotas."""
        if plan and plan not in self._plans:
            raise bad_field("plan", no_such_plan(self._plans))
        self._check_known(own.models)
        if (quota := own.on_plan(self._plans.get(plan))).ceiling_is_too_low:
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
        for name in file.prices.keys() & self._names.keys():
            model, own = self._names[name], _rates_of(file.prices[name])
            if rates.setdefault(model, own) != own:
                raise ConfigError(f"the tenants file has two prices for {model}, one by an alias")
        return rates

    def _check_private_names(self, file: Tenants, models: Sequence[ModelSpec]) -> None:
        """Refuses a private name that seems meant for a model which it would leave public."""
        meant = {
            _simplified(spelling): model.name
            for model in models
            if model.name in self._public
            for spelling in (model.name, *model.aliases, model.source)
        }
        for name in file.private_models:
            if name not in self._names and (model := meant.get(_simplified(name))):
                raise ConfigError(
                    f"the tenants file's private_models has {name!r}, but the model is served as "
                    f"{model!r}, and would stay public"
                )

    def _budget_problem(self, quota: Quota, key: KeyQuota) -> str:
        unpriced = self.models_for(quota, key) - self.rates.keys()
        return needs_prices(sorted(unpriced)) if unpriced else ""

    def _check_budget(self, quota: Quota, key: KeyQuota) -> None:
        if problem := self._budget_problem(quota, key):
            raise bad_field("monthly_budget", f"{problem} in the tenants file")

    def _check_known(self, models: Sequence[str] | None) -> None:
        if unknown := [name for name in models or () if name not in self._known]:
            problem = "has {name!r}, which is not a model; this gateway serves {served}"
            raise bad_field("models", problem, name=unknown[0][:100], served=", ".join(self._names))


def _rates_of(price: Price) -> Rates:
    cached = price.input if price.cached_input is None else price.cached_input
    return Rates(*(picos_of(p) // _PRICED_TOKENS for p in (price.input, cached, price.output)))


def _models_named_in(file: Tenants) -> set[str]:
    tenants = file.tenants.values()
    lists = [each.models for each in (*file.plans.values(), *tenants)]
    lists += [key.models for tenant in tenants for key in tenant.keys]
    return {*file.prices, *file.private_models}.union(*filter(None, lists))


def _simplified(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))
