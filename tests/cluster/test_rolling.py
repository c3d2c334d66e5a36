"""No request fails, and no usage is lost, through what operators do to a running release."""

from collections import Counter

import pytest

from tests.cluster import backends
from tests.cluster.release import NAME, WAIT
from tests.cluster.traffic import TENANTS, Traffic
from tests.deploy.cluster import wait_until

pytestmark = pytest.mark.timeout(2400)

EARLIER = "A prefix from before it all. " * 40


def ledger(release):
    sums = {tenant: Counter() for tenant in TENANTS}
    with release.admin() as admin:
        for row in admin.usage():
            names = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
            sums[row.tenant].update({name: getattr(row, name) for name in names})
    return sums


def ask_for_the_earlier_prefix(release, traffic):
    with release.client("a") as client:
        usage = client.generate(EARLIER, max_tokens=1).usage
    traffic.record("a", usage.prompt_tokens, usage.cached_tokens, usage.completion_tokens)
    return usage


def test_no_request_fails_and_the_ledger_and_the_cache_survive(release, group):
    values = backends.database(release) | backends.bucket(release, group)
    release.install(values, *WAIT)
    traffic = Traffic(release.host)
    assert ask_for_the_earlier_prefix(release, traffic).cached_tokens == 0

    with traffic:
        for workload in ("deployment/%s-worker", "deployment/%s-cache-service", "sts/%s-gateway"):
            with traffic.through(f"a restart of {workload % NAME}"):
                release.kubectl("rollout", "restart", workload % NAME)
                release.wait_for_rollouts()

        with traffic.through("an upgrade to other images"):
            release.add_images("next")
            release.upgrade({"image": {"tag": "next"}, "worker": {"image": {"tag": "next"}}})
            release.wait_for_rollouts()
        for part in ("gateway", "cache-service", "worker"):
            images = [pod["spec"]["containers"][0]["image"] for pod in release.pods(part)]
            assert images and all(each.endswith(":next") for each in images)

        for replicas in (2, 1, 2):
            with traffic.through(f"scaling to {replicas} workers"):
                release.upgrade({"worker": {"replicas": replicas}})
                release.wait_for_rollouts()
            assert len(release.pods("worker")) == replicas

        workers = release.pod_names("worker")
        with traffic.through("turning autoscaling on"):
            on = {"autoscaling": {"enabled": True}}
            release.upgrade({"gateway": on, "cacheService": on, "worker": on})
            release.wait_for_rollouts()

        stored_bytes = wait_until(lambda: release.metric("cache-service", "prefixgate_store_bytes"))
        with traffic.through("deleting Redis's pod"):
            release.kubectl("delete", "pod", *release.pod_names("redis"))
            release.wait_for_rollouts()
        assert release.pod_names("worker") == workers

    assert traffic.failures == []

    # Every pod that saw the prefix has gone, so it can come only from the store.
    wait_until(lambda: release.metric("cache-service", "prefixgate_store_bytes") >= stored_bytes)
    usage = ask_for_the_earlier_prefix(release, traffic)
    assert usage.cached_tokens > usage.prompt_tokens / 2

    wait_until(lambda: ledger(release)["a"]["requests"] >= traffic.usage["a"]["requests"])
    wait_until(lambda: ledger(release)["b"]["requests"] >= traffic.usage["b"]["requests"])
    assert ledger(release) == traffic.usage
