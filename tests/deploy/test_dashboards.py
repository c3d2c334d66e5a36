"""The dashboards' queries, on a real Prometheus that scrapes two tenants' use of two models."""

import asyncio
import itertools
import json
import math
import re
from collections import Counter

import httpx
import pytest

from docs.generator.metrics import metrics_in
from prefixgate import Error
from tests.deploy.chart import DASHBOARDS, RULES, load_yaml, run
from tests.deploy.cluster import wait_until
from tests.deploy.prometheus import Prometheus
from tests.support.needs import ROOT
from tests.support.stores import PROMPT, WHOLE, Files, written
from tests.support.system import GREEDY, B, eventually, tokens

FLEET, TENANT = DASHBOARDS["prefixgate-fleet.json"], DASHBOARDS["prefixgate-tenant.json"]
MODEL_OF = {"a": "small", "b": "large"}
PRICE = {"input": 200, "cached_input": 20, "output": 800}
OF_ALL_MODELS = {
    "workers",
    "tenants_file_rejected",
    "database_away",
    "usage_unwritten_seconds",
    "usage_journal_failing",
    "pending_erasures",
    "tenant_name_clashes",
    "budget_spent_ratio",
    "resumed_requests_total",
    "unplanned_requests_total",
    "acquire_seconds_bucket",
    "index_seconds_bucket",
    "index_errors_total",
    "worker_index_away",
    "store_bytes",
    "store_limit_bytes",
    "store_errors_total",
    "store_removed_objects_total",
    "tenant_stored_bytes",
    "tenant_store_share_bytes",
}


def queries(dashboard, title=None):
    panels = [panel for panel in dashboard["panels"] if title in (None, panel["title"])]
    return [target["expr"] for panel in panels for target in panel.get("targets", [])]


def filled(expression, tenant=None, model=".*"):
    """As Grafana would, for a time range that holds the whole test."""
    values = {"job": "prefixgate", "tenant": tenant, "__range": "1h", "__rate_interval": "1h"}
    values["model"] = model
    return re.sub(r"\$(\w+)", lambda match: values[match[1]], expression)


@pytest.mark.parametrize("dashboard", DASHBOARDS.values(), ids=DASHBOARDS)
def test_panels_do_not_overlap_and_use_only_declared_variables(dashboard):
    cells = Counter(
        cell
        for x, y, w, h in (map(panel["gridPos"].get, "xywh") for panel in dashboard["panels"])
        for cell in itertools.product(range(x, x + w), range(y, y + h))
    )
    assert set(cells.values()) == {1} and max(x for x, _ in cells) == 23
    assert len({panel["id"] for panel in dashboard["panels"]}) == len(dashboard["panels"])
    declared = {variable["name"] for variable in dashboard["templating"]["list"]}
    for expression in queries(dashboard):
        # A worker's series follow the model selector by leaving out the other models' workers.
        expression = re.sub(r"}[^{]* unless on \(instance\) [^{]*{", ", ", expression)
        for name, selector in re.findall(r"prefixgate_(\w+)({[^}]*})?", expression):
            unused = {"datasource", "model"} if name in OF_ALL_MODELS else {"datasource"}
            assert set(re.findall(r"\$(\w+)", selector)) == declared - unused, name


@pytest.mark.slow
async def test_a_worker_beside_the_plugin_has_every_series_that_a_panel_or_rule_reads(
    start_vllm, start, tmp_path
):
    text = " ".join([*queries(FLEET), *queries(TENANT), RULES.read_text()])
    of_workers = {each.name for each in metrics_in(ROOT) if each.folder.startswith("worker")}
    read = of_workers & set(re.findall(r"prefixgate_\w+", text))
    assert {"prefixgate_tenant_share_tokens", "prefixgate_store_writes_total"} <= read

    vllm = await start_vllm()
    system = await start(vllm_url=vllm.url, block_size=16, kv_store=str(tmp_path / "store"))
    await system.client().generate(token_ids=PROMPT, max_tokens=1)

    async def totals():
        found = Counter()
        for sample in await system.workers[0].samples():
            found[sample.name] += sample.value
        return found

    async def has_reported():
        found = await totals()
        rising = ("worker_busy_seconds_total", "tenant_share_tokens", "tenant_tier_tokens")
        return all(found[f"prefixgate_{name}"] > 0 for name in rising)

    await eventually(has_reported, 30)
    assert read <= (await totals()).keys()


