"""What the chart renders, and what it refuses."""

import json
import re

import pytest

from prefixgate_cli.common.options import variable
from tests.deploy.chart import (
    CHART,
    CPU,
    DASHBOARDS,
    EVERYTHING,
    MODELS,
    SETTINGS,
    TIERS,
    VLLM,
    Failed,
    by_part,
    env,
    example,
    load_yaml,
    part_of,
    pods,
    render,
    run,
    selects,
    workloads,
)
from tests.deploy.hook import check

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "values",
    [(), CPU, EVERYTHING, MODELS, TIERS, VLLM],
    ids=["default", "cpu", "everything", "models", "tiers", "vllm"],
)
def test_lint(values):
    run("helm", "lint", "--strict", CHART, *values)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("gateway.replica=3", "'replica' not allowed"),
        ("gateway.replicas=two", "gateway.replicas.*want integer"),
        ("gateway.service.httpPort=70000", "httpPort.*maximum"),
        ("gateway.service.httpPort=50051", "must differ"),
        ("gateway.options.cors-origin={app.test}", "--cors-origin: .* is not one origin"),
        ("worker.gpus=2", "worker.gpus is 2, but only vLLM"),
        ("worker.options.kv-block=9", "a worker has no use for PREFIXGATE_KV_BLOCK$"),
        ("cacheService.options.threads=1", "a cache service has no use for PREFIXGATE_THREADS"),
        ("gateway.options.Stall_Seconds=1", "Stall_Seconds.* does not match"),
        ("gateway.options.http-port=80", "gateway.options cannot have http-port, which the chart"),
        ("worker.options.vllm-api-key=a", "vllm-api-key, which must come from a Secret"),
        ("cacheService.options.lease-seconds=1", "--lease-seconds: must be greater"),
        ("logLevel=loud", "--log-level: must be"),
        ("monitoring.maxTenantLabels=0", "--max-tenant-labels: must be greater"),
        ("worker.options.kv-memory-fraction=1.5", "--kv-memory-fraction: must be less"),
        ("worker.options.dtype=int8", "--dtype: must be 'auto'"),
        ("worker.options.kv-dtype=int8", "--kv-dtype: must be 'auto'"),
        ("worker.options.speculative-tokens=-1", "--speculative-tokens: must be greater"),
        ("worker.autoscaling.minReplicas=9", "worker.autoscaling.minReplicas is above"),
        ("model.blockSize=0", "--block-size: must be greater"),
        ("model.id=/models/mine", "model.existingClaim"),
        ("podSecurityContext.runAsUser=0", "runAsUser.*minimum"),
        ("tenants.file=./tenants.yaml", "not its path"),
        ("tenants.file=tenants: ,tenants.existingSecret=mine", "not both"),
        ("tls.internal.secretName=mine", "tls.internal.serverName must be set"),
        ("tls.internal.mutual=true", "mutual needs"),
        ("redis.external.tlsSecret=mine", "needs redis.external.urlSecret.name"),
        ("redis.maxMemory=1Gi", "maxMemory"),
        ("dns.clusterDomain=.local", "clusterDomain.* does not match"),
        ("dns.cacheSeconds=-1", "cacheSeconds.*minimum"),
        ("gateway.extraEnv[0].value=1", "extraEnv.*missing property 'name'"),
    ],
)
def test_a_bad_value_is_refused_by_name(setting, message):
    with pytest.raises(Failed, match=message):
        check("--set", setting)


@pytest.mark.parametrize("release", ["1st", "a.b", "x" * 39])
def test_a_release_name_that_cannot_name_a_service_is_refused(release):
    with pytest.raises(Failed, match="choose a name"):
        render(release=release)


def test_every_variable_is_one_that_the_service_has_and_no_option_can_replace_it():
    values = (*EVERYTHING, *MODELS, *TIERS)
    more = "database.urlSecret.name=x,store.s3.ignoreVersionIds=true,extraModels[1].worker.vllm"
    variables = set()
    for pod in pods(*values, "--set", f"{more}.enabled=true").values():
        fields = SETTINGS[pod["spec"]["containers"][0]["name"]].model_fields
        names = {name for name in env(pod) if name.startswith("PREFIXGATE_")}
        assert names <= set(map(variable, fields))
        variables |= names

    given = "".join(each.read_text() for each in values if each != "-f")
    options = {name.removeprefix("PREFIXGATE_").lower().replace("_", "-") for name in variables}
    from_options = set(re.findall(r"([\w-]+):", "".join(re.findall("options: {.*", given))))
    guard = (CHART / "templates/_env.tpl").read_text().partition("prefixgate.checkOptions")[2]
    assert options - from_options <= set(re.findall(r'"([\w-]+)"', guard))


