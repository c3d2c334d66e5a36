"""Checks a tenants file's text, and names each mistake with its line."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from prefixgate.internal.config.errors import ConfigError
from prefixgate.internal.config.quotas import NAMES
from prefixgate.internal.config.tenants_schema import NAME_RULE, NO_PLAN, Budget, Key, Tenants
from prefixgate.internal.config.wording import plain_problem
from prefixgate.internal.config.yaml_file import Document, KeyPath

_ID_RULE = "must be the letter f and 16 hex digits, in lower case, as `tenant add` writes it"
_MAX_PROBLEMS = 5  # in one message


class _DocumentWithBlanks(Document):
    """Also notes the keys that have no value at all, which YAML reads as null."""

    def __init__(self, text: str) -> None:
        self.blanks: list[KeyPath] = []
        super().__init__(text)

    def _convert_mapping(self, node: Any, key_path: KeyPath) -> dict[str, Any]:
        self.blanks += [(*key_path, key.value) for key, value in node.value if value.value == ""]
        return super()._convert_mapping(node, key_path)


def checked_file(text: str) -> Tenants:
    """Returns what the text says. Raises ConfigError for anything but a wholly valid file."""
    document = _DocumentWithBlanks(text)
    if document.value is None:
        raise ConfigError("the file is empty; for no tenants, write `tenants: {}`")
    try:
        tenants = Tenants.model_validate(document.value)
    except ValidationError as error:
        problems = [_explain(detail, document) for detail in error.errors()[:_MAX_PROBLEMS]]
    else:
        checks = _conflicts, _unclear_blanks, _unusable_terms
        problems = [problem for check in checks for problem in check(tenants, document)]
    if problems:
        raise ConfigError("; ".join([*dict.fromkeys(problems)][:_MAX_PROBLEMS]))
    return tenants


def no_such_plan(plan: str, plans: Collection[str]) -> str:
    """Returns the problem of a `plan` that is not among `plans`."""
    return f"{plan[:100]!r} is not in the tenants file, which has {', '.join(plans) or 'no plans'}"


def needs_prices(models: Collection[str], budget: Budget | None = None) -> str:
    """Returns the problem of a budget that covers these models, which have no price."""
    problem = f"needs a price for {', '.join(models) or 'each model'}, under `prices`"
    if models and budget and budget.models_of:
        problem += f", as the plan's tenant {budget.models_of} has its own `models`"
    return problem


def _explain(detail: ErrorDetails, document: Document) -> str:
    key_path = detail["loc"]
    if key_path[-1:] == ("[key]",) and key_path[0] == "tenants":
        return f"{document.describe(key_path[:-1])}: a tenant's name {NAME_RULE}"
    if key_path[:1] == ("tenants",) and key_path[2:] == ("id",):
        return f"{document.describe(key_path)}: {_ID_RULE}"
    if detail["type"] == "extra_forbidden" and str(key_path[-1]).isdigit() and key_path[1:]:
        problem = "a comma ends a value here; write numbers as in 0.25 and 40000"
        key_path = key_path[:-1]
    else:
        problem = plain_problem(detail)
    return f"{document.describe(key_path)}: {problem}"


def _unclear_blanks(file: Tenants, document: _DocumentWithBlanks) -> Iterator[str]:
    """Yields each blank value that would lift a limit of a plan or of a key, or a tenant's plan.

    Its author may have meant the plan's value, or a template may have left a variable unset.
    """
    for key_path in document.blanks:
        match key_path:
            case ("plans", _, str(quota)) | ("tenants", _, "keys", _, str(quota)):
                if quota in NAMES:
                    yield f"{document.describe(key_path)}: is blank; give a value, or remove it"
            case "tenants", str(), "plan":
                yield f"{document.describe(key_path)}: is blank; name a plan, or remove it"
            case "tenants", str(name), str(quota) if name in file.tenants:
                plan = file.plans.get(file.tenants[name].plan or "")
                if plan and plan.given().get(quota) is not None:
                    yield (
                        f"{document.describe(key_path)}: is blank; remove it to take the plan's "
                        "value, or write null for no limit"
                    )


def _conflicts(tenants: Tenants, document: Document) -> Iterator[str]:
    first_use: dict[Any, KeyPath] = {}

    def repeated(value: Any, key_path: KeyPath) -> Iterator[str]:
        if (first := first_use.setdefault(value, key_path)) != key_path:
            yield f"{document.describe(key_path)}: repeats {document.describe(first)}"

    owners: dict[KeyPath, Sequence[Key]] = {("admin_keys",): tenants.admin_keys}
    for name, tenant in tenants.tenants.items():
        owners["tenants", name, "keys"] = tenant.keys
        if tenant.id:
            yield from repeated(tenant.id, ("tenants", name, "id"))
    for owner, keys in owners.items():
        for i, key in enumerate(keys):
            yield from repeated(key.sha256, (*owner, i, "sha256"))
            yield from repeated((owner, key.id), (*owner, i, "id"))
    for i, prefix in enumerate(tenants.public_prefixes):
        yield from repeated(("prefix", prefix.name), ("public_prefixes", i, "name"))


def _unusable_terms(file: Tenants, document: Document) -> Iterator[str]:
    """Yields what is wrong with the plans, quotas and prices, when they are read together."""
    if NO_PLAN in file.plans:
        problem = f"needs another name, since `--plan {NO_PLAN}` takes a tenant off its plan"
        yield f"{document.describe(('plans', NO_PLAN))}: {problem}"
    for name, tenant in file.tenants.items():
        if tenant.plan and tenant.plan not in file.plans:
            problem = no_such_plan(tenant.plan, file.plans)
            yield f"{document.describe(('tenants', name, 'plan'))}: {problem}"
    for section, quotas in (("plans", file.plans), ("tenants", file.in_force)):
        for name in (name for name, quota in quotas.items() if quota.ceiling_is_too_low):
            key_path = document.describe((section, name, "max_cached_tokens_per_worker"))
            yield f"{key_path}: is below reserved_tokens_per_worker"
    for name, price in file.prices.items():
        if (price.cached_input or 0) > price.input:
            yield f"{document.describe(('prices', name, 'cached_input'))}: is above input"
    # Only a gateway knows which models "all of them" means, and it checks that.
    for budget in file.budgets():
        named = budget.key.models or budget.quota.models or ()
        if (unpriced := [m for m in named if m not in file.prices]) or not file.prices:
            yield f"{document.describe(budget.key_path)}: {needs_prices(unpriced, budget)}"
