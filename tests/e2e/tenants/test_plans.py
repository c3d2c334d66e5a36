"""Plans, a tenant's own quotas and keys' quotas, through the admin API and its client."""

from decimal import Decimal

import grpc
import httpx
import pytest

from prefixgate import AdminClient, KeyQuotas
from prefixgate.internal.config.quotas import KeyQuota
from tests.e2e.billing.helpers import edit_offer
from tests.e2e.tenants.offer import FREE, OFFER
from tests.support.admin import Admin, client_with, refusal, sign_up, works
from tests.support.load import ask
from tests.support.ports import free_port
from tests.support.system import GREEDY, B, cached, eventually, reaches, tokens

PROMPT = tokens(3 * B + 1, 1)
only_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)


async def set_plans(system, **plans):
    await edit_offer(system, **OFFER | {"plans": plans})


async def answer_length(client):
    return len((await client.generate(token_ids=PROMPT, max_tokens=20, **GREEDY)).token_ids)


def test_both_forms_of_a_keys_quotas_have_the_same_fields():
    assert [*KeyQuota.model_fields] == [*KeyQuotas.__annotations__]


async def test_a_tenants_own_quotas_win_over_its_plans_even_at_their_defaults(selling):
    system = await selling()
    admin = Admin(system)
    made = await admin.create_tenant("acme", plan="free", weight=1, max_output_tokens=None)
    assert (made.plan, made.overrides) == ("free", ["weight", "max_output_tokens"])
    assert (made.weight, made.max_output_tokens) == (1, None)
    assert (made.models, str(made.monthly_budget), made.spent_this_month) == (["small"], "5.50", 0)

    await system.gateway.stop()  # What follows is read back from the database.
    await system.gateway.start()
    await system.serving(2)
    admin = Admin(system)
    assert await admin.get_tenant("acme") == made
    client = client_with(system, (await admin.create_key("acme")).secret)
    assert await answer_length(client) == 20

    inherited = await admin.update_tenant("acme", inherit=["weight", "max_output_tokens"])
    assert (inherited.weight, inherited.max_output_tokens, inherited.overrides) == (3, 8, [])
    assert await answer_length(client) == 8
    assert sum(row.cost for row in await admin.usage("acme")) == Decimal("0.00003336")
    assert (await admin.get_tenant("acme")).spent_this_month == Decimal("0.00003336")


async def test_a_change_of_plan_keeps_own_quotas_and_each_change_is_in_the_history(selling):
    admin = Admin(await selling())
    await admin.create_tenant("acme", plan="free", requests_per_minute=7, monthly_budget=0.1)
    pro = await admin.update_tenant("acme", plan="pro", inherit=["monthly_budget", "weight"])
    assert (pro.weight, pro.requests_per_minute, pro.monthly_budget) == (10, 7, None)
    assert pro.max_concurrent_requests_per_gateway == 200
    assert await admin.update_tenant("acme", plan="pro", requests_per_minute=7) == pro
    await admin.update_tenant("acme", weight=10, models=("small",), monthly_budget=Decimal("1e-7"))
    alone = await admin.update_tenant("acme", plan=None)
    assert (alone.plan, alone.weight, alone.max_concurrent_requests) == (None, 10, None)
    assert [change.details for change in await admin.changes("acme")] == [
        {"plan": "free", "requests_per_minute": 7, "monthly_budget": "0.1"},
        {"plan": "pro", "inherit": ["monthly_budget"]},
        {"weight": 10, "models": ["small"], "monthly_budget": "0.0000001"},
        {"plan": ""},
    ]


