"""What the pods' service accounts may read, and which containers have their tokens."""

import json

import pytest

from tests.deploy.chart import (
    MODELS,
    TIERS,
    VLLM,
    Failed,
    env,
    pods,
    render,
    render_hook,
    workloads,
)

pytestmark = pytest.mark.slow

BUCKET = ("--set", "store.s3.url=s3://kv/prod,store.s3.serviceAccount.create=true")
OWN = ("--set", "tenants.existingSecret=mine")
TOKEN_FOLDER = "/var/run/secrets/kubernetes.io/serviceaccount"
ACCOUNT_KINDS = {"ServiceAccount", "Role", "RoleBinding"}


def live_pods(namespace):
    found = workloads(namespace.list("deployments"))
    return {part: each["spec"]["template"] for part, each in found.items()}


def may(namespace, account, verb, secret):
    user = f"system:serviceaccount:{namespace.name}:{account}"
    asked = {"namespace": namespace.name, "verb": verb, "resource": "secrets", "name": secret}
    review = {"spec": {"user": user, "resourceAttributes": asked}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    return namespace.cluster.call("POST", path, review)["status"]["allowed"]


@pytest.mark.parametrize("values", [(), (*BUCKET, *OWN)], ids=["starter", "store-account"])
def test_each_service_may_watch_the_secret_that_it_mounts_and_no_other(namespace, values):
    namespace.create("secrets", "mine", stringData={"tenants.yaml": "tenants: {}"})
    namespace.helm("install", *values)
    secrets, watching = namespace.secrets(), set()
    for part, pod in live_pods(namespace).items():
        account = pod["spec"].get("serviceAccountName", "default")
        readable = [name for name in [*secrets, ""] if may(namespace, account, "get", name)]
        if watched := env(pod).get("PREFIXGATE_TENANTS_SECRET"):
            watching.add(part)
            [name] = readable
            assert watched == f"{namespace.name}/{name}" and list(secrets[name]) == ["tenants.yaml"]
            assert f'"secretName": "{name}"' in json.dumps(pod["spec"]["volumes"])
            allowed = [may(namespace, account, verb, name) for verb in ("list", "watch", "patch")]
            assert allowed == [True, True, False]
        else:
            assert not readable
    assert watching == {"gateway", "worker", *(["cache-service"] if values else [])}


def test_only_the_services_own_containers_have_a_token():
    values = (*VLLM, *TIERS)
    specs = {part: pod["spec"] for part, pod in pods(*values).items()}
    specs["check"] = render_hook(*values)["Job"]["spec"]["template"]["spec"]
    specs["test"] = render_hook(*values, part="test")["Pod"]["spec"]
    assert not any(spec["automountServiceAccountToken"] for spec in specs.values())
    assert {
        (part, container["name"], mount["mountPath"])
        for part, spec in specs.items()
        for container in spec["containers"] + spec.get("initContainers", [])
        for mount in container.get("volumeMounts", [])
        for volume in spec["volumes"]
        if volume["name"] == mount["name"] and "projected" in volume
    } == {(part, part, TOKEN_FOLDER) for part in ("gateway", "cache-service", "worker")}


def test_without_rbac_the_chart_makes_no_account_and_mounts_no_token():
    values = (*MODELS, *TIERS, "--set", "rbac.enabled=false")
    assert not ACCOUNT_KINDS & {each["kind"] for each in render(*values)}
    assert not render_hook(*values, part="pin")
    text = json.dumps(pods(*values))
    assert not [
        word for word in ("serviceAccountName", "TENANTS_SECRET", "REVISION_") if word in text
    ]


@pytest.mark.parametrize(
    "other", ["credentials.existingSecret", "database.urlSecret.name", "model.tokenSecret.name"]
)
def test_a_secret_that_another_value_names_is_not_watched(other):
    objects = render(*OWN, "--set", f"{other}=mine")
    assert not ACCOUNT_KINDS & {each["kind"] for each in objects}
    assert "TENANTS_SECRET" not in json.dumps(objects)


def test_a_secret_with_another_key_is_not_watched_and_the_notes_say_so(namespace):
    data = {"tenants.yaml": "tenants: {}", "starter-key": "a-key"}
    namespace.create("secrets", "mine", stringData=data)
    assert "mine holds more than tenants.yaml" in namespace.helm("install", *OWN)
    assert not may(namespace, "pg-prefixgate-services", "get", "mine")


def test_pods_keep_the_pull_secrets_of_the_default_account(namespace):
    pull = [{"name": "pull"}]
    namespace.call("PATCH", "serviceaccounts/default", {"imagePullSecrets": pull})
    namespace.helm("install")
    found = live_pods(namespace)
    assert [found[part]["spec"]["imagePullSecrets"] for part in ("gateway", "worker")] == [pull] * 2


def test_the_store_cannot_have_the_gateways_account():
    with pytest.raises(Failed, match="cannot be pg-prefixgate-services"):
        render(*BUCKET, "--set", "store.s3.serviceAccount.name=pg-prefixgate-services")
