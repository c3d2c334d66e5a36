"""The chart's life on a real API server, under the restricted Pod Security level."""

import re
import subprocess
from unittest import mock

import pytest

from prefixgate.internal.config.tenants import key_digest, parse
from tests.deploy.chart import CPU, EVERYTHING, Failed, by_part, env, example, part_of, workloads
from tests.deploy.cluster import wait_until
from tests.support.needs import program
from tests.support.system import write_tenants

pytestmark = pytest.mark.slow

SERVICES = {"gateway", "cache-service", "worker"}


def log_level(pod):
    env = pod["spec"]["containers"][0]["env"]
    return next((each["value"] for each in env if each["name"] == "PREFIXGATE_LOG_LEVEL"), None)


def log_levels(namespace):
    deployments = by_part(namespace.list("deployments"), "Deployment")
    return {log_level(deployments[part]["spec"]["template"]) for part in SERVICES}


def admitted(namespace, level=None):
    return {part_of(pod) for pod in namespace.list("pods") if level in (None, log_level(pod))}


def test_the_namespace_refuses_an_unrestricted_pod(namespace):
    with pytest.raises(Failed, match="violates PodSecurity"):
        namespace.create("Pod", "plain", spec={"containers": [{"name": "c", "image": "c"}]})


@pytest.mark.parametrize(
    ("values", "parts", "num_secrets"),
    [((), SERVICES | {"redis"}, 2), (CPU, SERVICES | {"redis"}, 2), (EVERYTHING, SERVICES, 0)],
    ids=["default", "cpu", "everything"],
)
def test_install_upgrade_and_roll_back(namespace, values, parts, num_secrets):
    namespace.helm("install", *values)
    wait_until(lambda: admitted(namespace) == parts)
    generated = namespace.secrets()
    assert len(generated) == num_secrets

    namespace.helm("upgrade", *values, "--set", "logLevel=debug")
    assert log_levels(namespace) == {"debug"}
    wait_until(lambda: admitted(namespace, "debug") == SERVICES)
    assert namespace.secrets() == generated

    namespace.helm("rollback", 1)
    assert log_levels(namespace) == {"info"}
    assert namespace.secrets() == generated

    namespace.helm("uninstall")
    assert not namespace.list("deployments,services,secrets,configmaps,networkpolicies")


@pytest.mark.parametrize("values", [CPU, EVERYTHING], ids=["cpu", "everything"])
def test_an_install_gains_and_loses_a_model_and_its_workers_stay(namespace, values):
    def deployments():
        found = by_part(namespace.list("deployments"), "Deployment")
        return {part: (each["metadata"]["uid"], each["spec"]) for part, each in found.items()}

    def workers():
        pods = [pod for pod in namespace.list("pods") if part_of(pod).startswith("worker")]
        return sorted((part_of(pod), pod["metadata"]["uid"]) for pod in pods)

    namespace.helm("install", *values)
    before, [first] = deployments(), wait_until(workers)

    second = "extraModels[0].id=acme/large,extraModels[0].tokenSecret.name=hub"
    namespace.helm("upgrade", "--reuse-values", "--set", f"{second},modelAliases.big=acme/large")
    wait_until(lambda: len(workers()) == 2)
    assert workers() == [first, ("worker-large", mock.ANY)]
    changed = {part for part, each in deployments().items() if each != before.get(part)}
    assert changed == {"gateway", "worker-large"}

    namespace.helm("upgrade", *values)
    assert {part for part, each in deployments().items() if each != before[part]} <= {"gateway"}
    left = namespace.list("services,networkpolicies,poddisruptionbudgets,hpa,servicemonitors")
    assert "worker-large" not in map(part_of, left)


def test_a_released_install_gains_a_bucket_under_an_account_of_its_own(namespace, released_chart):
    def accounts():
        pods = [pod for pod in namespace.list("pods") if "PREFIXGATE_KV_STORE" in env(pod)]
        return {part_of(pod): pod["spec"]["serviceAccountName"] for pod in pods}

    def gateway():
        pod = workloads(namespace.list("deployments"))["gateway"]["spec"]["template"]
        return env(pod), pod["spec"].get("serviceAccountName")

    namespace.helm("install", *CPU, chart=released_chart)
    before = gateway()
    values = "store.s3.url=s3://kv/prod,store.s3.serviceAccount.create=true"
    values += ",worker.options.kv-host-bytes=1GiB,cacheService.options.kv-store-bytes=1TiB"
    namespace.helm("upgrade", "--reuse-values", "--set", values)
    expected = dict.fromkeys(["worker", "cache-service"], "pg-prefixgate-store")
    wait_until(lambda: accounts() == expected)
    assert gateway() == before