async def add_prices_and_budgets(system):
    """Gives each tenant a budget of 50, and each key a budget of 25."""
    file = json.loads(system.tenants_file.read_text())
    for tenant in file["tenants"].values():
        tenant["monthly_budget"], tenant["keys"][0]["monthly_budget"] = 50, 25
    file["prices"] = dict.fromkeys(MODEL_OF.values(), PRICE)
    system.tenants_file.write_text(json.dumps(file))

    async def has_budgets():
        return "prefixgate_budget_spent_ratio" in {s.name for s in await system.gateway.samples()}

    await eventually(has_budgets)


async def send_traffic(system):
    """On `small`, `a` loads a prompt after a restart, and then repeats its start.

    That keeps `a` on one worker, whose device it outgrows.
    `b` overflows `large`, and then its own token rate.
    """
    usage = {"a": Counter(), "b": Counter()}

    async def send(tenant, token_ids):
        options = {"model": MODEL_OF[tenant], "max_tokens": 2, **GREEDY}
        reply = await system.client(tenant).generate(token_ids=token_ids, **options)
        usage[tenant].update(prompt=reply.usage.prompt_tokens, cached=reply.usage.cached_tokens)
        usage[tenant].update(output=reply.usage.completion_tokens)

    await send("a", PROMPT)
    small = [each for each in system.workers if each.settings.model_name == "small"]
    await written(system)
    await asyncio.gather(*(each.stop() for each in small))
    await system.serving(len(system.workers) - len(small))
    await asyncio.gather(*(each.start() for each in small))
    await system.serving(len(system.workers))
    await send("a", PROMPT)
    for n in range(12):
        await send("a", PROMPT[: 6 * B] + tokens(B + n, n))
    for n in range(40):
        await send("b", tokens(B, n % 2) + tokens(8 * B, f"b{n}"))
    with pytest.raises(Error, match="tokens_per_minute"):
        for n in range(10_000):
            await send("b", tokens(30 * B, f"flood{n}"))
    return usage


@pytest.mark.slow
async def test_every_query_has_data_and_hit_rates_equal_the_responses(
    start, group, tiny_model, tmp_path
):
    tenants = {"a": {}, "b": {"tokens_per_minute_per_gateway": 8000}}
    (dated := tmp_path / "dated.jinja").write_text("{{ strftime_now('%F') }}{{ messages }}")
    models = dict.fromkeys(MODEL_OF.values(), tiny_model)
    files = Files(tmp_path / "store")
    tiers = files.settings(kv_blocks=56, kv_host_bytes=8 * B * 4, kv_store_bytes=10**6)
    gateway = {"chat_template": f"large={dated}", "database_url": f"sqlite:///{tmp_path}/db"}
    system = await start(workers=2, tenants=tenants, models=models, **gateway, **tiers)
    await add_prices_and_budgets(system)
    services = [*system.gateways, *system.cache_services, *system.workers]
    targets = [f"127.0.0.1:{each.settings.metrics_port}" for each in services]
    job = {"job_name": "prefixgate", "static_configs": [{"targets": targets}]}
    # In threads, because the services answer scrapes on this event loop.
    prometheus = await asyncio.to_thread(Prometheus, group, [job], RULES)
    await asyncio.to_thread(wait_until, lambda: prometheus.values("sum(up)") == [len(targets)])

    usage = await send_traffic(system)

    await asyncio.to_thread(check_hit_rates, prometheus, usage)
    await asyncio.to_thread(check_queries, prometheus)
    await asyncio.to_thread(check_spending, prometheus, usage["a"])
    await asyncio.to_thread(check_tiers, prometheus, usage, files)
    await asyncio.to_thread(check_model_selector, prometheus, system)
    for target in targets:
        await asyncio.to_thread(check_page, target)


def check_hit_rates(prometheus, usage):
    total = usage["a"] + usage["b"]
    scraped = "sum(prefixgate_prompt_tokens_total)"
    wait_until(lambda: prometheus.values(scraped) == [total["prompt"]])
    rates = {tenant: each["cached"] / each["prompt"] for tenant, each in usage.items()}
    assert rates["a"] > rates["b"] > 0

    [by_tenant] = queries(FLEET, "Hit rate by tenant")
    shown = {labels["tenant"]: value for labels, value in prometheus.query(filled(by_tenant))}
    assert shown == pytest.approx(rates)
    [by_model] = queries(FLEET, "Hit rate by model")
    shown = {labels["model"]: value for labels, value in prometheus.query(filled(by_model))}
    assert shown == pytest.approx({MODEL_OF[tenant]: rate for tenant, rate in rates.items()})
    [overall] = queries(FLEET, "Hit rate")
    assert prometheus.values(filled(overall, model="small")) == [pytest.approx(rates["a"])]
    assert prometheus.values(filled(overall)) == [pytest.approx(total["cached"] / total["prompt"])]
    for tenant, title in itertools.product(rates, ["Hit rate", "Hit rate over time"]):
        [expression] = queries(TENANT, title)
        assert prometheus.values(filled(expression, tenant)) == [pytest.approx(rates[tenant])]


