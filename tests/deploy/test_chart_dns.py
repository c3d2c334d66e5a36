"""How the chart's services find each other."""

import socket

import pytest

from prefixgate import AsyncClient
from prefixgate.internal.rpc import discovery
from prefixgate_cli import check as check_command
from tests.deploy.chart import MODELS, Failed, env, pods, render, workloads
from tests.deploy.hook import check
from tests.support.certificates import make_certificates
from tests.support.ports import free_port
from tests.support.system import cached, key_of, tokens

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
def test_the_services_look_up_absolute_names(domain):
    rendered = pods(*MODELS, "--set", f"dns.clusterDomain={domain}")
    variables = {part: env(pod) for part, pod in rendered.items()}
    suffix = f".llm.svc.{domain.removesuffix('.')}."
    assert variables["gateway"]["PREFIXGATE_WORKER_ADDRESSES"].split(",") == [
        f"pg-prefixgate-{part}{suffix}:50053"
        for part in ("worker", "worker-large-8b", "worker-idle")
    ]
    caches = {variables[part]["PREFIXGATE_CACHE_ADDRESSES"] for part in ("gateway", "worker-idle")}
    assert caches == {f"pg-prefixgate-cache-service{suffix}:50052"}
    assert variables["cache-service"]["PREFIXGATE_REDIS_URL"].endswith(f"-redis{suffix}:6379")


async def test_the_services_take_absolute_names_with_tls(start, redis_url, tmp_path, monkeypatch):
    host, asked, lookup = "pg.llm.svc.cluster.local.", set(), socket.getaddrinfo

    def getaddrinfo(name, port, *arguments, **options):
        if name == host:
            asked.add(port)
        return lookup("127.0.0.1", port, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    ca, cert, key = make_certificates(tmp_path, "internal.test")
    tls = {
        "tls_cert": cert,
        "tls_key": key,
        "internal_ca": ca,
        "internal_tls_name": "internal.test",
    }
    ports = {"cache_services": free_port(), "workers": free_port()}
    system = await start(
        **dict.fromkeys(["cache_services", "workers", "gateways"], 0),
        redis_url=redis_url.replace("127.0.0.1", host),
        cache_addresses=f"{host}:{ports['cache_services']}",
        worker_addresses=f"{host}:{ports['workers']}",
        **tls,
    )
    for kind, port in ports.items():
        await system.add(kind, grpc_port=port)
    await system.add("gateways")
    await system.serving(1)
    async with AsyncClient(system.gateway.address, key_of("a"), ca_file=ca) as client:
        assert [await cached(client, tokens(50, 1)) for _ in range(2)] == [0, 48]
    assert system.engine.stats.reused_blocks["planned"] == 3
    assert len(asked) == 3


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
