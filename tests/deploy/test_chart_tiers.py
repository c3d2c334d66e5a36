"""Host memory and the store in the chart: who gets what, and what is refused."""

import json
import re

import pytest

from prefixgate.internal.settings.store import WorkerStoreOptions
from tests.deploy.chart import (
    MODELS,
    TIERS,
    Failed,
    by_part,
    env,
    example,
    pods,
    render,
    settings_of,
)
from tests.deploy.hook import check

pytestmark = pytest.mark.slow

BUCKET = "store.s3.url=s3://kv/prod"
USERS = {"cache-service", "worker", "worker-large-8b", "worker-idle"}


def having(text, rendered):
    return {part for part, pod in rendered.items() if text in json.dumps(pod)}


def test_workers_and_cache_services_share_one_folder_and_accept_its_options():
    rendered = pods(*MODELS, *TIERS, "--set", "extraModels[0].worker.options.kv-host-bytes=0.5Gi")
    assert having("store", rendered) == having('"claimName": "kv"', rendered) == USERS
    assert having('{"name": "store", "mountPath": "/store"}', rendered) == USERS
    settings = {part: settings_of(rendered[part]) for part in USERS}
    assert {each.kv_store for each in settings.values()} == {"/store/pg-prefixgate"}

    cache = settings.pop("cache-service")
    assert (cache.kv_store_bytes, cache.kv_store_protection_seconds) == (2 * 10**10, 2_592_000)
    assert cache.tenants == settings["worker"].tenants
    assert "cache-service" in having(f'"mountPath": "{cache.tenants.parent}"', rendered)
    assert {
        part: (each.kv_host_bytes, each.kv_store_buffer_bytes, each.kv_store_wait_seconds)
        for part, each in settings.items()
    } == {
        "worker": (4 << 20, 64 << 20, 5),
        "worker-idle": (4 << 20, 64 << 20, 5),
        "worker-large-8b": (512 << 20, 64 << 20, 5),
    }


def test_a_buckets_keys_reach_workers_and_cache_services_alone_and_no_policy_limits_egress():
    values = f"{BUCKET},store.s3.endpoint=http://minio.test:9000,store.s3.region=here"
    values += ",store.s3.existingSecret=kv-keys,worker.options.kv-store-wait-seconds=0.5"
    objects = render("--set", values)
    rendered = {p: each["spec"]["template"] for p, each in by_part(objects, "Deployment").items()}
    assert having("AWS_", rendered) == having("kv-keys", rendered) == {"worker", "cache-service"}
    for pod in (rendered["worker"], rendered["cache-service"]):
        assert settings_of(pod).kv_store == "s3://kv/prod"
        assert {name: value for name, value in env(pod).items() if name.startswith("AWS_")} == {
            "AWS_ENDPOINT_URL": "http://minio.test:9000",
            "AWS_REGION": "here",
            "AWS_ACCESS_KEY_ID": None,
            "AWS_SECRET_ACCESS_KEY": None,
        }
    assert settings_of(rendered["worker"]).kv_store_wait_seconds == 0.5
    policies = by_part(objects, "NetworkPolicy").values()
    assert [each["spec"]["policyTypes"] for each in policies] == [["Ingress"]] * 4


def test_version_ids_are_ignored_only_on_request():
    for given, expected in (("", False), (",store.s3.ignoreVersionIds=true", True)):
        rendered = pods("--set", BUCKET + given)
        for part in ("worker", "cache-service"):
            assert settings_of(rendered[part]).kv_store_ignore_version_ids is expected


def accounts(*values):
    return {e["metadata"]["name"]: e for e in render(*values) if e["kind"] == "ServiceAccount"}


def test_the_manuals_values_make_an_account_for_the_bucket(tmp_path):
    (file := tmp_path / "values.yaml").write_text(example("Host memory and the store"))
    account = accounts("-f", file)["pg-prefixgate-store"]
    assert "eks.amazonaws.com/role-arn" in account["metadata"]["annotations"]
    rendered = pods("-f", file)
    named = f'"serviceAccountName": "{account["metadata"]["name"]}"'
    assert having(named, rendered) == {"worker", "cache-service"}
    assert settings_of(rendered["worker"]).kv_host_bytes == 64 << 30
    assert settings_of(rendered["cache-service"]).kv_store_bytes == 2 << 40