@pytest.mark.parametrize(
    ("place", "name"),
    [
        ("gateway.extraEnv", "PREFIXGATE_STALL_SECONDS"),
        ("cacheService.extraEnv", "REDIS_PASSWORD"),
        ("worker.extraEnv", "TRITON_CACHE_DIR"),
        ("extraModels[0].worker.extraEnv", "HF_HOME"),
        ("extraModels[0].worker.vllm.extraEnv", "HOME"),
    ],
)
def test_no_container_gets_a_variable_twice(place, name):
    given = "gateway.options.stall-seconds=9,extraModels[0].id=b"
    given += ",extraModels[0].worker.vllm.enabled=true"
    with pytest.raises(Failed, match=re.escape(f"{place} cannot set {name}, which the chart sets")):
        render("--set", f"{given},{place}[0].name={name}")
    with pytest.raises(Failed, match=re.escape(f"{place} has TZ twice")):
        render("--set", f"{given},{place}[0].name=TZ,{place}[1].name=TZ")


def test_every_frozen_container_is_restarted_in_about_a_minute():
    values = ("--set", "extraModels[0].id=b,extraModels[0].worker.vllm.enabled=true")
    lasting = [
        container
        for pod in pods(*values, *TIERS).values()
        for container in pod["spec"]["containers"] + pod["spec"].get("initContainers", [])
        if container["name"] != "copy-plugin"
    ]
    assert len(lasting) == 6
    for container in lasting:
        probe = container["livenessProbe"]
        assert "tcpSocket" not in probe, "the kernel accepts connections for a frozen process"
        failing_seconds = probe["periodSeconds"] * probe["failureThreshold"]
        assert 45 <= failing_seconds + probe["terminationGracePeriodSeconds"] <= 70


def test_the_gateways_can_have_an_image_of_their_own():
    rendered = pods("--set", "gateway.image.tag=next")
    images = {part: pod["spec"]["containers"][0]["image"] for part, pod in rendered.items()}
    assert {part for part, image in images.items() if image == "prefixgate:next"} == {"gateway"}


def test_a_list_is_a_repeated_flag():
    origins = "gateway.options.cors-origin={https://app.test,http://localhost:3000}"
    given = ("--set", origins, "--set", "gateway.options.clamp-max-tokens=true")
    variables = env(pods(*given)["gateway"])
    assert variables["PREFIXGATE_CORS_ORIGIN"] == "https://app.test\nhttp://localhost:3000"
    assert variables["PREFIXGATE_CLAMP_MAX_TOKENS"] == "true"


def test_each_secret_reaches_only_the_services_that_need_it():
    variables = {part: env(pod) for part, pod in pods(*EVERYTHING).items()}
    for name, parts in {
        "PREFIXGATE_SECRET": {"gateway"},
        "PREFIXGATE_REDIS_URL": {"cache-service"},
        "PREFIXGATE_INTERNAL_TOKEN": set(SETTINGS),
        "HF_TOKEN": {"gateway", "worker"},
    }.items():
        assert {p: each[name] for p, each in variables.items() if name in each} == dict.fromkeys(
            parts
        )


