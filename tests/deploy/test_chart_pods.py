"""An installed release's pods, run as local processes, and used as the chart's notes say."""

import json
import os
import re
from pathlib import Path

import httpx
import pytest

from prefixgate import Client, Error
from prefixgate_cli.local.private_redis import wait_until_listening
from prefixgate_cli.local.processes import ProcessGroup
from tests.deploy.chart import CPU, EVERYTHING, MODELS, TIERS, by_part, run, selects
from tests.deploy.cluster import wait_until
from tests.deploy.hook import helm_with_hook
from tests.deploy.node import Node
from tests.deploy.prometheus import Prometheus
from tests.support.certificates import make_certificates
from tests.support.checkpoints import make_checkpoint
from tests.support.needs import program
from tests.support.ports import free_port
from tests.support.s3 import aws_variables
from tests.support.stores import PROMPT, WHOLE
from tests.support.system import key_of, parse_metrics, write_tenants

pytestmark = pytest.mark.slow


def metric(pod, name, **labels):
    scheme = pod.container["livenessProbe"]["httpGet"]["scheme"].lower()
    url = f"{scheme}://{pod.ip}:{pod.port('metrics')}/metrics"
    samples = parse_metrics(httpx.get(url, verify=False, trust_env=False).text)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def start(group, namespace, claims):
    node = Node(group, namespace, claims)
    node.start()
    for gateway in node.of("gateway"):
        wait_until(lambda pod=gateway: metric(pod, "prefixgate_workers", state="serving"))
    return node


def helm_test(namespace, node):
    return helm_with_hook(namespace, "test", "--logs", rewrite=node.with_local_addresses)


def follow_notes(output, namespace, node, folder, **env):
    """Runs the notes' commands, but for the two that need a kubelet. Returns the cached tokens."""
    lines = [line for line in output.partition("NOTES:")[2].splitlines() if line.startswith("  ")]
    script = "\n".join(lines)
    namespace.kubectl("get", *re.findall(r"rollout status (\S+)", script))
    service, local_port, port = re.search(r"forward service/(\S+) (\d+):(\d+)", script).groups()
    [target] = node.endpoints(service, port)
    script = re.sub(r".*(rollout status|port-forward).*", "", script)
    assert f":{local_port}/v1/" in script
    script = re.sub(rf"127\.0\.0\.1:({local_port})?", target, script)
    path = f"{Path(program('kubectl')).parent}{os.pathsep}{os.environ['PATH']}"
    env = namespace.env | env | {"PATH": path, "no_proxy": "*"}
    answers = run("bash", "-euc", script, env=env, cwd=folder).splitlines()
    assert all('"usage"' in answer for answer in answers), answers
    return [json.loads(a)["usage"]["prompt_tokens_details"]["cached_tokens"] for a in answers]


@pytest.mark.long
def test_cpu_values_serve_a_hit_reload_tenants_and_outlast_outages(
    group, namespace, real_model, tmp_path
):
    values = (*CPU, "--set", "worker.modelCache.existingClaim=hub,worker.options.kv-blocks=64")
    values += ("--set", "gateway.options.index-timeout-seconds=2.0")  # The machine may be busy.
    output = namespace.helm("install", *values)
    node = start(group, namespace, {"hub": real_model.parents[3]})
    gateways, [worker] = node.of("gateway"), node.of("worker")

    cold, warm = follow_notes(output, namespace, node, tmp_path)
    assert cold == 0 < warm
    assert metric(worker, "prefixgate_worker_reused_blocks_total", source="planned") * 16 == warm

    write_tenants(file := tmp_path / "tenants.yaml", {"a": {}})
    namespace.helm("upgrade", "--reuse-values", "--set-file", f"tenants.file={file}")
    node.update_secret_volumes()
    [address] = node.endpoints("pg-prefixgate-gateway", 50051)
    for gateway in gateways:
        wait_until(lambda pod=gateway: any("tenants file loaded" in s for s in pod.process.output))
    with Client(address, key_of("a")) as client:
        # Whole blocks, since a worker that holds none has no need of Redis and would not miss it.
        assert client.generate("Hello " * 40, max_tokens=1).usage.completion_tokens == 1

    node.of("redis")[0].process.wait(0)
    wait_until(lambda: metric(worker, "prefixgate_worker_index_away"))
    for pod in [*gateways, *node.of("cache-service"), worker]:
        assert pod.passes("readiness") and pod.passes("liveness")

    worker.process.wait(0)
    for gateway in gateways:
        wait_until(lambda pod=gateway: not metric(pod, "prefixgate_workers", state="serving"))
        assert gateway.passes("readiness") and gateway.passes("liveness")
        gateway.process.process.terminate()
        assert gateway.process.process.wait() == 0


