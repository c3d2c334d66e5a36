"""A CPU worker with the default model, under the memory limit of its container."""

import re

import pytest

from tests.cluster.release import WAIT
from tests.deploy.cluster import wait_until

pytestmark = pytest.mark.timeout(900)

REAL = {"model": {"id": "/models/real", "name": "real"}}
# SmolLM2-135M in float32: 30 layers, keys and values, 3 heads of 64, and 16 tokens.
BLOCK_BYTES = 30 * 2 * 3 * 64 * 16 * 4


def last_exit(release):
    """Returns how the worker's container ended before its latest start, if it has."""
    for pod in release.pods("worker"):
        for status in pod["status"].get("containerStatuses", []):
            return status["lastState"].get("terminated")
    return None


def test_a_limit_that_is_too_low_gives_the_sizes_and_one_of_4_gib_goes_to_the_pool(release):
    release.install(REAL | {"worker": {"resources": {"limits": {"memory": "512Mi"}}}})
    assert wait_until(lambda: last_exit(release), 300)["reason"] != "OOMKilled"
    log = release.kubectl("logs", *release.pod_names("worker"), "--previous")
    assert re.search(r"limit of 512 MiB is too low.*\(257 MiB for the weights", log)

    release.upgrade({"worker": {"resources": {"limits": {"memory": "4Gi"}}}}, *WAIT)
    release.wait_for_rollouts()
    pool_bytes = release.metric("worker", "prefixgate_worker_tier_blocks") * BLOCK_BYTES
    print(f"the pool has {pool_bytes / 2**30:.2f} GiB")
    assert pool_bytes > 2 * 2**30

    release.wait_until_serving()
    with release.client() as client:
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        cold, warm = (client.generate(messages=messages, temperature=0) for _ in range(2))
    assert "Paris" in cold.text and warm.text == cold.text and warm.usage.cached_tokens