def test_only_gpu_workers_ask_for_a_gpu():
    gpu, cpu = pods()["worker"], pods(*CPU)["worker"]
    assert gpu["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert gpu["spec"]["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert (env(gpu)["PREFIXGATE_DEVICE"], env(cpu)["PREFIXGATE_DEVICE"]) == ("cuda", "cpu")
    assert "nvidia" not in json.dumps(cpu)


def test_pods_get_no_service_links_and_time_to_drain():
    rendered = pods("--set", "gateway.drainSeconds=600,gateway.preStopSeconds=20")
    assert [pod["spec"]["enableServiceLinks"] for pod in rendered.values()] == [False] * 4
    assert env(rendered["gateway"])["PREFIXGATE_DRAIN_SECONDS"] == "600"
    assert rendered["gateway"]["spec"]["terminationGracePeriodSeconds"] > 620


def test_the_platform_can_assign_user_ids():
    unset = ",".join(f"podSecurityContext.{n}=null" for n in ("runAsUser", "runAsGroup", "fsGroup"))
    for pod in pods("--set", unset).values():
        context = pod["spec"]["securityContext"]
        assert context["runAsNonRoot"] and not context.keys() & {"runAsUser", "fsGroup"}


def test_gateways_can_find_every_worker_and_callers_cannot_reach_metrics():
    services = {e["metadata"]["name"]: e["spec"] for e in render() if e["kind"] == "Service"}
    workers = services["pg-prefixgate-worker"]
    assert workers["clusterIP"] == "None" and workers["publishNotReadyAddresses"]
    assert [port["name"] for port in services["pg-prefixgate-gateway"]["ports"]] == ["grpc", "http"]


@pytest.mark.parametrize(("values", "num_calls"), [((), 4), (MODELS, 8)], ids=["one", "three"])
def test_network_policies_admit_just_the_calls_that_the_services_make(values, num_calls):
    objects, templates = render(*values), pods(*values)
    admitted = {
        (caller, callee)
        for policy in by_part(objects, "NetworkPolicy").values()
        for callee, pod in templates.items()
        if callee != "gateway" and selects(policy["spec"]["podSelector"]["matchLabels"], pod)
        for rule in policy["spec"]["ingress"]
        if rule["ports"] != [{"port": "metrics"}]
        for peer in rule["from"]
        for caller, other in templates.items()
        if selects(peer["podSelector"]["matchLabels"], other)
    }
    dialled = {
        (caller, part_of(service))
        for service in objects
        if service["kind"] == "Service"
        for caller, pod in templates.items()
        if any(
            f"{service['metadata']['name']}.llm." in (value or "") for value in env(pod).values()
        )
    }
    assert admitted == dialled and len(dialled) == num_calls


@pytest.mark.parametrize("named", [False, True], ids=["default", "the-manuals-scraper"])
def test_only_the_releases_namespace_and_named_scrapers_reach_metrics(named, tmp_path):
    (file := tmp_path / "values.yaml").write_text(example("4. Open the dashboards"))
    scrapers = load_yaml(file)["networkPolicy"]["scrapers"] if named else []
    policies = by_part(render(*MODELS, *(("-f", file) if named else ())), "NetworkPolicy")
    peers = {
        part: [
            e.get("from") for e in policy["spec"]["ingress"] if {"port": "metrics"} in e["ports"]
        ]
        for part, policy in policies.items()
    }
    assert not peers.pop("redis")
    assert peers.keys() == pods(*MODELS).keys() - {"redis"}
    assert all(each == [[{"podSelector": {}}, *scrapers]] for each in peers.values())


def test_rules_and_dashboards_are_the_shared_files_made_to_fit_the_release():
    objects = render(*EVERYTHING)
    [dashboards] = by_part(objects, "ConfigMap").values()
    assert {name: json.loads(text) for name, text in dashboards["data"].items()} == DASHBOARDS
    [resource] = by_part(objects, "PrometheusRule").values()
    for rule in resource["spec"]["groups"][0]["rules"]:
        assert 'job="llm/pg-prefixgate"' in rule["expr"] and 'job="prefixgate"' not in rule["expr"]
        if name := rule.get("alert"):
            assert rule["labels"]["namespace"] == "llm"
            url = rule["annotations"]["runbook_url"]
            assert url == f"https://wiki.test/prefixgate#{name.lower()}"


def test_a_new_gateway_can_wait_for_the_slowest_worker_without_a_restart_or_a_failed_rollout():
    slow = "extraModels[0].id=acme/large,extraModels[0].worker.startupSeconds=7200"
    found = workloads(render("--set", slow))
    gateway, worker = found["gateway"]["spec"], found["worker-large"]["spec"]
    drain_seconds = worker["template"]["spec"]["terminationGracePeriodSeconds"]
    assert gateway["progressDeadlineSeconds"] > drain_seconds + 7200
    [container] = gateway["template"]["spec"]["containers"]
    paths = {k: container[f"{k}Probe"]["httpGet"]["path"] for k in ("startup", "readiness")}
    assert paths == {"startup": "/healthz", "readiness": "/readyz"}