async def test_a_key_has_a_label_and_narrows_its_tenants_quotas(selling):
    system = await selling()
    admin, label = Admin(system), "staging 東京 {0} %s"
    await admin.create_tenant("acme")
    quotas = {"models": ["small"], "requests_per_minute": 5, "tokens_per_minute": 900}
    made = await admin.create_key("acme", label=label, monthly_budget="2.50", **quotas)
    plain = await admin.create_key("acme")
    narrow, wide = (client_with(system, key.secret) for key in (made, plain))
    assert [[m.id for m in await each.models()] for each in (narrow, wide)] == [
        ["small"],
        ["small", "large"],
    ]
    await ask(narrow, PROMPT, 2)
    await admin.usage()  # It brings the spending up to date.

    first, second = (await admin.get_tenant("acme")).keys
    assert vars(first).items() >= (quotas | {"label": label, "id": made.id}).items()
    assert (str(first.monthly_budget), first.spent_this_month) == ("2.50", Decimal("0.0000114"))
    assert (second.label, second.models, second.monthly_budget) == ("", None, None)
    assert (made.label, made.models, second.spent_this_month) == (label, ["small"], 0)
    details = {"key_id": made.id, "expires_at": None, "label": label, "monthly_budget": "2.50"}
    assert (await admin.changes("acme"))[1].details == details | quotas


@only_sqlite
async def test_bad_terms_are_refused_by_name_and_change_nothing(selling):
    system = await selling()
    admin = Admin(system)
    before = await admin.create_tenant("acme")
    budget_problems = {
        float("nan"): "must be a finite number",
        Decimal("Infinity"): "must be a finite number",
        -1: "must be greater than or equal to 0",
        0.1 + 0.2: "may have at most 12 decimals",
        "1,5": "must be a plain number",
        "": "must be a plain number",
        5: "needs a price for large",
    }
    cases = [({"monthly_budget": value}, text) for value, text in budget_problems.items()]
    cases += [({"models": ["smal"]}, "has 'smal', which is not a model")]
    cases += [({"models": [""]}, "must not be empty"), ({"tokens_per_minute": 0}, "than 0")]
    for terms, problem in cases:
        calls = (
            admin.create_tenant("new", **terms),
            admin.update_tenant("acme", **terms),
            admin.create_key("acme", **terms),
        )
        for message in [await refusal(call) for call in calls]:
            assert message.startswith(f"INVALID_ARGUMENT: {min(terms)} ") and problem in message

    no_plan = "INVALID_ARGUMENT: plan 'gold' is not in the tenants file, which has free, pro"
    assert await refusal(admin.create_tenant("new", plan="gold")) == no_plan
    assert await refusal(admin.update_tenant("acme", plan="gold")) == no_plan
    assert "must name quotas" in await refusal(admin.update_tenant("acme", inherit=["plan"]))
    both = admin.update_tenant("acme", weight=2, inherit=["weight"])
    assert "weight is both set and inherited" in await refusal(both)
    for label in "x" * 129, "nul\0":
        assert "label must be at most 128" in await refusal(admin.create_key("acme", label=label))
    with pytest.raises(grpc.aio.AioRpcError, match="weight is a tenant's quota; a key can have"):
        await system.admin("CreateKey", tenant="acme", quotas={"weight": 2})
    assert (await admin.list_tenants())[1:] == [before]


@only_sqlite
async def test_no_change_lets_a_budget_cover_a_model_without_a_price(selling):
    admin = Admin(await selling())
    await admin.create_tenant("acme", plan="free")
    widened = admin.update_tenant("acme", models=["small", "large"])
    assert "monthly_budget needs a price for large" in await refusal(widened)
    await admin.create_key("acme", key_id="capped", monthly_budget=1)
    for change in {"plan": "pro"}, {"plan": None}, {"models": None, "monthly_budget": None}:
        problem = await refusal(admin.update_tenant("acme", **change))
        assert "the monthly_budget of the key capped needs a price for large" in problem
    await admin.revoke_key("acme", "capped")
    assert (await admin.update_tenant("acme", plan="pro")).models is None


