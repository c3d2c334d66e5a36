"""Plans and prices that do not fit a gateway, at its start and as edits while it runs."""

import pytest
from structlog.testing import capture_logs

from prefixgate.internal.config.errors import ConfigError
from prefixgate_gateway import tenant_lifecycle
from tests.e2e.billing.helpers import BY_THE_TOKEN, edit_offer, spend, write_offer
from tests.support.admin import Admin, client_with, sign_up, works
from tests.support.system import eventually, reaches

NO_WORKERS = {"workers": 0, "cache_services": 0}
REJECTED = "prefixgate_tenants_file_rejected"
BUDGETED = {"a": {"monthly_budget": 5}, "new": {}}
UNFIT = [
    (
        {"tenants": BUDGETED, "prices": {"tiny": BY_THE_TOKEN}},
        "line 10: tenants.a.monthly_budget: needs a database",
    ),
    (
        {"tenants": {"new": {}}, "private_models": ["Tiny"]},
        "private_models.0: 'Tiny' is not served, and 'tiny' would stay public",
    ),
]


def logged(lines, event):
    return [line for line in lines if line["event"] == event]


@pytest.mark.parametrize(("offer", "message"), UNFIT, ids=["budget", "private"])
async def test_a_file_that_does_not_fit_is_rejected_whole_and_stops_a_start(start, offer, message):
    system = await start(**NO_WORKERS)
    with capture_logs() as lines:
        write_offer(system, **offer)
        await reaches(system.gateway, 1, REJECTED)
    assert any(message in line.get("error", "") for line in lines)
    assert [await works(system.client(name)) for name in ("b", "new")] == [True, False]
    with pytest.raises(ConfigError, match=message):
        await system.add("gateways")
    await edit_offer(system, {"new": {}})
    await reaches(system.gateway, 0, REJECTED)
    assert [await works(system.client(name)) for name in ("b", "new")] == [False, True]


async def test_a_budget_of_the_database_never_runs_without_a_price(sell, sqlite, tiny_model):
    prices = {"one": BY_THE_TOKEN, "two": BY_THE_TOKEN}
    system = await sell(
        {"prices": prices}, models=dict.fromkeys(prices, tiny_model), database_url=sqlite.url
    )
    acme, budgeted = await sign_up(system, monthly_budget=100)
    globex, unbudgeted = await sign_up(system, "globex")
    keyed = client_with(system, (await Admin(system).create_key("globex", monthly_budget=9)).secret)
    await sign_up(system, "initech", monthly_budget=100, models=["one"])

    with capture_logs() as lines:
        await edit_offer(system, prices={"one": BY_THE_TOKEN})
        await eventually(lambda: logged(lines, "budget without a price"))
        for client in budgeted, keyed:
            assert "this model has no price" in await spend(client, 1, model="two")
            assert not await spend(client, 1, model="one")
        assert not await spend(unbudgeted, 1, model="two")
        await system.add("gateways")
    found = [(each["model"], each["such_as"]) for each in logged(lines, "budget without a price")]
    assert found == [("two", f"{acme}, {globex}")] * 2  # at the edit, and at a start


async def test_a_plans_edit_reaches_the_workers_and_its_removal_refuses_its_tenants(
    sell, sqlite, monkeypatch
):
    monkeypatch.setattr(tenant_lifecycle, "_AT_ONCE", 2)
    plans = {"free": {"reserved_tokens_per_worker": 16}, "other": {}}
    system = await sell({"plans": plans}, database_url=sqlite.url)
    admin, without_plan = Admin(system), "prefixgate_tenants_without_plan"
    clients = [(await sign_up(system, f"n{n}", plan="free"))[1] for n in range(5)]
    await admin.update_tenant("n0", plan="other")
    await admin.update_tenant("n1", reserved_tokens_per_worker=32)
    await sign_up(system, "deleted", plan="free")
    await admin.delete_tenant("deleted")

    async def reserved(expected):
        return [(await each.cache_status()).reserved_tokens for each in clients] == expected

    await eventually(lambda: reserved([0, 32, 16, 16, 16]))
    await edit_offer(system, plans=plans | {"free": {"reserved_tokens_per_worker": 64}})
    await eventually(lambda: reserved([0, 32, 64, 64, 64]))

    with capture_logs() as lines:
        await edit_offer(system, plans={"other": {}})
        assert [await works(each) for each in clients] == [True, False, False, False, False]
        assert await system.gateway.metric(without_plan) == 4
        await admin.update_tenant("n4", plan="other")
        assert await works(clients[4]) and await system.gateway.metric(without_plan) == 3
    assert [(each["plan"], each["tenants"]) for each in logged(lines, "plan is gone")] == [
        ("free", 4)
    ]
    await edit_offer(system, plans=plans)
    await eventually(lambda: reserved([0, 32, 16, 16, 0]))
    assert await system.gateway.metric(without_plan) == 0
