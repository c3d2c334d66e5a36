"""How the chart's services find each other."""

import socket

import pytest

from prefixgate.internal.rpc import discovery
from prefixgate_cache.connection import connect
from prefixgate_cli import check as check_command
from tests.deploy.chart import MODELS, Failed, env, expand, pods, render, workloads
from tests.deploy.hook import check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("cache_seconds", [None, 0, 900])
def test_a_new_pod_is_available_only_once_every_caller_can_have_found_it(cache_seconds):
    values = () if cache_seconds is None else ("--set", f"dns.cacheSeconds={cache_seconds}")
    found_within = (30 if cache_seconds is None else cache_seconds) + discovery.POLL_SECONDS
    specs = {part: each["spec"] for part, each in workloads(render(*MODELS, *values)).items()}
    assert "minReadySeconds" not in specs.pop("gateway") | specs.pop("redis")
    assert len(specs) == 4
    for spec in specs.values():
        assert found_within < spec["minReadySeconds"] <= found_within + 5
        assert spec["progressDeadlineSeconds"] > spec["minReadySeconds"] + 600


@pytest.mark.parametrize("domain", ["cluster.local", "corp.test", "corp.test."])
def test_the_services_look_up_absolute_names(domain, monkeypatch):
    rendered = pods(*MODELS, "--set", f"dns.clusterDomain={domain}")
    variables = {part: env(pod) for part, pod in rendered.items()}
    suffix = f".llm.svc.{domain.removesuffix('.')}."
    assert variables["gateway"]["PREFIXGATE_WORKER_ADDRESSES"].split(",") == [
        f"pg-prefixgate-{part}{suffix}:50053"
        for part in ("worker", "worker-large-8b", "worker-idle")
    ]
    caches = {variables[part]["PREFIXGATE_CACHE_ADDRESSES"] for part in ("gateway", "worker-idle")}
    assert caches == {f"pg-prefixgate-cache-service{suffix}:50052"}


@pytest.fixture
def resolver(tmp_path, monkeypatch):
    monkeypatch.setattr(check_command, "RESOLVER_FILE", tmp_path / "resolv.conf")
    return check_command.RESOLVER_FILE


@pytest.mark.parametrize("namespace", ["llm", "svc"])
def test_the_hook_refuses_another_clusters_domain_and_names_the_right_one(resolver, namespace):
    resolver.write_text(f"search {namespace}.svc.corp.test svc.corp.test corp.test\n")
    with pytest.raises(Failed, match=r"not cluster\.local\. .* set dns\.clusterDomain=corp\.test$"):
        check()
    check("--set", "dns.clusterDomain=corp.test.")


def test_the_hook_takes_any_domain_where_it_cannot_tell(resolver):
    check("--set", "dns.clusterDomain=corp.test")
    resolver.write_text("search office.test\nnameserver 127.0.0.1\n")
    check("--set", "dns.clusterDomain=corp.test")