@pytest.mark.parametrize(
    ("method", "terms", "error", "message"),
    [
        ("create_tenant", {"models": []}, ValueError, "models must not be empty"),
        ("create_key", {"models": ()}, ValueError, "models must not be empty"),
        ("update_tenant", {"models": "small"}, TypeError, "models must be a list"),
        ("create_key", {"models": iter([])}, TypeError, "models must be a list"),
        ("update_tenant", {"inherit": "weight"}, TypeError, "inherit must be a list"),
        ("update_tenant", {"plan": ""}, ValueError, "plan must not be empty"),
        ("create_key", {"weight": 2}, TypeError, "weight is not a key's quota; they are models"),
    ],
)
def test_the_client_refuses_what_the_wire_would_misread(method, terms, error, message):
    with (
        AdminClient(f"127.0.0.1:{free_port()}", "key") as admin,
        pytest.raises(error, match=message),
    ):
        getattr(admin, method)("acme", **terms)


@only_sqlite
async def test_a_plans_edit_reaches_every_gateway_and_the_workers(selling):
    system = await selling(gateways=2)
    admin, worker = Admin(system), system.workers[0]
    await admin.create_tenant("acme", plan="free")
    secret = (await admin.create_key("acme")).secret
    here, there = (client_with(system, secret, n) for n in range(2))
    _, own = await sign_up(system, "own", plan="free", weight=1, idle_ttl_seconds=None)
    await eventually(lambda: works(there))
    assert [await cached(each, PROMPT) for each in (here, own)] == [0, 0]

    async def weighs(ratio):
        name = "prefixgate_tenant_share_tokens"
        acme, other = [await worker.metric(name, tenant=each) for each in ("acme", "own")]
        return other and acme / other == pytest.approx(ratio, rel=0.05)

    await eventually(lambda: weighs(3))
    await set_plans(system, free=FREE | {"weight": 7, "max_output_tokens": 4})
    assert [await answer_length(each) for each in (here, there)] == [4, 4]
    await eventually(lambda: weighs(7))

    await set_plans(system, free=FREE | {"idle_ttl_seconds": 0.05})
    await reaches(worker, 0, "prefixgate_tenant_held_tokens", tenant="acme")
    assert await cached(own, PROMPT) == 3 * B
    assert [change.action for change in await admin.changes("acme")][1:] == ["CreateKey"]


@only_sqlite
async def test_a_tenant_whose_plan_is_gone_is_refused_until_it_has_a_plan_again(selling):
    system = await selling()
    admin, secrets = Admin(system), []
    for name in "acme", "moved":
        await admin.create_tenant(name, plan="free", weight=2)
        secrets.append((await admin.create_key(name)).secret)
    await cached(client_with(system, secrets[0]), PROMPT)
    await set_plans(system, pro={})

    async def check_refused():
        client = client_with(system, secrets[0])
        for call in client.generate("hi"), client.warm(token_ids=PROMPT), client.models():
            problem = await refusal(call)
            assert problem.startswith("PERMISSION_DENIED: the tenant's plan no longer exists")
        async with httpx.AsyncClient(trust_env=False) as http:
            url = f"{system.http_url}/v1/completions"
            headers = {"authorization": f"Bearer {secrets[0]}"}
            reply = await http.post(url, json={"prompt": "hi"}, headers=headers)
        assert (reply.status_code, reply.json()["error"]["code"]) == (403, "permission_denied")
        await reaches(system.gateway, 2, "prefixgate_tenants_without_plan")

    await check_refused()
    await system.gateway.stop()  # A gateway that never knew the plan refuses the tenant too.
    await system.gateway.start()
    await system.serving(2)
    await check_refused()

    admin = Admin(system)
    gone = await admin.get_tenant("acme")
    assert (gone.plan, gone.plan_is_gone, gone.overrides) == ("free", True, ["weight"])
    assert not (await admin.update_tenant("moved", plan="pro")).plan_is_gone
    assert await answer_length(client_with(system, secrets[1])) == 20
    await reaches(system.gateway, 1, "prefixgate_tenants_without_plan")

    await set_plans(system, pro={}, free=FREE)
    await reaches(system.gateway, 0, "prefixgate_tenants_without_plan")
    client = client_with(system, secrets[0])
    assert (await cached(client, PROMPT), await answer_length(client)) == (3 * B, 8)
