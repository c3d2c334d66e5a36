"""The invoice against what callers were told, in arithmetic that shares nothing with the code."""

import asyncio
import json
import random
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import httpx
import pytest

from prefixgate_gateway.tenants import meter
from tests.e2e.billing.helpers import (
    BY_THE_TOKEN,
    costs_in,
    edit_offer,
    is_spent,
    key,
    spend,
    spending_rows,
)
from tests.support.admin import Admin, client_with
from tests.support.system import GREEDY, B, eventually, key_of, tokens

NUM_CALLERS = 16
TENANTS = {"a": {"plan": "paid", "keys": [key("a1"), key("a2")]}, "b": {"keys": [key("b1")]}}
PLANS = {"paid": {"monthly_budget": 10**9}}
OLD_PRICES = {
    "one": {"input": "0.199999", "cached_input": "0.000007", "output": "0.8"},
    "best": {"input": "3.1", "output": "15.000001"},  # by an alias, and without a discount
}
NEW_PRICES = {
    "one": {"input": "0.15", "cached_input": "0", "output": "0.600003"},
    "two": {"input": "48500.123457", "cached_input": "4850.5", "output": "242000"},
}


class Traffic:
    """Mixed requests, and what each tenant, key and model should be billed for them."""

    def __init__(self, system, secrets):
        """`secrets` has the API keys, by tenant and key id."""
        self.cost, self.saved = Counter(), Counter()
        self.kinds = Counter()
        self._random, self._secrets = random.Random(32), secrets
        self._ports = [gateway.settings.http_port for gateway in system.gateways]
        self._clients = {
            (owner, n): client_with(system, secret, n)
            for owner, secret in secrets.items()
            for n in range(len(self._ports))
        }
        self._http = httpx.AsyncClient(trust_env=False, timeout=90)
        system.closing(self._http.aclose)

    async def send(self, count, prices):
        prices = {name.replace("best", "two"): price for name, price in prices.items()}
        numbers = iter(range(count))

        async def caller():
            for _ in numbers:
                await self._send_one(prices)

        await asyncio.gather(*(caller() for _ in range(NUM_CALLERS)))

    async def _send_one(self, prices):
        rng = self._random
        owner, gateway = rng.choice([*self._clients])
        name = rng.choice(["one", "two", "best"])
        shared, own = tokens(3 * B, rng.randrange(6)), tokens(rng.randrange(3 * B), rng.random())
        request = {"model": name, "max_tokens": rng.randint(1, 4), "n": rng.choice([1, 1, 1, 3])}
        kind = rng.choices(["grpc", "uncached", "warm", "http", "events"], [12, 2, 2, 1, 1])[0]
        client = self._clients[owner, gateway]
        if kind == "warm":  # It pays for the tokens that it computes, and no others.
            warm = await client.warm(token_ids=shared + own, model=name)
            counts = warm.warmed_tokens - warm.usage.cached_tokens, 0, 0
        elif kind in ("http", "events"):
            body = {"prompt": shared + own, **request, **GREEDY}
            counts = await self._post(owner, gateway, body, stream=kind == "events")
        else:
            request["bypass_cache"] = kind == "uncached"
            usage = (await client.generate(token_ids=shared + own, **request, **GREEDY)).usage
            counts = usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens
        model = name.replace("best", "two")
        self.kinds[kind] += 1
        self._bill((*owner, model), prices[model], *counts)

    async def _post(self, owner, gateway, body, stream):
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        url = f"http://127.0.0.1:{self._ports[gateway]}/v1/completions"
        headers = {"authorization": f"Bearer {self._secrets[owner]}"}
        text = (await self._http.post(url, json=body, headers=headers)).raise_for_status().text
        usage = json.loads(text.split("data: ")[-2] if stream else text)["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return usage["prompt_tokens"], cached, usage["completion_tokens"]

    def _bill(self, line, price, prompt, cached, completion):
        full, output = (Fraction(price[name]) / 1_000_000 for name in ("input", "output"))
        reduced = Fraction(price.get("cached_input", price["input"])) / 1_000_000
        self.cost[line] += (prompt - cached) * full + cached * reduced + completion * output
        self.saved[line] += cached * (full - reduced)


async def ledger(system):
    """Returns the rows, after every gateway has written what it has."""
    return [await Admin(system, n).usage() for n in range(len(system.gateways))][-1]


def invoice(rows, column):
    lines = Counter()
    for row in rows:
        lines[row.tenant, row.key_id, row.model] += Fraction(getattr(row, column))
    return lines


@pytest.mark.parametrize(
    ("database", "num_requests"),
    [
        ("sqlite", 400),
        pytest.param("postgresql", 400, marks=pytest.mark.slow),
        pytest.param("postgresql", 100_000, marks=[pytest.mark.long, pytest.mark.timeout(1800)]),
    ],
    indirect=["database"],
)
async def test_the_invoice_equals_the_callers_usage_over_a_change_of_prices(
    sell, database, tiny_model, monkeypatch, num_requests
):
    def set_hour(hour):
        now = datetime.now(UTC).replace(hour=hour).timestamp()
        monkeypatch.setattr(meter, "time", SimpleNamespace(time=lambda: now))

    offer = {"tenants": TENANTS, "plans": PLANS}
    settings = {"models": {"one": tiny_model, "two": tiny_model}, "model_alias": ["best=two"]}
    system = await sell(
        offer | {"prices": OLD_PRICES}, 2, database_url=database.url, kv_blocks=1024, **settings
    )
    await Admin(system).create_tenant("acme", plan="paid")
    made = await Admin(system).create_key("acme", monthly_budget=10**9)
    await Admin(system, 1).list_tenants()  # It reads the database first.
    secrets = {(name[0], name): key_of(name) for name in ("a1", "a2", "b1")}
    traffic = Traffic(system, secrets | {("acme", made.id): made.secret})

    set_hour(1)
    await traffic.send(num_requests // 4, OLD_PRICES)
    first_hour = await ledger(system)
    set_hour(2)  # This hour's rows have both prices.
    await traffic.send(num_requests // 4, OLD_PRICES)
    before = await ledger(system)
    await edit_offer(system, **offer, prices=NEW_PRICES)
    assert await ledger(system) == before
    await traffic.send(num_requests // 2, NEW_PRICES)

    rows = await ledger(system)
    assert invoice(rows, "cost") == traffic.cost and invoice(rows, "saved") == traffic.saved
    assert rows[: len(first_hour)] == first_hour
    assert spending_rows(database) == costs_in(rows)
    assert len(+traffic.cost) == len(+traffic.saved) == 8 and len(traffic.kinds) == 5
    for name, expected in ("cost", traffic.cost), ("saved", traffic.saved):
        counted = [await each.metric(f"prefixgate_{name}_total") for each in system.gateways]
        assert sum(counted) == pytest.approx(float(expected.total()), rel=1e-9)
    print(dict(traffic.kinds), *(sum(getattr(row, n) for row in rows) for n in ("cost", "saved")))


async def test_a_request_keeps_the_price_at_which_it_arrived(sell, sqlite, gate):
    tenants = {"a": {}}
    system = await sell(
        {"tenants": tenants, "prices": {"tiny": BY_THE_TOKEN}},
        database_url=sqlite.url,
        model_free_step_seconds=0.001,
    )
    held = gate(system.workers[0])
    running = asyncio.create_task(spend(system.client(), 20))
    await eventually(lambda: any(job.answers for job in system.gateway.inner.admission.jobs))
    await edit_offer(system, tenants, prices={"tiny": {"input": 0, "output": 100_000_000}})
    held.open()
    assert not await running and not await spend(system.client(), 3)
    assert sum(row.cost for row in await ledger(system)) == 20 + 3 * 100


async def test_amounts_beyond_64_bits_of_picos_stay_exact(sell, database):
    """As a large customer's are in rupiah. 2^64 picos are 18 million."""
    price = {"input": "99999999.999999", "cached_input": "1234567.000001", "output": "100000000"}
    offer = {"tenants": {"a": {"monthly_budget": 25_000_000}}, "prices": {"tiny": price}}
    system = await sell(offer, database_url=database.url)
    client, prompt, cost, saved = system.client(), tokens(100 * B + 1, 1), 0, 0
    for bypass in [False] * 130 + [True] * 130:
        usage = (await client.generate(token_ids=prompt, max_tokens=1, bypass_cache=bypass)).usage
        saved += usage.cached_tokens * Decimal("98.765432999998")
        cost += usage.prompt_tokens * Decimal("99.999999999999") + 100 * usage.completion_tokens
    rows = await ledger(system)
    assert sum(row.cost for row in rows) == cost - saved > 2**64 / 10**12
    assert sum(row.saved for row in rows) == saved > 2**64 / 10**12
    assert sum(spending_rows(database).values()) == cost - saved

    await system.gateway.stop()
    await system.gateway.start()
    offer["tenants"]["a"]["monthly_budget"] = str(cost - saved)
    await edit_offer(system, **offer)
    assert is_spent(await spend(system.client(), 1))
