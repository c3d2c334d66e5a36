"""What an operator does to one running release, and what can happen to it."""

import contextlib
import json
import re
import sys
import time

import psutil
import pytest

from prefixgate import Error
from tests.cluster.release import NAME, VERSION, WAIT, Release
from tests.deploy.chart import Failed, run
from tests.deploy.cluster import wait_until
from tests.support.system import ADMIN, key_of, write_tenants

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def installed(node, models, tmp_path_factory):
    """Besides `tiny`, it has a model without workers."""
    release = Release(node, models, tmp_path_factory.mktemp("release"))
    release.namespace.create("secrets", "test", stringData={"api-key": key_of("b")})
    idle = {"id": "/models/real", "name": "idle", "existingClaim": "models"}
    values = {"extraModels": [idle | {"worker": {"replicas": 0}}]}
    release.install(values | {"test": {"keySecret": {"name": "test"}}}, *WAIT)
    yield release
    release.remove()


@pytest.fixture
def release(installed):
    installed.wait_until_serving()
    yield installed
    print(installed.describe())  # pytest shows it if the test has failed.


def test_helm_test_gets_a_hit(release):
    assert "tokens hit" in release.namespace.helm("test", "--logs")


def test_status_has_the_version_of_each_service(release):
    flags = [f"--address={release.host}:50051", f"--api-key={key_of(ADMIN)}", "--json"]
    report = json.loads(run(sys.executable, "-m", "prefixgate_cli", "status", *flags))
    services = [report["gateway"], *report["cache_services"], *report["workers"]]
    assert [each["version"] for each in services] == [VERSION] * 4


def test_a_model_without_workers_does_not_fail_a_purge(release):
    with release.client() as client:
        usage = client.generate("To be purged. " * 10, max_tokens=1).usage
        assert client.purge() == usage.prompt_tokens // 16 * 16


def test_a_tenants_edit_reaches_every_gateway_before_the_kubelet_would_bring_it(release):
    """The kubelet syncs each pod every 60 to 90 s, so it cannot bring three edits this quickly."""
    gateways = [pod["status"]["podIP"] for pod in release.pods("gateway")]
    pods = release.pod_names("gateway")

    def is_known_to_all(tenant):
        with contextlib.suppress(Error):
            for host in gateways:
                with release.client(tenant, host) as client:
                    client.cache_status()
            return True

    for tenant in ("c", "d", "e"):
        assert not is_known_to_all(tenant)
        write_tenants(release.tenants_file, {"a": {}, "b": {}, tenant: {}})
        release.upgrade()
        upgraded = time.monotonic()
        wait_until(lambda tenant=tenant: is_known_to_all(tenant), 15)
        print(f"the edit took {time.monotonic() - upgraded:.1f} s")
    assert len(gateways) == 2 and release.pod_names("gateway") == pods


def test_an_upgrade_after_kubectl_scale_changes_nothing_until_its_remedy_is_run(release):
    def generations():
        return [each["metadata"]["generation"] for each in release.namespace.list("deployments")]

    release.kubectl("scale", f"deployment/{NAME}-cache-service", "--replicas=1")
    before = generations()
    with pytest.raises(Failed, match="scaled to 1 outside Helm") as refusal:
        release.upgrade({}, "--set", "logLevel=debug")
    assert generations() == before

    [remedy] = re.findall(r"kubectl -n .*'", str(refusal.value))
    run("sh", "-c", remedy, env=release.namespace.env)
    release.upgrade({}, *WAIT)
    assert len(release.pods("cache-service")) == 2


def test_a_frozen_worker_is_restarted_in_about_a_minute(release):
    def restarts():
        [pod] = release.pods("worker")
        return pod["status"]["containerStatuses"][0]["restartCount"]

    # The sandbox has a PID namespace of its own, so these are the pods' processes and no others.
    [worker] = (each for each in psutil.process_iter() if each.cmdline()[-1:] == ["worker"])
    assert restarts() == 0
    worker.suspend()
    frozen = time.monotonic()
    wait_until(restarts, 100)
    print(f"it was restarted after {time.monotonic() - frozen:.0f} s")
    release.wait_until_serving()
    with release.client() as client:
        assert client.generate("Hello", max_tokens=1).usage.completion_tokens == 1
