"""The number of series stays bounded, and the manual lists every metric."""

import pickle
import re

import httpx
import pytest
from prometheus_client import generate_latest

from prefixgate import AsyncClient, Error
from prefixgate_gateway.telemetry.metrics import GatewayMetrics
from prefixgate_worker.api.metrics import EngineCollector
from prefixgate_worker.policy.events import Cause, Dropped
from tests.support.needs import ROOT
from tests.support.system import GREEDY, B, cached, eventually, parse_metrics, tokens, write_tenants


def total(samples, name):
    return sum(sample.value for sample in samples if sample.name == name)


def tenant_labels(samples):
    return {sample.labels["tenant"] for sample in samples if "tenant" in sample.labels}


async def test_ten_thousand_tenants_make_no_more_series_than_a_hundred(start):
    """The metrics alone, since as many real requests would take too long."""
    system = await start(tenants={"t0": {}}, max_tenant_labels=20)
    engine = system.engine
    gateway, worker = GatewayMetrics("m", 20), EngineCollector(*system.workers[0].inner)
    sizes = []
    for first in range(0, 10_000, 100):
        for n in range(first, first + 100):
            gateway.of(f"t{n}").prompt_tokens.inc(n)
            engine.stats.dropped(Dropped(f"t{n}", b"", Cause.PURGE))
        samples = [sample for family in worker.collect() for sample in family.samples]
        if first in (0, 9900):
            samples += parse_metrics(generate_latest(gateway.registry).decode())
            sizes.append(len(samples))

    assert sizes[0] == sizes[1]
    assert tenant_labels(samples) == {*(f"t{n}" for n in range(20)), "_other"}
    assert total(samples, "prefixgate_prompt_tokens_total") == sum(range(10_000))
    assert total(samples, "prefixgate_evicted_blocks_total") == 10_000


async def test_reading_a_workers_metrics_changes_nothing(start):
    system = await start(kv_blocks=20, max_tenant_labels=1)
    for n in range(6):
        await cached(system.client("ab"[n % 2]), tokens(8 * B, n))
    await system.settled()
    engine, collector = system.engine, EngineCollector(*system.workers[0].inner)

    def state():
        return pickle.dumps([engine.stats, engine.kv.pool.holdings, engine.kv.quotas.holders()])

    def read():
        return [sample for family in collector.collect() for sample in family.samples]

    before, first = state(), read()
    assert total(first, "prefixgate_evicted_blocks_total") > 20
    assert (state(), read()) == (before, first)


async def test_churned_tenants_overflow_into_one_label_and_totals_add_up(start):
    system = await start(tenants={"first": {}}, max_tenant_labels=3)
    usages = []
    for wave in range(2):
        names = [f"t{wave}-{n}" for n in range(10)]
        write_tenants(system.tenants_file, {name: {} for name in names})
        await eventually(lambda name=names[0]: name in system.gateway.inner.access.accounts)
        await eventually(lambda name=names[0]: name in system.engine.kv.quotas.tenants)
        for name in names * 2:
            client = system.client(name)
            reply = await client.generate(token_ids=tokens(2 * B + 1, 0), max_tokens=1, **GREEDY)
            usages.append(reply.usage)

    samples = await system.gateway.samples()
    assert tenant_labels(samples) == {"first", "t0-0", "t0-1", "_other"}
    assert total(samples, "prefixgate_requests_total") == 40
    assert total(samples, "prefixgate_time_to_first_token_seconds_count") == 40
    assert total(samples, "prefixgate_prompt_tokens_total") == sum(u.prompt_tokens for u in usages)
    assert total(samples, "prefixgate_cached_tokens_total") == sum(u.cached_tokens for u in usages)
    samples = await system.workers[0].samples()
    assert len(tenant_labels(samples)) == 4 and "_other" in tenant_labels(samples)
    assert total(samples, "prefixgate_tenant_held_tokens") == 10 * 2 * B
    assert total(samples, "prefixgate_evicted_blocks_total") == 10 * 2


async def test_a_tenants_counters_exist_before_its_first_request(start):
    """rate() cannot see what a counter did before its first scrape."""
    system = await start()
    for service in (system.gateway, *system.workers):
        assert tenant_labels(await service.samples()) == {"a", "b"}


async def test_unknown_keys_and_models_share_one_series_each(start):
    system = await start()
    before = len(await system.gateway.samples())
    for n in range(20):
        async with AsyncClient(system.gateway.address, f"guess-{n}") as stranger:
            with pytest.raises(Error, match="unknown API key"):
                await stranger.generate("Hello")
        with pytest.raises(Error, match="tiny"):
            await system.client().generate("Hello", model=f"model-{n}")

    assert len(await system.gateway.samples()) == before + 2
    assert await system.gateway.metric("prefixgate_requests_total", tenant="_unknown") == 20
    assert await system.gateway.metric("prefixgate_requests_total", code="NOT_FOUND") == 20


@pytest.mark.slow
async def test_the_manual_lists_exactly_the_metrics_that_are_served(stock_vllm, start, tmp_path):
    system = await start(kv_store=str(tmp_path / "store"))
    beside_vllm = await start(**stock_vllm.settings)
    await eventually(lambda: system.cache_services[0].metric("prefixgate_store_limit_bytes"))
    served = set()
    async with httpx.AsyncClient(trust_env=False) as http:
        for service in (
            system.gateway,
            *system.cache_services,
            *system.workers,
            *beside_vllm.workers,
        ):
            page = await http.get(f"http://127.0.0.1:{service.settings.metrics_port}/metrics")
            served |= set(re.findall(r"^# TYPE (prefixgate_\w+)", page.text, re.MULTILINE))
    manual = (ROOT / "docs/reference/metrics.md").read_text()
    assert set(re.findall(r"^\| `(prefixgate_\w+)`", manual, re.MULTILINE)) == served