def check_queries(prometheus):
    expressions = {filled(q, tenant) for q in queries(FLEET) + queries(TENANT) for tenant in "ab"}
    # Every series that a rule reads or records too, since an alert on a misspelt one never fires.
    for rule in load_yaml(RULES)["groups"][0]["rules"]:
        expressions.update(re.findall(r"[\w:]+{[^}]*}", rule["expr"]))
        if "record" in rule:
            expressions.add(rule["record"])
    for expression in expressions:
        print(expression)  # The last one shown has no data.
        wait_until(lambda q=expression: any(map(math.isfinite, prometheus.values(q))), 30)

    for title in ("Why requests missed", "Evictions by cause", "Rejections by reason"):
        [expression] = queries(TENANT, title)
        wait_until(lambda q=expression: sum(prometheus.values(filled(q, "b"))) > 0, 30)

    choices = {}
    for variable in TENANT["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
        choices[variable["name"]] = {each[label] for each, _ in prometheus.query(filled(selector))}
    assert choices == {"job": {"prefixgate"}, "tenant": {"a", "b"}, "model": {"small", "large"}}


def check_spending(prometheus, used):
    def shown(title):
        # Prometheus stretches an increase by the time of the query, so this reads the totals.
        totals = [re.sub(r"increase|\brate", "last_over_time", q) for q in queries(TENANT, title)]
        return [value for each in totals for value in prometheus.values(filled(each, "a"))]

    saved = used["cached"] * (PRICE["input"] - PRICE["cached_input"]) / 10**6
    spent = (used["prompt"] * PRICE["input"] + used["output"] * PRICE["output"]) / 10**6 - saved
    assert shown("Budget spent") == [pytest.approx(spent / 50)]
    assert sorted(shown("Budgets over time")) == pytest.approx([spent / 50, spent / 25])
    assert shown("Spent") + shown("Saved by the cache") == pytest.approx([spent, saved])
    assert shown("Spend and savings") == pytest.approx([3600 * spent, 3600 * saved])


def check_tiers(prometheus, usage, files):
    def shown(dashboard, title, label=None):
        series = [prometheus.query(filled(q, "a")) for q in queries(dashboard, title)]
        return {
            each.get(label, n): value for n, found in enumerate(series) for each, value in found
        }

    loaded = shown(FLEET, "Loaded tokens by tenant", "tenant")
    assert loaded == pytest.approx({"a": WHOLE / usage["a"]["prompt"], "b": 0})
    wait_until(lambda: shown(FLEET, "Stored bytes and limit") == {0: files.used_bytes(), 1: 10**6})
    assert shown(TENANT, "Stored bytes and share") == {0: files.used_bytes("a"), 1: 10**6 / 2}
    assert shown(TENANT, "Reused tokens by tier", "tier").keys() == {"device", "host", "store"}
    held = shown(TENANT, "Tokens held by tier", "tier")
    assert held["host"] and sum(held.values()) == shown(TENANT, "Tokens held and share")[0]


def check_model_selector(prometheus, system):
    def shown(title, model, label):
        [expression] = queries(FLEET, title)
        return {each[label]: v for each, v in prometheus.query(filled(expression, model=model))}

    for model in ("small", "large", ".*"):
        workers = [w.settings for w in system.workers if re.fullmatch(model, w.settings.model_name)]
        instances = {f"127.0.0.1:{each.metrics_port}" for each in workers}
        assert shown("Busy", model, "instance").keys() == instances
        assert sum(shown("Pool", model, "state").values()) == 64 * len(workers)
    assert shown("Workers serving by model", ".*", "model") == {"small": 2, "large": 2}


def check_page(target):
    page = httpx.get(f"http://{target}/metrics", trust_env=False)
    run("promtool", "check", "metrics", input=page.raise_for_status().text)
