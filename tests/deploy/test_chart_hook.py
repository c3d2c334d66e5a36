"""The Job that runs `prefixgate check`. test_chart_install.py runs it on a cluster."""

import json

import pytest

from tests.deploy.chart import (
    CPU,
    EVERYTHING,
    MODELS,
    TIERS,
    VLLM,
    Failed,
    decoded,
    pods,
    render,
    render_hook,
    selects,
)
from tests.deploy.hook import check
from tests.support.certificates import make_certificates

pytestmark = pytest.mark.slow

ALL = (*EVERYTHING, *MODELS, *TIERS, "--set", "database.urlSecret.name=db")


@pytest.fixture
def secrets(tmp_path):
    """Those that `ALL` names."""
    tls = make_certificates(tmp_path)
    files = {"ca.crt": tls.ca, "tls.crt": tls.cert, "tls.key": tls.key}
    return {
        "own-tenants": {"tenants.yaml": "tenants: {}"},
        "own-credentials": {"secret": "a-secret-for-tests", "internal-token": "a-token-for-tests"},
        "own-redis": {"url": "rediss://redis.test?ssl_ca_certs=/etc/prefixgate/redis/ca.crt"},
        "hub": {"token": "unused"},
        "db": {"url": "postgresql://db.test/llm"},
        **{
            name: {key: path.read_text() for key, path in files.items()}
            for name in ("redis-tls", "public-tls", "internal-tls")
        },
    }


def hook_pod(*values):
    return render_hook(*values)["Job"]["spec"]["template"]


@pytest.mark.parametrize("values", [(), CPU, VLLM, ALL], ids=["default", "cpu", "vllm", "all"])
def test_good_values_pass(values, secrets):
    check(*values, secrets=secrets)


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("own-tenants", "tenants.yaml", "tenants.yaml: line 1: the file: must be a mapping"),
        ("own-credentials", "secret", "gateway: error: --secret: must be at least 16"),
        ("own-redis", "url", "cache-service: error: --redis-url cannot be used"),
        ("db", "url", "gateway: error: --database-url: must be"),
        ("public-tls", "tls.key", "gateway: error: .* not a PEM certificate and key"),
        ("internal-tls", "ca.crt", "holds no PEM certificates"),
    ],
)
def test_a_mistake_in_the_operators_own_secret_is_refused_and_not_quoted(
    secrets, name, key, message
):
    secrets[name][key] = "hunter2"
    with pytest.raises(Failed, match=message) as refusal:
        check(*ALL, secrets=secrets)
    assert "hunter2" not in str(refusal.value)


def test_mutual_tls_is_refused_without_the_gateways_certificate(secrets):
    with pytest.raises(Failed, match="gateway: error: --mutual-tls needs --tls-cert"):
        check(*EVERYTHING, "--set", "tls.gateway.secretName=", secrets=secrets)


def test_each_service_is_checked_with_its_own_variables_and_mounts_and_no_claim():
    spec = hook_pod(*ALL)["spec"]
    services = [each for each in spec["containers"] if each["name"] != "dns"]
    assert {c["name"]: (c["env"], c["volumeMounts"]) for c in services} == {
        part: (container["env"], container["volumeMounts"])
        for part, pod in pods(*ALL).items()
        for container in pod["spec"]["containers"]
    }
    assert "persistentVolumeClaim" not in json.dumps(spec)


def test_the_hook_holds_no_generated_credential_and_only_its_secret_has_the_databases_url():
    values = ("--set", "database.url=postgresql://llm:hunter2@db.test/llm")
    hook = render_hook(*values)
    held = decoded(hook.pop("Secret"))
    assert "hunter2" in held.pop("url") and "hunter2" not in json.dumps(hook)
    own = [decoded(each) for each in render(*values) if each["kind"] == "Secret"]
    assert set(held.values()).isdisjoint(value for secret in own for value in secret.values())


def test_the_pod_runs_where_a_gateway_can_in_the_slim_image_and_outside_a_mesh():
    nodes = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": []}}
    gateway = {
        "image": {"tag": "next"},
        "nodeSelector": {"pool": "web"},
        "tolerations": [{"key": "web", "operator": "Exists"}],
        "affinity": {"nodeAffinity": nodes, "podAntiAffinity": {"a": "b"}},
    }
    values = (*EVERYTHING, "--set-json", f"gateway={json.dumps(gateway)}")
    pod, theirs = hook_pod(*values), pods(*values)["gateway"]["spec"]
    for field in ("securityContext", "imagePullSecrets", "nodeSelector", "tolerations"):
        assert pod["spec"][field] == theirs[field]
    assert pod["spec"]["affinity"] == {"nodeAffinity": nodes}
    assert not (pod["spec"]["enableServiceLinks"] or pod["spec"]["automountServiceAccountToken"])
    images = {each["name"]: each["image"] for each in pod["spec"]["containers"]}
    slim = pods(*values)["cache-service"]["spec"]["containers"][0]["image"]
    assert images.pop("gateway") == "prefixgate:next"
    assert images == dict.fromkeys(["cache-service", "worker", "dns"], slim)
    assert "nvidia" not in json.dumps(pod)
    assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"
    assert pod["metadata"]["annotations"] == {"linkerd.io/inject": "disabled"}


def test_no_service_sends_traffic_to_the_pod():
    pod, services = hook_pod(), [each for each in render() if each["kind"] == "Service"]
    assert services and not any(selects(each["spec"]["selector"], pod) for each in services)


def test_the_hook_can_be_turned_off():
    assert not render_hook("--set", "check.enabled=false")
