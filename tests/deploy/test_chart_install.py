"""The chart's life on a real API server, under the restricted Pod Security level."""

import base64
import json
import re
from unittest import mock

import pytest

from prefixgate.internal.config.tenants import key_digest, parse
from tests.deploy.chart import (
    COMMIT,
    CPU,
    EVERYTHING,
    VLLM,
    Failed,
    by_part,
    env,
    example,
    journal_volume,
    part_of,
    run,
    selects,
    url_source,
    workloads,
)
from tests.deploy.cluster import RELEASE, wait_until
from tests.deploy.hook import helm_with_hook
from tests.support.system import write_tenants

pytestmark = pytest.mark.slow

SERVICES = {"gateway", "cache-service", "worker"}
URL = "postgresql://llm:hunter2$(HOME)@db.test/llm?sslmode=require"
GATEWAY = "pg-prefixgate-gateway"
OWN = "pg-prefixgate-database"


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
        namespace.create("pods", "plain", spec={"containers": [{"name": "c", "image": "c"}]})


def test_the_hook_stops_a_bad_install_upgrade_or_rollback_before_anything_changes(
    namespace, tmp_path
):
    def objects():
        kinds = "deployments,statefulsets,services,secrets,configmaps,networkpolicies"
        return {
            (each["kind"], each["metadata"]["name"]): each.get("spec") or each["data"]
            for each in namespace.list(kinds)
            if each.get("type") != "helm.sh/release.v1"
        }

    def refused(*arguments):
        """Returns what Helm prints."""
        before = objects()
        with pytest.raises(Failed) as refusal:
            helm_with_hook(namespace, *arguments)
        assert objects() == before
        [job] = namespace.list("jobs")
        assert "hunter2" not in json.dumps(job) + str(refusal.value)
        return str(refusal.value)

    (file := tmp_path / "tenants.yaml").write_text("tenants:\n  a: {keys: [], wieght: 2}\n")
    values = ("--set-file", f"tenants.file={file}", "--set", f"database.url={URL}")
    values += ("--set-literal", "model.chatTemplate={{ messages }}")
    values += ("--set-string", f"model.revision={COMMIT}")
    assert "line 2: tenants.a.wieght: unknown key" in refused("install", *values)
    assert not objects()

    write_tenants(file, {"a": {}})
    helm_with_hook(namespace, "upgrade", "--install", *values)
    assert namespace.secrets()["pg-prefixgate-tenants"] == {"tenants.yaml": file.read_text()}
    assert "check" not in map(part_of, namespace.list("jobs,secrets,configmaps"))

    message = "error: --kv-memory-fraction: must be less than or equal to 1"
    assert message in refused("upgrade", *values, "--set", "worker.options.kv-memory-fraction=2")
    assert message in refused("rollback", 3)  # to the revision that was just refused


