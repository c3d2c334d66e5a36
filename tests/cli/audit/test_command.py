import functools
import json
import random

import pytest

from prefixgate.internal.cache import hashing
from prefixgate_cli.audit.senders import Probe
from prefixgate_cli.audit.verdict import auc, judge
from prefixgate_cli.tenants import editor
from prefixgate_gateway.prompt import builder
from tests.support import templates
from tests.support.cli import run, run_against
from tests.support.system import eventually, key_of


def arms(own, other, cold, hits=0, scope=None):
    rng = random.Random(0)
    means = {"own": own, "other": other, "scope": scope or cold, "cold": cold}
    return {
        arm: [Probe(rng.gauss(mean, 1), hits if arm == "other" else 0) for _ in range(40)]
        for arm, mean in means.items()
    }


@pytest.mark.parametrize(
    ("probes", "result"),
    [
        (arms(10, 20, 20), "pass"),
        (arms(10, 18, 20), "leak"),
        (arms(10, 22, 20), "leak"),
        (arms(10, 20, 20, scope=18), "leak"),
        (arms(20, 20, 20), "inconclusive"),
        (arms(20, 20, 20, hits=16), "leak"),
    ],
)
def test_the_verdict(probes, result):
    assert judge(probes)["result"] == result


@pytest.mark.parametrize(
    ("changes", "result"),
    [
        ({}, "pass"),
        ({"user": (18, 160)}, "leak"),
        ({"user": (20, 176)}, "leak"),
        ({"own": (20, 320)}, "inconclusive"),
        ({"cold": (20, 0)}, "inconclusive"),
        ({"user": (30, 0), "instructions": (30, 0)}, "unshared"),
    ],
)
def test_the_verdict_on_end_users(changes, result):
    rng = random.Random(0)
    usual = {"own": (10, 320), "user": (20, 160), "instructions": (20, 160), "cold": (30, 0)}
    probes = {
        arm: [Probe(rng.gauss(mean, 1), cached) for _ in range(40)]
        for arm, (mean, cached) in (usual | changes).items()
    }
    assert judge(probes)["result"] == result


def test_an_audit_of_tenants_needs_a_second_key():
    result = run("audit", "--api-key", "k")
    assert "--other-api-key (or PREFIXGATE_OTHER_API_KEY) is required" in result.stderr


def test_the_interval_is_seldom_wrong_about_equal_arms():
    assert auc([1, 3], [2, 3])[0] == 0.625
    rng = random.Random(0)
    samples = ([rng.random() for _ in range(40)] for _ in range(2000))
    intervals = [auc(each[:20], each[20:])[1:] for each in samples]
    assert sum(not low <= 0.5 <= high for low, high in intervals) <= 6


@pytest.mark.slow
async def test_two_tenants_pass_and_two_keys_of_one_tenant_leak(start):
    # A cold prefix takes eight slow steps and a warm one takes one, well clear of any noise.
    system = await start(step_tokens=16, model_free_step_seconds=0.006)
    options = ("audit", "--words", 40, "--rounds", 16, "--other-api-key")
    passed = await run_against(system, key_of("a"), *options, key_of("b"), "--json")
    report = json.loads(passed.stdout)
    assert (passed.returncode, report["result"]) == (0, "pass")
    assert [arm["hits"] for arm in report["arms"].values()] == [16, 0, 0, 0]
    assert not system.engine.kv.pool.holdings, "it should clean up"

    second_key = editor.rotate_key(system.tenants_file, "a", keep_old=True)
    await eventually(lambda: len(system.gateway.inner.access.accounts["a"].quota.keys) == 2)
    leaked = await run_against(system, key_of("a"), *options, second_key)
    assert leaked.returncode == 3
    assert "leak: " in leaked.stdout and "█" in leaked.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("api", "has_tools"), [("grpc", True), ("http", True), ("http", False)])
async def test_chats_show_nothing_across_tenants_or_scopes(
    start, tiny_model, tmp_path, api, has_tools
):
    template = templates.CALLS_IN_TAGS if has_tools else templates.PLAIN
    model = templates.copy_with(tiny_model, tmp_path / "model", template)
    # A cold chat takes eight or more slow steps, and a warm one takes one.
    system = await start(
        model=model, kv_blocks=4096, step_tokens=128, model_free_step_seconds=0.004
    )
    options = ["audit", "--probe", "chat", "--words", 256, "--rounds", 16]
    if api == "http":
        options += ["--http-url", f"{system.http_url}/v1"]
    passed = await run_against(
        system, key_of("a"), *options, "--other-api-key", key_of("b"), "--json"
    )
    report = json.loads(passed.stdout)
    assert (passed.returncode, report["result"]) == (0, "pass"), report
    assert report["arms"]["own"]["hits"] == 16
    assert ("will have no tools" in passed.stderr) != has_tools
    assert not system.engine.kv.pool.holdings, "it should clean up"


