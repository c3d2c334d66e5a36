"""A worker's pod with vLLM, into whose image the chart puts the plug-in."""

import json

import pytest

from tests.cluster import backends
from tests.cluster.release import NAME, VERSION, WAIT
from tests.deploy.chart import VLLM, Failed
from tests.deploy.cluster import wait_until
from tests.support.vllm.real import CPU_FLAGS
from tests.support.vllm.releases import NEWEST

pytestmark = pytest.mark.timeout(1200)

PROMPT = "A prefix that is to be erased. " * 20
_COUNT_NONZERO_BYTES = """
import httpx
body = {"method": "probe_nonzero_bytes"}
print(httpx.post("http://127.0.0.1:8000/collective_rpc", json=body, timeout=60).text)
"""


def python_beside_vllm(release, script):
    [pod] = release.pod_names("worker")
    return release.kubectl("exec", pod, "--container=vllm", "--", "python3", "-c", script)


def nonzero_kv_bytes(release):
    [[count]] = json.loads(python_beside_vllm(release, _COUNT_NONZERO_BYTES))["results"]
    return count


def ask(release):
    with release.client() as client:
        return client.generate(PROMPT, max_tokens=8, temperature=0, ignore_eos=True)


def test_the_plugin_gives_a_hit_a_store_and_a_purge_that_erases(release, group):
    release.node.add_image("worker-vllm", f"docker.io/library/prefixgate-worker-vllm:{VERSION}")
    release.node.add_image("vllm", f"localhost/vllm-cpu:v{NEWEST}")
    values = backends.bucket(release, group)
    probe = {"name": "VLLM_SERVER_DEV_MODE", "value": "1"}
    small = {"requests": {"cpu": "20m", "memory": "1Gi"}}
    vllm = {"extraArgs": CPU_FLAGS, "extraEnv": [probe], "resources": small}
    vllm["image"] = {"repository": "localhost/vllm-cpu", "tag": f"v{NEWEST}"}
    values["worker"] |= {"gpus": 0, "vllm": vllm}
    release.install(values, *WAIT, base=VLLM)
    with pytest.raises(Failed, match="No module named 'prefixgate_worker'"):
        python_beside_vllm(release, "import prefixgate_worker")

    cold, warm = ask(release), ask(release)
    assert cold.usage.cached_tokens == 0
    assert warm.usage.cached_tokens == (warm.usage.prompt_tokens - 1) // 16 * 16
    assert warm.token_ids == cold.token_ids

    # KV reaches the store, and comes back, through the two containers' /dev/shm.
    release.kubectl("rollout", "restart", f"deployment/{NAME}-worker")
    release.wait_for_rollouts()
    wait_until(lambda: release.metric("cache-service", "prefixgate_store_bytes"))
    release.wait_until_serving()
    loaded = ask(release)
    assert loaded.usage.cached_tokens >= 512 and loaded.token_ids == cold.token_ids

    assert nonzero_kv_bytes(release) > 0
    with release.client() as client:
        assert client.purge() >= warm.usage.cached_tokens
    assert nonzero_kv_bytes(release) == 0
    assert ask(release).usage.cached_tokens == 0