@pytest.mark.parametrize(
    ("values", "parts", "num_secrets"),
    [
        ((), SERVICES | {"redis"}, 3),
        pytest.param(CPU, SERVICES | {"redis"}, 3, marks=pytest.mark.long),
        (EVERYTHING, SERVICES, 0),
    ],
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
@pytest.mark.long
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
    left = namespace.list(
        "services,networkpolicies,poddisruptionbudgets,horizontalpodautoscalers,servicemonitors"
    )
    assert "worker-large" not in map(part_of, left)


@pytest.mark.long
def test_an_install_gains_a_bucket_under_an_account_of_its_own(namespace):
    def accounts():
        pods = [pod for pod in namespace.list("pods") if "PREFIXGATE_KV_STORE" in env(pod)]
        return {part_of(pod): pod["spec"]["serviceAccountName"] for pod in pods}

    def gateway():
        pod = workloads(namespace.list("deployments"))["gateway"]["spec"]["template"]
        return env(pod), pod["spec"].get("serviceAccountName")

    namespace.helm(
        "install",
        *CPU,
    )
    before = gateway()
    values = "store.s3.url=s3://kv/prod,store.s3.serviceAccount.create=true"
    values += ",worker.options.kv-host-bytes=1GiB,cacheService.options.kv-store-bytes=1TiB"
    namespace.helm("upgrade", "--reuse-values", "--set", values)
    expected = dict.fromkeys(["worker", "cache-service"], "pg-prefixgate-store")
    wait_until(lambda: accounts() == expected)
    assert gateway() == before


def test_each_install_has_its_own_secrets(cluster):
    values = []
    for namespace in (cluster.restricted_namespace(), cluster.restricted_namespace()):
        namespace.helm("install")
        credentials, starter, tenants = namespace.secrets().values()
        [key] = parse(tenants["tenants.yaml"].encode(), "").tenants["starter"].keys
        assert key.sha256 == key_digest(starter["starter-key"])
        values += [*credentials.values(), starter["starter-key"]]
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


def test_tenants_that_were_added_beside_starter_are_not_removed(namespace, tmp_path):
    write_tenants(file := tmp_path / "tenants.yaml", {"a": {}})
    namespace.helm("install")
    edit = {"stringData": {"tenants.yaml": file.read_text()}}
    namespace.call("PATCH", "secrets/pg-prefixgate-tenants", edit)
    with pytest.raises(Failed, match="would remove every tenant"):
        namespace.helm("upgrade")


@pytest.mark.parametrize("mode", ["--server-side=true", "--server-side=false"])
def test_the_pods_of_an_earlier_chart_keep_their_tenants_and_cannot_read_the_key(
    namespace, tmp_path, mode
):
    """That chart's pods mount NAME-tenants, in which it also kept the key of starter."""
    text = f'tenants:\n  starter:\n    keys: [{{id: k1, sha256: "{key_digest("old")}"}}]\n'
    name, file, key = "pg-prefixgate-tenants", {"tenants.yaml": text}, {"starter-key": "old"}
    data = {each: base64.b64encode(value.encode()).decode() for each, value in (file | key).items()}
    secret = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "data": data}
    (tmp_path / "Chart.yaml").write_text("{apiVersion: v2, name: prefixgate, version: 0.1.0}")
    (tmp_path / "templates").mkdir()
    (tmp_path / "templates/tenants.yaml").write_text(json.dumps(secret))
    run("helm", "install", RELEASE, tmp_path, mode, "-n", namespace.name, env=namespace.env)

    namespace.helm("upgrade")
    secrets = namespace.secrets()
    assert (secrets[name], secrets["pg-prefixgate-starter"]) == (file, key)
    namespace.helm("rollback", 1)
    assert namespace.secrets() == {name: file | key}


@pytest.mark.long
def test_a_rollback_brings_back_no_key_of_the_manuals_tenants(namespace, tmp_path):
    commands = example("3. Add your tenants")
    script = re.search("^kubectl.*(?=^helm)", commands, re.MULTILINE | re.DOTALL)[0]
    file, values = tmp_path / "tenants.yaml", tmp_path / "my-values.yaml"
    for command, tenants in ("install", {"a": {}, "b": {}}), ("upgrade", {"a": {}}):
        write_tenants(file, tenants)
        values.unlink(missing_ok=True)
        namespace.run_script(script, tmp_path)
        namespace.helm(command, "-f", values)

    namespace.helm("rollback", 1)
    pod = workloads(namespace.list("deployments"))["gateway"]["spec"]["template"]
    [mounted] = [each["secret"] for each in pod["spec"]["volumes"] if each["name"] == "tenants"]
    assert namespace.secrets()[mounted["secretName"]] == {"tenants.yaml": file.read_text()}


def test_an_upgrade_cannot_delete_the_secret_that_it_names(namespace):
    namespace.helm("install")
    with pytest.raises(Failed, match="copy it under another name"):
        namespace.helm("upgrade", "--set", "credentials.existingSecret=pg-prefixgate-credentials")