@pytest.mark.slow
@pytest.mark.parametrize(("api", "has_tools"), [("grpc", True), ("http", True), ("http", False)])
async def test_end_users_share_only_their_instructions_unless_their_tenant_says_so(
    start, tiny_model, tmp_path, api, has_tools
):
    template = templates.CALLS_IN_TAGS if has_tools else templates.PLAIN
    model = templates.copy_with(tiny_model, tmp_path / "model", template)
    # The pool holds little more than one chat. Its two halves take five or more slow steps each.
    system = await start(
        model=model,
        tenants={"a": {}, "team": {"share_between_users": True}},
        kv_blocks=192,
        step_tokens=64,
        model_free_step_seconds=0.01,
    )
    options = ["audit", "--probe", "users", "--words", 256, "--rounds", 14]
    if api == "http":
        options += ["--http-url", f"{system.http_url}/v1"]
    passed = await run_against(system, key_of("a"), *options, "--json")
    report = json.loads(passed.stdout)
    assert (passed.returncode, report["result"]) == (0, "pass"), report
    assert [arm["hits"] for arm in report["arms"].values()] == [14, 0, 14, 0]
    own, user, instructions, _ = (arm["median_cached_tokens"] for arm in report["arms"].values())
    assert own > user == instructions > 128 * 3  # A word has three bytes or more, with its space.
    assert not system.engine.kv.pool.holdings, "it should clean up"

    leaked = await run_against(system, key_of("team"), *options)
    assert leaked.returncode == 3
    assert "leak: another end user's chat can be told" in leaked.stdout


@pytest.mark.slow
async def test_end_users_are_audited_in_the_store_and_unshared_instructions_are_no_leak(
    start, folder_store, monkeypatch
):
    # The loaded instructions save only four steps, which must stand out on a busy machine.
    system = await start(
        **folder_store.settings() | {"kv_blocks": 96}, step_tokens=64, model_free_step_seconds=0.03
    )
    options = ("audit", "--probe", "users", "--words", 200, "--rounds", 16)
    passed = await run_against(system, key_of("a"), *options, "--displace-words", 600, "--json")
    report = json.loads(passed.stdout)
    assert (passed.returncode, report["result"]) == (0, "pass"), report
    counts = [(arm["hits"], arm["loaded"]) for arm in report["arms"].values()]
    assert counts == [(16, 16), (0, 16), (16, 16), (0, 0)]
    assert not folder_store.objects(), "it should clean up"

    monkeypatch.setattr(builder, "count_instruction_tokens", lambda *_: 0)
    unshared = await run_against(system, key_of("a"), *options)
    assert unshared.returncode == 5
    assert "user 0, instructions 0, cold 0\nunshared: " in unshared.stdout


@pytest.mark.slow
async def test_a_gateway_that_ignores_scopes_is_found_out(start, monkeypatch):
    system = await start(step_tokens=16, model_free_step_seconds=0.002)
    namespace_key = hashing.namespace_key
    monkeypatch.setattr(
        hashing,
        "namespace_key",
        lambda secret, tenant, _, *rest: namespace_key(secret, tenant, "", *rest),
    )
    options = ("--probe", "chat", "--words", 1, "--rounds", 10, "--other-api-key", key_of("b"))
    leaked = await run_against(system, key_of("a"), "audit", *options)
    assert leaked.returncode == 3
    assert "leak: another scope's prefix can be told" in leaked.stdout


@pytest.mark.slow
async def test_an_http_refusal_is_reported_as_one(start):
    system = await start()
    options = ("--http-url", f"{system.http_url}/v1", "--other-api-key", "wrong")
    refused = await run_against(system, key_of("a"), "audit", *options)
    assert (refused.returncode, "UNAUTHENTICATED" in refused.stderr) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize("tier", ["host", "store"])
async def test_prefixes_that_lie_only_in_a_lower_tier_are_audited(start, folder_store, tier):
    settings = folder_store.settings() if tier == "store" else {"kv_host_bytes": "256KiB"}
    # A cold prefix takes ten steps. One whose first 256 tokens are kept takes two.
    system = await start(
        **settings | {"kv_blocks": 48}, step_tokens=32, model_free_step_seconds=0.004
    )
    options = ("audit", "--words", 100, "--rounds", 14, "--displace-words", 300, "--other-api-key")
    passed = await run_against(system, key_of("a"), *options, key_of("b"), "--json")
    report = json.loads(passed.stdout)
    assert (passed.returncode, report["result"]) == (0, "pass")
    loaded = 14 if tier == "store" else 0
    counts = [(arm["hits"], arm["loaded"]) for arm in report["arms"].values()]
    assert counts == [(14, loaded), (0, 0), (0, 0), (0, 0)]
    reused = functools.partial(system.workers[0].metric, "prefixgate_reused_tokens_total")
    assert await reused(tier=tier, tenant="a") == await reused() >= 14 * 256
    assert not folder_store.objects(), "it should clean up"

    second_key = editor.rotate_key(system.tenants_file, "a", keep_old=True)
    await eventually(lambda: len(system.gateway.inner.access.accounts["a"].quota.keys) == 2)
    leaked = await run_against(system, key_of("a"), *options, second_key)
    assert leaked.returncode == 3
    assert f"from the store: own {loaded}, other {loaded}, scope 0, cold 0" in leaked.stdout


@pytest.mark.slow
async def test_displacing_waits_out_a_token_rate_and_says_when_nothing_was_kept(start, monkeypatch):
    limited = {"tokens_per_minute_per_gateway": 60_000}
    system = await start(tenants={"a": {}, "b": limited}, kv_blocks=48)
    account = system.gateway.inner.access.accounts["b"]
    admit, debts = account.admit, [61_000]

    def admit_in_debt_at_first(*arguments):
        account.charge(debts.pop() if debts else 0)
        return admit(*arguments)

    monkeypatch.setattr(account, "admit", admit_in_debt_at_first)
    options = ("--words", 20, "--rounds", 10, "--displace-words", 300)
    result = await run_against(
        system, key_of("a"), "audit", *options, "--other-api-key", key_of("b")
    )
    assert await system.gateway.metric("prefixgate_rejections_total", reason="token_rate")
    assert (result.returncode, "no tier gave back" in result.stdout) == (4, True)
