"""The plug-in in the chart: how it gets into vLLM's image, its store, and what is refused."""

import json
import re

import pytest

from tests.deploy.chart import VLLM, Failed, env, pods, settings_of
from tests.deploy.hook import check
from tests.deploy.vllm_pod import SECOND, STOCK, by_name, extra_args, flags, vllm, worker
from tests.support.vllm.releases import NEWEST, RELEASES

pytestmark = pytest.mark.slow

BUCKET = "store.s3.url=s3://kv,store.s3.existingSecret=aws"


def mounts(container):
    return {each["mountPath"]: each["name"] for each in container["volumeMounts"]}


def test_the_workers_image_gives_the_plugin_before_vllm_starts_without_events():
    pod = worker("--set", "worker.image.tag=mine,worker.resources.limits.memory=2Gi")
    [own], (copier, sidecar) = pod["spec"]["containers"], pod["spec"]["initContainers"]
    for field in ("image", "imagePullPolicy", "resources", "securityContext"):
        assert copier[field] == own[field]
    assert sidecar["image"] == f"vllm/vllm-openai:v{NEWEST}"
    assert flags(pod).keys() == {"--host", "--port", "--block-size", "--revision"}
    assert settings_of(pod).vllm_url and settings_of(pod).vllm_events is None


@pytest.mark.parametrize(
    ("buffer", "num_bytes"), [("null", 1 << 30), ("1.5gb", 1_500_000_000), (3 << 30, 3 << 30)]
)
def test_with_a_store_both_containers_have_one_user_and_enough_shared_memory(buffer, num_bytes):
    values = f"{BUCKET},worker.vllm.sharedMemory=2Gi,worker.options.kv-store-buffer-bytes={buffer}"
    pod = worker("--set", values)
    [own], volumes = pod["spec"]["containers"], by_name(pod["spec"]["volumes"])
    settings = settings_of(pod)
    assert (settings.kv_store, settings.kv_store_buffer_bytes) == ("s3://kv", num_bytes)
    assert mounts(own)["/dev/shm"] == mounts(vllm(pod))["/dev/shm"]
    shared = volumes[mounts(own)["/dev/shm"]]["emptyDir"]
    assert shared == {"medium": "Memory", "sizeLimit": str((2 << 30) + num_bytes)}
    assert pod["spec"]["securityContext"]["runAsUser"]
    assert all("runAsUser" not in each["securityContext"] for each in (own, vllm(pod)))
    assert pod["spec"]["terminationGracePeriodSeconds"] == 250


def test_only_the_worker_reaches_the_store_and_without_one_it_shares_no_memory():
    for values, mark in [(BUCKET, "AWS_SECRET_ACCESS_KEY"), ("store.existingClaim=kv", "/store")]:
        spec = worker("--set", values)["spec"]
        assert mark in json.dumps(spec["containers"])
        assert mark not in json.dumps(spec["initContainers"])
    assert "/dev/shm" not in mounts(worker()["spec"]["containers"][0])


def test_the_hook_takes_a_store_and_its_options():
    options = "worker.options.protection-seconds=60,worker.options.kv-store-wait-seconds=1"
    check(*VLLM, "--set", f"store.existingClaim=kv,{options}")


def test_one_model_can_be_stock_beside_one_with_the_plugin():
    own = "extraModels[0].worker.vllm"
    rendered = pods(*VLLM, "--set", f"{BUCKET},{SECOND},{own}.plugin=false,{own}.image.tag=v0.30.0")
    assert rendered["worker"] == worker("--set", BUCKET)
    assert vllm(rendered["worker-large"])["command"] == ["vllm", "serve"]
    assert "PREFIXGATE_KV_STORE" not in env(rendered["worker-large"])


@pytest.mark.parametrize(
    "values",
    [
        ("--set", "worker.vllm.image.tag=v0.30.0"),
        ("--set", "worker.vllm.image.tag=v0.9.2-cu129,worker.vllm.image.repository=a/vllm-openai"),
        ("--set", "model.worker.vllm.image.tag=v0.34.1"),
        extra_args("--kv-offloading-size", 8),
        extra_args("--enable_sleep_mode"),
        extra_args("--api-server-count=2"),
        extra_args("-asc", 2),
        extra_args("--scheduling-pol", "priority"),
        extra_args("--scheduler-cls=mine.Scheduler"),
        extra_args("--no-enable-chunked-prefill"),
    ],
    ids=lambda values: values[1],
)
def test_what_the_plugin_would_refuse_is_refused_and_still_runs_without_it(values):
    with pytest.raises(Failed, match=r"plug-in|purge") as refusal:
        worker(*values)
    assert "or set worker.vllm.plugin=false" in str(refusal.value)
    assert vllm(worker(*values, *STOCK))["command"] == ["vllm", "serve"]


@pytest.mark.parametrize(
    "image",
    [
        *(f"vllm/vllm-openai:v{release}" for release in RELEASES),
        "vllm/vllm-openai:v1.0.0",
        "vllm/vllm-openai:nightly",
        "acme/inference:v0.1.0",
    ],
)
def test_an_image_that_may_hold_a_supported_release_is_left_to_the_plugin(image):
    repository, tag = image.split(":")
    values = f"worker.vllm.image.repository={repository},worker.vllm.image.tag={tag}"
    assert vllm(worker("--set", values))["image"] == image


def test_the_harmless_values_of_those_flags_pass():
    words = ["--api-server-count", 1, "--scheduling-policy=fcfs", "--enable-chunked-prefill"]
    assert vllm(worker(*extra_args(*words)))["args"][-4:] == list(map(str, words))


@pytest.mark.parametrize("place", ["worker", "model.worker"])
def test_a_memory_limit_that_the_stores_buffers_would_fill_is_refused(place):
    with pytest.raises(Failed, match=re.escape(f" {place}.resources.limits.memory is 1Gi, which")):
        worker("--set", f"{BUCKET},{place}.resources.limits.memory=1Gi")