def test_an_install_gains_a_database_and_does_not_lose_it_by_accident(namespace):
    def upgrade(*arguments):
        """Returns the parts whose pods it replaces."""
        before = templates()
        namespace.helm("upgrade", *arguments, "--set", "database.journal.existingClaim=usage")
        return {part for part, pod in templates().items() if pod != before[part]}

    def templates():
        deployments = by_part(namespace.list("deployments"), "Deployment")
        return {part: each["spec"]["template"] for part, each in deployments.items()}

    namespace.helm(
        "install",
        *CPU,
    )
    assert upgrade("--reuse-values", "--set", "database.urlSecret.name=mine") == {"gateway"}
    assert url_source(templates()["gateway"]) == {"name": "mine", "key": "url"}
    for url in (URL, URL.replace("hunter2", "hunter3")):
        assert upgrade(*CPU, "--set", f"database.url={url}") == {"gateway"}
        assert namespace.secrets()[OWN] == {"url": url}

    with pytest.raises(Failed, match=f"no database.url.*delete the Secret {OWN}"):
        upgrade(*CPU)
    with pytest.raises(Failed, match="copy it under another name"):
        upgrade(*CPU, "--set", f"database.urlSecret.name={OWN}")
    namespace.kubectl("delete", "secret", OWN)
    assert upgrade(*CPU) == {"gateway"}
    assert (
        not {"PREFIXGATE_DATABASE_URL", "PREFIXGATE_STATE_DIR"} & env(templates()["gateway"]).keys()
    )


@pytest.mark.long
def test_an_install_moves_onto_claims_and_off_them_and_always_has_gateways(namespace):
    def upgrade(*values):
        """Returns the kinds of the gateways' workloads afterwards."""
        namespace.helm("upgrade", "--reuse-values", *values)
        found = namespace.list("deployments,statefulsets")
        return {each["kind"] for each in found if part_of(each) == "gateway"}

    def pod(number):
        name = f"{GATEWAY}-{number}"
        return next((e for e in namespace.list("pods") if e["metadata"]["name"] == name), None)

    namespace.helm(
        "install",
        *CPU,
    )
    assert upgrade("--set", "database.urlSecret.name=mine") == {"Deployment", "StatefulSet"}
    assert f"delete deployment/{GATEWAY}" in namespace.helm("status")
    first, second = wait_until(lambda: pod(0)), wait_until(lambda: pod(1))
    [service] = [e for e in namespace.list("services") if e["metadata"]["name"] == GATEWAY]
    assert selects(service["spec"]["selector"], first)
    claims = {
        each["metadata"]["name"]: each["spec"] for each in namespace.list("persistentvolumeclaims")
    }
    mounted = {journal_volume(e)["persistentVolumeClaim"]["claimName"] for e in (first, second)}
    assert mounted == claims.keys() and len(claims) == 2
    assert all("storageClassName" not in each for each in claims.values())

    namespace.kubectl("delete", "pod", f"{GATEWAY}-0")
    successor = wait_until(lambda: pod(0))
    assert successor["metadata"]["uid"] != first["metadata"]["uid"]
    assert journal_volume(successor) == journal_volume(first)

    with pytest.raises(Failed, match=f"delete statefulset {GATEWAY} --cascade=orphan"):
        upgrade("--set", "database.journal.size=2Gi")
    assert upgrade() == {"Deployment", "StatefulSet"}
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    for name in (f"{GATEWAY}-0", f"{GATEWAY}-1"):
        namespace.call("PATCH", f"pods/{name}/status", ready)
    wait_until(lambda: namespace.list("statefulsets")[0]["status"].get("readyReplicas") == 2)
    assert upgrade() == {"StatefulSet"}

    assert upgrade("--set", "database.journal.existingClaim=usage") == {"Deployment", "StatefulSet"}
    namespace.kubectl("delete", f"statefulset/{GATEWAY}")
    assert upgrade() == {"Deployment"}


def test_the_api_server_admits_the_pod_with_vllm_as_its_sidecar(namespace):
    namespace.helm("install", *VLLM, "--set", "worker.gpus=2,store.existingClaim=kv")
    [pod] = wait_until(lambda: [p for p in namespace.list("pods") if part_of(p) == "worker"])
    copier, vllm = pod["spec"]["initContainers"]
    assert "restartPolicy" not in copier and vllm["restartPolicy"] == "Always"
    assert vllm["resources"]["requests"]["nvidia.com/gpu"] == "2"