def test_the_manuals_upgrade_replaces_the_gateways_last(namespace, released_chart):
    def images():
        found = workloads(namespace.list("deployments"))
        return {p: found[p]["spec"]["template"]["spec"]["containers"][0]["image"] for p in SERVICES}

    commands = example("Upgrading to a new release")
    first, second = re.findall("^helm upgrade .* my-values.yaml(.*)", commands, re.MULTILINE)
    namespace.helm(
        "install", "--set", "image.tag=0.1.0,worker.image.tag=0.1.0", chart=released_chart
    )
    old = images()
    namespace.helm("upgrade", *CPU, *first.split())
    between = images()
    assert {part for part in SERVICES if between[part] == old[part]} == {"gateway"}
    namespace.helm("upgrade", *CPU, *second.split())
    assert images() == between | {"gateway": between["cache-service"]}


def test_each_install_has_its_own_secrets(cluster):
    values = []
    for namespace in (cluster.restricted_namespace(), cluster.restricted_namespace()):
        namespace.helm("install")
        credentials, tenants = namespace.secrets().values()
        [key] = parse(tenants["tenants.yaml"].encode(), "").tenants["starter"].keys
        assert key.sha256 == key_digest(tenants["starter-key"])
        values += [*credentials.values(), tenants["starter-key"]]
    assert len(set(values)) == 8


def test_a_tenants_file_restarts_nothing_and_cannot_be_left_out_later(namespace, tmp_path):
    write_tenants(file := tmp_path / "tenants.yaml", {"a": {}})
    namespace.helm("install")
    pods = [each["spec"]["template"] for each in namespace.list("deployments")]

    namespace.helm("upgrade", "--set-file", f"tenants.file={file}")
    assert [each["spec"]["template"] for each in namespace.list("deployments")] == pods
    with pytest.raises(Failed, match="would remove every tenant"):
        namespace.helm("upgrade", "--set", "worker.replicas=2")
    namespace.helm("upgrade", "--reuse-values", "--set", "worker.replicas=2")
    assert namespace.secrets()["pg-prefixgate-tenants"] == {"tenants.yaml": file.read_text()}


def test_a_rollback_brings_back_no_key_of_the_manuals_tenants(namespace, tmp_path):
    commands = example("3. Add your tenants").replace("-n llm", f"-n {namespace.name}")
    script = re.search("^kubectl.*(?=^helm)", commands, re.MULTILINE | re.DOTALL)[0]
    script = script.replace("kubectl", str(program("kubectl")))
    file, values = tmp_path / "tenants.yaml", tmp_path / "my-values.yaml"
    for command, tenants in ("install", {"a": {}, "b": {}}), ("upgrade", {"a": {}}):
        write_tenants(file, tenants)
        values.unlink(missing_ok=True)
        subprocess.run(["bash", "-euc", script], env=namespace.env, cwd=tmp_path, check=True)
        namespace.helm(command, "-f", values)

    namespace.helm("rollback", 1)
    pod = workloads(namespace.list("deployments"))["gateway"]["spec"]["template"]
    [mounted] = [each["secret"] for each in pod["spec"]["volumes"] if each["name"] == "tenants"]
    assert namespace.secrets()[mounted["secretName"]] == {"tenants.yaml": file.read_text()}


def test_an_upgrade_leaves_the_replicas_to_the_autoscaler(namespace):
    namespace.helm("install", *EVERYTHING)
    namespace.kubectl("scale", "deployment/pg-prefixgate-worker", "--replicas=3")
    namespace.helm("upgrade", *EVERYTHING, "--set", "logLevel=debug")
    assert by_part(namespace.list("deployments"), "Deployment")["worker"]["spec"]["replicas"] == 3


def test_an_upgrade_cannot_delete_the_secret_that_it_names(namespace):
    namespace.helm("install")
    with pytest.raises(Failed, match="copy it under another name"):
        namespace.helm("upgrade", "--set", "credentials.existingSecret=pg-prefixgate-credentials")