def test_an_account_that_exists_is_used_and_not_made():
    values = ("--set", f"{BUCKET},store.s3.serviceAccount.name=mine")
    assert accounts(*values).keys() == {"pg-prefixgate-services"}
    assert having('"serviceAccountName": "mine"', pods(*values)) == {"worker", "cache-service"}


def test_each_worker_has_time_to_drain_and_then_to_flush():
    rendered = pods(*MODELS, *TIERS, "--set", "extraModels[0].worker.drainSeconds=600")
    grace = {part: rendered[part]["spec"]["terminationGracePeriodSeconds"] for part in USERS}
    assert grace == {
        "cache-service": 15,
        "worker": 250,
        "worker-idle": 250,
        "worker-large-8b": 1210,
    }


@pytest.mark.parametrize(
    "memory", ["3Gi", "3072Mi", "3221225472", "3.221225472G", "3221225472000m"]
)
def test_the_tiers_must_leave_a_byte_of_the_memory_in_any_unit(memory):
    room = (3 << 30) - WorkerStoreOptions().kv_store_buffer_bytes
    values = f"{BUCKET},worker.resources.requests.memory={memory},worker.options.kv-host-bytes="
    assert settings_of(pods("--set", f"{values}{room - 1}")["worker"]).kv_host_bytes == room - 1
    with pytest.raises(Failed, match=f"requests.memory is {memory}, .* kv-host-bytes of {room} "):
        render("--set", f"{values}{room}")


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"{BUCKET},store.existingClaim=kv", "store.s3.url or store.existingClaim, not both"),
        ("store.s3.url=gs://kv", "store/s3/url"),
        ("store.s3.url=s3://kv/../other", "--kv-store: must be s3://BUCKET/PREFIX"),
        (f"{BUCKET},store.s3.endpoint=minio:9000", "store/s3/endpoint"),
        ("store.s3.region=here", "store.s3.region needs store.s3.url"),
        ("store.existingClaim=kv,store.s3.existingSecret=a", "existingSecret needs store.s3.url"),
        ("store.s3.serviceAccount.create=true", "serviceAccount needs store.s3.url"),
        (f"{BUCKET},store.s3.serviceAccount.annotations.a=b", "needs store.s3.serviceAccount.cr"),
        (f"{BUCKET},store.s3.serviceAccount.name=a,store.s3.existingSecret=b", "would hide"),
        (f"{BUCKET},store.s3.serviceAccount.name=default", "cannot be default"),
        ("store.existingClaim=a,worker.modelCache.existingClaim=a", "a claim of its own"),
        ("store.existingClaim=a,model.existingClaim=a,model.id=/models/a", "a claim of its own"),
        ("cacheService.options.kv-store-bytes=1TiB", "kv-store-bytes needs store.s3.url or"),
        ("model.worker.options.kv-store-wait-seconds=0", "model.worker.options.kv-store-wait-"),
        (f"{BUCKET},cacheService.options.kv-store-bytes=20", "at least 1KiB"),
        ("worker.options.kv-host-bytes=20 gigs", "--kv-host-bytes: must be a number of bytes"),
        ("worker.options.kv-host-bytes=64GiB", "worker.resources.requests.memory is 8Gi"),
        ("worker.options.kv-host-bytes=9000mb", "worker.resources.requests.memory is 8Gi"),
        (
            f"{BUCKET},extraModels[0].id=b,extraModels[0].worker.resources.limits.memory=1G",
            "extraModels[0].worker.resources.limits.memory is 1G, which leaves the workers of b "
            "nothing beside their kv-store-buffer-bytes of 1GiB",
        ),
    ],
)
def test_a_mistake_is_refused_by_name(setting, message):
    with pytest.raises(Failed, match=re.escape(message)):
        check("--set", setting)
