"""Monthly budgets: at the door, while answers run, over gateways, and through failures."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx
import openai
import pytest
from structlog.testing import capture_logs

from prefixgate.internal.config.money import PICOS
from prefixgate_gateway.database import directory, ledger
from prefixgate_gateway.tenants import budgets, meter, spending
from tests.e2e.billing.helpers import (
    BY_THE_TOKEN,
    costs_in,
    edit_offer,
    is_spent,
    key,
    spend,
    spending_rows,
    write_offer,
)
from tests.support.admin import Admin, client_with, refusal, sign_up, succeeds, works
from tests.support.process_system import ProcessSystem
from tests.support.system import GREEDY, B, eventually, key_of, tokens

PRICES = {"tiny": BY_THE_TOKEN}
RATIO = "prefixgate_budget_spent_ratio"
slow = pytest.mark.slow


def offer(budget):
    return {"tenants": {"a": {"monthly_budget": budget}, "b": {}}, "prices": PRICES}


def known(gateway, tenant="a"):
    """What a gateway takes the tenant to have spent in this month."""
    return gateway.inner.database.spending.of_tenant(spending.this_month(), tenant) / PICOS


async def all_know(system, amount, tenant="a"):
    await eventually(lambda: all(known(each, tenant) == amount for each in system.gateways))


async def refused_everywhere(system, name="a"):
    gateways = range(len(system.gateways))
    return all([is_spent(await spend(system.client(name, n), 1)) for n in gateways])


@pytest.fixture
def door_only(monkeypatch):
    """Ends no running answer. One that spends the last of a budget could be ended, or not."""
    monkeypatch.setattr(budgets, "CATCH_UP_SECONDS", 3600)


@pytest.fixture
def clock(monkeypatch):
    """Sets the time by which gateways in this process choose the hour and the month."""

    def clock(*moment):
        now = datetime(*moment, tzinfo=UTC).timestamp
        stopped = SimpleNamespace(time=now, gmtime=time.gmtime, strftime=time.strftime)
        monkeypatch.setattr(meter, "time", stopped)
        monkeypatch.setattr(spending, "time", stopped)

    return clock


@slow
async def test_64_streams_pass_the_budget_by_under_5_seconds_of_their_spending(sell, database):
    step_seconds, num_streams = 0.05, 64
    budget = num_streams * 70
    settings = {"model_free_step_seconds": step_seconds, "kv_blocks": 8000}
    system = await sell(
        offer(budget), 3, database_url=database.url, max_running_requests=64, **settings
    )
    clients, arrivals = [system.client("a", n) for n in range(3)], []

    async def read(client):
        async for delta in client.stream(token_ids=[5], max_tokens=1500, **GREEDY):
            arrivals.extend([time.monotonic()] * len(delta.token_ids))

    ends = await asyncio.gather(*(refusal(read(clients[n % 3])) for n in range(num_streams)))
    assert all(map(is_spent, ends))
    spent = [sum(row.cost for row in await Admin(system, n).usage()) for n in range(3)][-1]
    per_second = budget / (arrivals[budget - 1] - arrivals[0])
    print(f"passed by {spent - budget}, which is {float(spent - budget) / per_second:.2f} s")
    assert spent >= len(arrivals)
    # A slower machine spends less in a second than the worker's pace allows.
    assert 0 <= spent - budget <= 5 * num_streams / step_seconds
    assert await refused_everywhere(system)
    assert await system.gateway.metric("prefixgate_rejections_total", reason="budget") == 22 + 1


async def test_gateways_add_up_and_remember_until_the_month_turns(
    sell, database, quick_ledger, door_only, clock
):
    clock(2026, 12, 31, 23, 59, 59)
    system = await sell(offer(30), 3, database_url=database.url)
    for n in range(3):
        assert not await spend(system.client("a", n), 10)
        await all_know(system, 10 * (n + 1))
    assert await spend(system.client(), 1) == (
        "RESOURCE_EXHAUSTED: your monthly budget of 30 is spent. "
        "It starts again on 2027-01-01, at 00:00 UTC"
    )
    assert is_spent(await refusal(system.client().warm(token_ids=tokens(B, 1))))
    assert await refused_everywhere(system) and not await spend(system.client("b"), 7)
    assert await works(system.client()) and await succeeds(system.client().purge())

    await asyncio.gather(*(each.stop() for each in system.gateways))
    for gateway in system.gateways:
        await gateway.start()
        assert known(gateway) == 30  # already before its first request
    await system.serving(1)
    assert await refused_everywhere(system)

    clock(2027, 1, 1)
    assert [await spend(system.client("a", n), 2) for n in range(3)] == [""] * 3
    await all_know(system, 6)
    expected = {("2026-12", "a", "k1"): 30, ("2026-12", "b", "k1"): 7, ("2027-01", "a", "k1"): 6}
    await eventually(lambda: spending_rows(database) == expected)
    assert costs_in(await Admin(system).usage()) == expected


async def test_an_answer_that_runs_into_the_next_month_is_held_to_the_month_of_its_bill(
    sell, sqlite, clock
):
    clock(2028, 2, 29, 23, 59, 59)
    system = await sell(offer(20), database_url=sqlite.url, model_free_step_seconds=0.005)
    stream = system.client().stream(token_ids=[5], max_tokens=1500, **GREEDY)

    async def read():
        async for _ in stream:
            clock(2028, 3, 1)

    assert "starts again on 2028-03-01" in await refusal(read())
    assert not await spend(system.client(), 1)


async def test_a_raise_of_its_plans_budget_or_its_own_restores_a_tenant(sell, sqlite, door_only):
    def plans(budget):
        return {"plans": {"paid": {"monthly_budget": budget}}, "prices": PRICES}

    tenants = {"a": {"plan": "paid"}}
    system = await sell({"tenants": tenants, **plans(3)}, database_url=sqlite.url)
    clients = [system.client(), (await sign_up(system, plan="paid"))[1]]
    for client in clients:
        assert not await spend(client, 3) and is_spent(await spend(client, 1))
    await edit_offer(system, tenants, **plans("3.000000000001"))
    for client in clients:
        assert not await spend(client, 1) and is_spent(await spend(client, 1))

    await Admin(system).update_tenant("acme", monthly_budget=10_000)
    assert not await spend(clients[1], 1) and is_spent(await spend(clients[0], 1))


async def test_a_cut_in_the_budget_ends_the_running_answers(sell, sqlite):
    system = await sell({"prices": PRICES}, database_url=sqlite.url, model_free_step_seconds=0.02)
    _, client = await sign_up(system)
    running = asyncio.create_task(spend(client, 1500))
    await eventually(system.engine.requests)
    await Admin(system).update_tenant("acme", monthly_budget=0)
    assert "budget of 0 is spent" in await running


async def test_a_keys_budget_is_apart_from_its_tenants(sell, database, quick_ledger, door_only):
    keys = [key("small", monthly_budget=5), key("large", monthly_budget=1000)]
    tenants = {"a": {"monthly_budget": 20, "keys": keys}}
    system = await sell({"tenants": tenants, "prices": PRICES}, 2, database_url=database.url)
    admin = Admin(system)
    await admin.create_tenant("acme", monthly_budget=20)
    made = [await admin.create_key("acme", monthly_budget=amount) for amount in (5, 1000)]
    await Admin(system, 1).list_tenants()  # It reads the database first.
    for secrets, tenant in (
        ([key_of("small"), key_of("large")], "a"),
        ([each.secret for each in made], f"acme.{(await admin.get_tenant('acme')).id}"),
    ):
        small, large = ([client_with(system, each, n) for n in range(2)] for each in secrets)
        assert not await spend(large[0], 10) and not await spend(small[0], 5)
        await all_know(system, 15, tenant)
        for client in small:
            assert "this API key's monthly budget of 5 is spent" in await spend(client, 1)
        assert not await spend(large[1], 5)
        assert "your monthly budget of 20 is spent" in await spend(large[1], 1)


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's /v1/completions
async def test_every_route_ends_with_insufficient_quota_and_openai_does_not_retry(sell, sqlite):
    settings = {"database_url": sqlite.url, "model_free_step_seconds": 0.01, "kv_blocks": 2000}
    system, sent = await sell(offer(10**6), **settings), []

    async def note(request):
        sent.append(request)

    http = httpx.AsyncClient(trust_env=False, event_hooks={"request": [note]})
    api = openai.AsyncOpenAI(
        base_url=f"{system.http_url}/v1", api_key=key_of("a"), http_client=http
    )
    system.closing(api.close)
    routes = [
        (api.chat.completions, {"messages": [{"role": "user", "content": "Hi"}]}),
        (api.completions, {"prompt": "Hi", "max_tokens": 1500}),
        (api.responses, {"input": "Hi"}),
    ]

    def call(route, body, stream):
        return route.create(model="tiny", stream=stream, extra_body={"ignore_eos": True}, **body)

    async def refused(route, body, stream=False):
        with pytest.raises(openai.RateLimitError) as caught:
            await call(route, body, stream)
        error = caught.value
        assert (error.type, error.code) == ("insufficient_quota",) * 2
        assert "retry-after" not in error.response.headers

    streams = [await call(route, body, True) for route, body in routes]
    wholes = asyncio.gather(*(refused(route, body) for route, body in routes))
    await eventually(lambda: wholes.done() or len(system.engine.requests()) == 6)
    await edit_offer(system, **offer(1))
    await wholes
    for stream in streams[:2]:
        with pytest.raises(openai.APIError) as caught:
            async for _ in stream:
                pass
        assert caught.value.code == "insufficient_quota"
    last = [event async for event in streams[2]][-1]
    assert (last.type, last.response.error.code) == ("response.failed", "insufficient_quota")

    for route, body in routes:
        await refused(route, body)
        await refused(route, body, stream=True)
    assert len(sent) == 12 and api.max_retries > 0
    await system.settled()


async def test_the_gauge_and_one_line_of_the_log_tell_that_a_budget_is_nearly_spent(sell, sqlite):
    keys = [key("a"), key("low", monthly_budget=10), key("high", monthly_budget=1000)]
    tenants = {"a": {"monthly_budget": 100, "keys": keys}, "b": {}}
    system = await sell({"tenants": tenants, "prices": PRICES}, database_url=sqlite.url)

    async def ratios():
        samples = [each for each in await system.gateway.samples() if each.name == RATIO]
        return {(each.labels["tenant"], each.labels["owner"]): each.value for each in samples}

    def warnings():
        found = (line for line in lines if line["event"] == "budget nearly spent")
        return [(line["tenant"], line["key_id"], line["spent"], line["budget"]) for line in found]

    assert await ratios() == {("a", "tenant"): 0, ("a", "key"): 0}
    with capture_logs() as lines:
        for name, amount in ("low", 5), ("high", 70), ("b", 100), ("a", 4):
            assert not await spend(system.client(name), amount)
        assert await ratios() == {("a", "tenant"): 0.79, ("a", "key"): 0.5} and not warnings()
        for _ in range(3):
            assert not await spend(system.client(), 1)
    assert warnings() == [("a", "", "80", "100")]
    assert await ratios() == {("a", "tenant"): 0.82, ("a", "key"): 0.5}


async def test_without_the_database_each_gateway_counts_its_own_and_then_nothing_twice(
    sell, database, quick_ledger, door_only
):
    system = await sell(offer(100), 2, database_url=database.url)
    first, second = system.client("a", 0), system.client("a", 1)
    await spend(first, 40)
    await all_know(system, 40)
    async with database.away():
        assert not await spend(first, 60) and is_spent(await spend(first, 1))
        assert not await spend(second, 30)
        assert [*map(known, system.gateways)] == [100, 70]
    await all_know(system, 130)
    assert await refused_everywhere(system) and [*spending_rows(database).values()] == [130]


async def test_a_gateway_that_starts_before_its_database_serves_nobody_until_it_knows_the_month(
    sell, sqlite, door_only, monkeypatch
):
    monkeypatch.setattr(directory, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(ledger, "READ_SECONDS", 3600)
    system = await sell({"prices": PRICES}, database_url=sqlite.url)
    _, client = await sign_up(system, monthly_budget=5)
    assert not await spend(client, 5)
    await system.gateway.stop()
    sqlite.execute("ALTER TABLE prefixgate_spending RENAME TO unreadable")
    await system.gateway.start()
    assert "has not reached its database" in await spend(client, 1)
    sqlite.execute("ALTER TABLE unreadable RENAME TO prefixgate_spending")
    await eventually(lambda: works(client))
    assert is_spent(await spend(client, 1))


async def test_a_write_whose_reply_is_lost_counts_once(sell, sqlite, monkeypatch):
    monkeypatch.setattr(ledger, "WRITE_SECONDS", 3600)
    system = await sell(offer(100), database_url=sqlite.url)
    database = system.gateway.inner.database._database
    transact = database.transact

    async def losing_replies(work, **options):
        result = await transact(work, **options)
        if options.get("writes"):
            raise ledger.DatabaseUnavailable
        return result

    with monkeypatch.context() as patch:
        patch.setattr(database, "transact", losing_replies)
        await spend(system.client(), 60)
        assert not await succeeds(Admin(system).usage())  # It writes first.
        await system.gateway.inner.database.ledger.read_spending()
        assert [*spending_rows(sqlite).values()] == [60] and known(system.gateway) == 60
    assert [row.cost for row in await Admin(system).usage()] == [60]
    await system.gateway.inner.database.ledger.read_spending()
    assert known(system.gateway) == 60


async def test_a_restore_loses_no_spending_and_counts_none_twice(sell, database, monkeypatch):
    monkeypatch.setattr(ledger, "WRITE_SECONDS", 3600)
    monkeypatch.setattr(ledger, "READ_SECONDS", 3600)
    system = await sell(offer(100), 2, database_url=database.url)

    async def exchange():
        for n in range(2):
            await Admin(system, n).usage()  # It writes first.
        for gateway in system.gateways:
            await gateway.inner.database.ledger.read_spending()
        return [*map(known, system.gateways)]

    await spend(system.client("a", 0), 10)
    assert await exchange() == [10, 10]
    backup = await asyncio.to_thread(database.dump)
    await spend(system.client("a", 0), 20)
    assert await exchange() == [30, 30]

    # As many writes follow the restore as it has lost, before any gateway looks.
    await asyncio.to_thread(database.restore, backup)
    await spend(system.client("a", 0), 40)
    assert await exchange() == [70, 70]

    await asyncio.to_thread(database.restore, backup)
    await system.gateways[1].inner.database.ledger.read_spending()
    assert known(system.gateways[1]) == 10
    assert await exchange() == [70, 70]
    assert spending_rows(database) == costs_in(await Admin(system).usage())


@slow
async def test_usage_that_killed_gateways_left_in_their_journals_counts_from_the_start(
    group, redis_url, tiny_model, sqlite
):
    settings = {"model": tiny_model, "redis_url": redis_url, "database_url": sqlite.url}
    system = ProcessSystem(group, ("gateways",), **settings)
    write_offer(system, **offer(20))
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(system.stop)
        await system.start(workers=1, gateways=2, cache_services=1)
        async with sqlite.away():
            assert [await spend(system.client("a", n), 10) for n in range(2)] == ["", ""]
            await asyncio.gather(*(each.stop() for each in system.gateways))
        assert not spending_rows(sqlite)
        for n, gateway in enumerate(system.gateways):
            await gateway.start()
            assert is_spent(await spend(system.client("a", n), 1))
        assert [*spending_rows(sqlite).values()] == [20]
