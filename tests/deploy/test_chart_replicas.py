"""Upgrades keep the pods that an autoscaler or an operator has asked for, on a real API server."""

import re
import shlex

import pytest

from tests.deploy.chart import CHART, Failed, example, run, workloads

pytestmark = pytest.mark.slow

KEYS = {"gateway": "gateway", "cache-service": "cacheService", "worker": "worker"}
COUNTS = ("--set", "gateway.replicas=3,cacheService.replicas=5,worker.replicas=4")
AUTOSCALING = ("--set", ",".join(f"{key}.autoscaling.enabled=true" for key in KEYS.values()))
SERVER, CLIENT = "--server-side=true", "--server-side=false"
STATEFUL = ("--set", "database.urlSecret.name=db")


def counts(namespace):
    found = workloads(namespace.list("deployments,statefulsets"))
    return [found[part]["spec"]["replicas"] for part in KEYS]


def autoscale(namespace, part, count):
    """Writes to the scale subresource, as an autoscaler does."""
    kind = workloads(namespace.list("deployments,statefulsets"))[part]["kind"].lower()
    path = f"{kind}s/pg-prefixgate-{part}/scale?fieldManager=kube-controller-manager"
    namespace.call("PATCH", path, {"spec": {"replicas": count}})


@pytest.mark.parametrize(
    "values",
    [(SERVER,), (CLIENT,), (SERVER, *STATEFUL)],
    ids=["server-side", "client-side", "stateful"],
)
@pytest.mark.long
def test_turning_autoscaling_on_keeps_the_pods_and_so_does_each_later_upgrade(namespace, values):
    namespace.helm("install", *values, *COUNTS)
    for level in ("debug", "info"):
        namespace.helm("upgrade", *values, *AUTOSCALING, "--set", f"logLevel={level}")
        assert counts(namespace) == [3, 5, 4]

    for count in (2, 6):
        autoscale(namespace, "worker", count)
        autoscale(namespace, "gateway", count)
        namespace.helm("upgrade", *values, *AUTOSCALING)
        assert counts(namespace) == [count, 5, count]


@pytest.mark.parametrize("mode", [SERVER, CLIENT])
@pytest.mark.long
def test_an_install_with_autoscaling_keeps_its_pods_through_upgrade_and_rollback(namespace, mode):
    namespace.helm("install", mode, *AUTOSCALING)
    autoscale(namespace, "worker", 3)
    namespace.helm("upgrade", mode, *AUTOSCALING, "--set", "logLevel=debug")
    autoscale(namespace, "worker", 4)
    namespace.helm("rollback", 1)
    assert counts(namespace)[-1] == 4
    namespace.helm("upgrade", mode, "--reset-values")
    assert counts(namespace) == [2, 2, 1]


def test_turning_autoscaling_on_keeps_the_pods_and_starts_a_model_that_had_none(namespace):
    namespace.helm("install", *COUNTS, "--set", "worker.replicas=0")
    namespace.helm("upgrade", *AUTOSCALING, "--set", "worker.replicas=0")
    assert counts(namespace) == [3, 5, 1]


def test_an_upgrade_after_a_scale_by_hand_is_refused_whole_and_its_remedy_works(namespace):
    namespace.helm("install")
    namespace.kubectl("scale", "deployment/pg-prefixgate-worker", "--replicas=3")
    before = [each["spec"] for each in namespace.list("deployments")]
    with pytest.raises(Failed, match="worker was scaled to 3 outside Helm"):
        namespace.helm("upgrade", "--set", "logLevel=debug")
    assert [each["spec"] for each in namespace.list("deployments")] == before

    namespace.helm("upgrade", "--set", "worker.replicas=3")
    with pytest.raises(Failed, match="cannot set its replicas to 2") as refusal:
        namespace.helm("upgrade", "--set", "worker.replicas=2")
    namespace.kubectl(*shlex.split(re.search("kubectl (.*)", str(refusal.value))[1]))
    namespace.helm("upgrade", "--set", "worker.replicas=2")
    assert counts(namespace)[-1] == 2


@pytest.mark.long
def test_autoscaling_can_be_turned_off_after_the_autoscaler_has_acted(namespace):
    namespace.helm("install")
    namespace.helm("upgrade", *AUTOSCALING)
    autoscale(namespace, "worker", 3)
    off = (*AUTOSCALING, "--set", "worker.autoscaling.enabled=false,worker.replicas=2")
    with pytest.raises(Failed, match="worker was scaled to 3") as refusal:
        namespace.helm("upgrade", *off)
    namespace.kubectl(*shlex.split(re.search("kubectl (.*)", str(refusal.value))[1]))
    namespace.helm("upgrade", *off)
    assert counts(namespace)[-1] == 2


@pytest.mark.long
def test_client_side_apply_undoes_a_scale_by_hand(namespace):
    namespace.helm("install", CLIENT)
    namespace.kubectl("scale", "deployment/pg-prefixgate-worker", "--replicas=3")
    namespace.helm("upgrade", CLIENT)
    assert counts(namespace) == [2, 2, 1]


@pytest.mark.long
def test_rendered_manifests_keep_their_pods_with_the_manuals_step(namespace, tmp_path):
    def render(*values):
        arguments = ("template", "pg", CHART, "-n", namespace.name, "--no-hooks", *values)
        (tmp_path / "new.yaml").write_text(run("helm", *arguments))
        return tmp_path / "new.yaml"

    namespace.kubectl("apply", "-f", render(*COUNTS))
    render(*AUTOSCALING)
    namespace.run_script(example("Autoscaling with rendered manifests"), tmp_path)
    assert counts(namespace) == [3, 5, 4]
    assert len(namespace.list("horizontalpodautoscalers")) == 3


@pytest.mark.long
def test_a_rollback_after_a_scale_works_with_the_manuals_flag(namespace):
    namespace.helm("install", *COUNTS)
    namespace.helm("upgrade", *AUTOSCALING)
    autoscale(namespace, "worker", 2)
    namespace.helm("rollback", 1, "--force-conflicts")
    assert counts(namespace) == [3, 5, 4]