@pytest.mark.long
def test_each_model_is_served_by_its_own_group_with_its_own_options(
    group, namespace, tiny_model, tmp_path
):
    (tmp_path / "tiny").symlink_to(tiny_model)
    make_checkpoint(tmp_path / "large", seed=1)
    values = "model.id=/models/tiny,model.name=tiny,model.existingClaim=models"
    values += ",gateway.replicas=1,cacheService.replicas=1,worker.options.kv-blocks=64"
    output = namespace.helm("install", *CPU, *MODELS, "--set", values)
    node = start(group, namespace, {"models": tmp_path})
    [gateway], [first], [large] = map(node.of, ("gateway", "worker", "worker-large-8b"))
    wait_until(lambda: metric(gateway, "prefixgate_workers", state="serving") == 2)

    cold, warm = follow_notes(output, namespace, node, tmp_path)
    assert cold == 0 < warm
    assert not metric(large, "prefixgate_worker_steps_total")
    steps = metric(first, "prefixgate_worker_steps_total")

    [address] = node.endpoints("pg-prefixgate-gateway", 50051)
    with Client(address, namespace.secrets()["pg-prefixgate-starter"]["starter-key"]) as client:
        chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        cold, warm = (client.generate(model=m, **chat).usage for m in ("acme/Large:8B", "gpt-4.1"))
        with pytest.raises(Error, match="UNAVAILABLE"):
            client.generate(model="spare", **chat)
    # A token is a byte, so the length shows that the template and its options came as written.
    length = len('$(PREFIXGATE_SECRET) costs $$5:\n"yes" # é! Hi'.encode())
    assert cold.prompt_tokens == length
    assert (cold.cached_tokens, warm.cached_tokens) == (0, (length - 1) // 4 * 4)
    assert metric(large, "prefixgate_worker_info", model="acme/Large:8B") == 1
    assert metric(first, "prefixgate_worker_steps_total") == steps

    log = helm_test(namespace, node)
    assert re.findall(r"^(\S+): \d+ of \d+ tokens hit", log, re.MULTILINE) == [
        "tiny",
        "acme/Large:8B",
    ]


@pytest.mark.parametrize("kind", ["folder", "bucket"])
@pytest.mark.long
def test_a_prefix_outlives_every_pod(kind, request, namespace, tiny_model, tmp_path):
    (tmp_path / "tiny").symlink_to(tiny_model)
    (volume := tmp_path / "kv").mkdir()
    values = "model.id=/models/tiny,model.existingClaim=models,worker.options.kv-blocks=64"
    values += ",gateway.replicas=1,cacheService.replicas=1,gateway.options.index-timeout-seconds=2"
    if kind == "bucket":
        minio = request.getfixturevalue("minio")
        variables = aws_variables(minio.port)
        namespace.create("secrets", "kv-keys", stringData=variables)
        values += f",store.existingClaim=,store.s3.url={minio.bucket().url}"
        values += (
            f",store.s3.existingSecret=kv-keys,store.s3.endpoint={variables['AWS_ENDPOINT_URL']}"
        )
    namespace.helm("install", *CPU, *TIERS, "--set", values)
    key = namespace.secrets()["pg-prefixgate-starter"]["starter-key"]

    def answer(is_stored):
        """Starts the pods, asks once, and stops the worker as a kubelet would."""
        with ProcessGroup() as group:
            node = start(group, namespace, {"models": tmp_path, "kv": volume})
            [cache], [worker] = node.of("cache-service"), node.of("worker")
            wait_until(lambda: bool(metric(cache, "prefixgate_store_bytes")) == is_stored)
            [address] = node.endpoints("pg-prefixgate-gateway", 50051)
            with Client(address, key) as client:
                reply = client.generate(token_ids=PROMPT, max_tokens=4, temperature=0)
            worker.process.process.terminate()
            assert worker.process.process.wait() == 0
            return reply

    cold, warm = answer(is_stored=False), answer(is_stored=True)
    assert (cold.usage.cached_tokens, warm.usage.loaded_tokens) == (0, WHOLE)
    assert warm.token_ids == cold.token_ids
    assert any(volume.iterdir()) == (kind == "folder")


def tls_secret(tls):
    files = {"ca.crt": tls.ca, "tls.crt": tls.cert, "tls.key": tls.key}
    return {key: path.read_text() for key, path in files.items()}


def start_tls_redis(group, tls):
    port = free_port()
    argv = [program("redis-server"), "--bind", "127.0.0.1", "--port", "0", "--save", ""]
    argv += ["--tls-port", str(port), "--tls-auth-clients", "no"]
    argv += ["--tls-cert-file", tls.cert, "--tls-key-file", tls.key]
    wait_until_listening(group.spawn("redis", argv), port)
    return f"rediss://localhost:{port}?ssl_ca_certs=/etc/prefixgate/redis/ca.crt"


def scrape_job(name, monitor, namespace, node):
    """What the Prometheus Operator would make of a ServiceMonitor."""
    [endpoint] = monitor["spec"]["endpoints"]
    targets = [
        address
        for service_name, service in node.services.items()
        if selects(monitor["spec"]["selector"]["matchLabels"], service)
        for port in service["spec"]["ports"]
        if port["name"] == endpoint["port"]
        for address in node.endpoints(service_name, port["port"])
    ]
    tls = endpoint["tlsConfig"]
    ca = tls["ca"]["secret"]
    (ca_file := node.folder / f"{name}.crt").write_text(namespace.secrets()[ca["name"]][ca["key"]])
    [job] = [
        each["replacement"] for each in endpoint["relabelings"] if each["targetLabel"] == "job"
    ]
    return {
        "job_name": name,
        "scheme": endpoint["scheme"],
        "tls_config": {"ca_file": str(ca_file), "server_name": tls["serverName"]},
        "static_configs": [{"targets": targets, "labels": {"job": job}}],
    }


def test_everything_on_serves_a_hit_over_tls_and_is_scraped(group, namespace, tiny_model, tmp_path):
    write_tenants(file := tmp_path / "tenants.yaml", {"a": {}})
    (tmp_path / "tiny").symlink_to(tiny_model)
    redis = make_certificates(tmp_path / "redis")
    for name, data in {
        "own-tenants": {"tenants.yaml": file.read_text()},
        "own-credentials": {"secret": "a-secret-for-tests", "internal-token": "a-token-for-tests"},
        "own-redis": {"url": start_tls_redis(group, redis)},
        "redis-tls": tls_secret(redis),
        "hub": {"token": "unused"},
        "public-tls": tls_secret(make_certificates(tmp_path / "public", "llm.test")),
        "internal-tls": tls_secret(make_certificates(tmp_path / "internal", "internal.test")),
    }.items():
        namespace.create("secrets", name, stringData=data)
    output = helm_with_hook(namespace, "install", *EVERYTHING, *CPU)
    node = start(group, namespace, {"models": tmp_path, "model-cache": tmp_path})
    [worker] = node.of("worker")

    cold, warm = follow_notes(output, namespace, node, tmp_path, PREFIXGATE_API_KEY=key_of("a"))
    assert cold == 0 < warm
    assert metric(worker, "prefixgate_worker_reused_blocks_total", source="planned") * 8 == warm

    namespace.create("secrets", "test-key", stringData={"api-key": key_of("a")})
    assert "tiny: 48 of 50 tokens hit" in helm_test(namespace, node)

    monitors = by_part(namespace.list("servicemonitors"), "ServiceMonitor")
    [rule] = namespace.list("prometheusrules")
    (rules := tmp_path / "rules.yaml").write_text(json.dumps(rule["spec"]))
    jobs = [scrape_job(part, monitor, namespace, node) for part, monitor in monitors.items()]
    prometheus = Prometheus(group, jobs, rules)
    wait_until(lambda: prometheus.values("up") == [1, 1, 1])
    wait_until(lambda: prometheus.values("job_tenant:prefixgate_prompt_tokens:rate5m"))
    assert prometheus.values('prefixgate_worker_info{model="tiny"}') == [1]
