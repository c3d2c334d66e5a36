"""The volume of the gateways' journal of usage, and how an install moves onto it."""

import json
from pathlib import PurePath

import pytest

from tests.deploy.chart import CPU, Failed, by_part, env, part_of, render, selects, workloads
from tests.deploy.cluster import wait_until

pytestmark = pytest.mark.slow

DATABASE = ("--set", "database.urlSecret.name=mine")
SHARED = ("--set", "database.journal.existingClaim=usage")
GATEWAY = "pg-prefixgate-gateway"


def journal_volume(pod):
    """The volume that holds a pod's state folder, which must be mounted for writing."""
    folder = PurePath(env(pod)["PREFIXGATE_STATE_DIR"])
    mounts = pod["spec"]["containers"][0]["volumeMounts"]
    [mount] = [each for each in mounts if folder.is_relative_to(each["mountPath"])]
    assert not mount.get("readOnly")
    [volume] = [each for each in pod["spec"]["volumes"] if each["name"] == mount["name"]]
    return {key: value for key, value in volume.items() if key != "name"}


@pytest.mark.parametrize(
    ("values", "volume"),
    [
        (SHARED, {"persistentVolumeClaim": {"claimName": "usage"}}),
        (("--set", "database.journal.persistent=false"), {"emptyDir": {}}),
    ],
    ids=["shared", "temporary"],
)
def test_gateways_without_claims_of_their_own_stay_a_deployment(values, volume):
    gateway = workloads(render(*DATABASE, *values))["gateway"]
    assert gateway["kind"] == "Deployment"
    assert journal_volume(gateway["spec"]["template"]) == volume


def test_releases_that_share_a_claim_keep_their_journals_apart():
    gateways = [workloads(render(*DATABASE, *SHARED, release=name))["gateway"] for name in "ab"]
    assert len({env(each["spec"]["template"])["PREFIXGATE_STATE_DIR"] for each in gateways}) == 2


def test_the_stateful_set_fits_its_autoscaler_its_service_and_the_longest_release_name():
    values = "gateway.autoscaling.enabled=true,database.journal.storageClassName=fast"
    objects = render(*DATABASE, "--set", f"{values},database.journal.size=20Gi", release="x" * 38)
    gateway = workloads(objects)["gateway"]
    name, spec = gateway["metadata"]["name"], gateway["spec"]
    target = by_part(objects, "HorizontalPodAutoscaler")["gateway"]["spec"]["scaleTargetRef"]
    assert (target["kind"], target["name"]) == ("StatefulSet", name) and len(name) <= 52
    [service] = [each for each in objects if each["metadata"]["name"] == spec["serviceName"]]
    assert service["spec"]["clusterIP"] == "None"
    [claim] = [each["spec"] for each in spec["volumeClaimTemplates"]]
    assert (claim["storageClassName"], claim["resources"]["requests"]["storage"]) == (
        "fast",
        "20Gi",
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("database.journal.persistent=false", "not both"),
        ("store.existingClaim=usage", "Give the journal a claim of its own"),
        ("database.journal.size=lots", "size.*does not match"),
    ],
)
def test_a_mistake_is_refused_by_name(setting, message):
    with pytest.raises(Failed, match=message):
        render(*DATABASE, *SHARED, "--set", setting)


def test_a_released_install_moves_onto_claims_and_off_them_and_always_has_gateways(
    namespace, released_chart
):
    def upgrade(*values):
        """Returns the kinds of the gateways' workloads afterwards."""
        namespace.helm("upgrade", "--reuse-values", *values)
        found = namespace.list("deployments,statefulsets")
        return {each["kind"] for each in found if part_of(each) == "gateway"}

    def pod(number):
        name = f"{GATEWAY}-{number}"
        return next((e for e in namespace.list("pods") if e["metadata"]["name"] == name), None)

    namespace.helm("install", *CPU, chart=released_chart)
    assert upgrade(*DATABASE) == {"Deployment", "StatefulSet"}
    assert f"delete deployment/{GATEWAY}" in namespace.helm("status")
    first, second = wait_until(lambda: pod(0)), wait_until(lambda: pod(1))
    [service] = [e for e in namespace.list("services") if e["metadata"]["name"] == GATEWAY]
    assert selects(service["spec"]["selector"], first)
    claims = {each["metadata"]["name"]: each["spec"] for each in namespace.list("pvc")}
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
        namespace.kubectl("patch", "pod", name, "--subresource=status", "-p", json.dumps(ready))
    wait_until(lambda: namespace.list("statefulsets")[0]["status"].get("readyReplicas") == 2)
    assert upgrade() == {"StatefulSet"}

    assert upgrade(*SHARED) == {"Deployment", "StatefulSet"}
    namespace.kubectl("delete", f"statefulset/{GATEWAY}")
    assert upgrade() == {"Deployment"}
