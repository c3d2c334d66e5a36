import pytest
from pydantic import ValidationError

from prefixgate.internal.config.vllm import is_local
from prefixgate.internal.settings.worker import VllmOptions, WorkerSettings
from prefixgate_cli.local.options import LocalOptions

URL = "http://127.0.0.1:8001"


@pytest.mark.parametrize("given", [URL, f"{URL}/", f"{URL}/v1", f" {URL}/v1/\n", "127.0.0.1:8001"])
def test_a_url_may_be_typed_in_the_usual_ways(given):
    assert VllmOptions(vllm_url=given).vllm_url == URL


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vllm_url": "tcp://127.0.0.1:5557"}, "must be a URL such as"),
        ({"vllm_url": "http://user:secret@127.0.0.1"}, "a key goes in --vllm-api-key"),
        ({"vllm_url": URL, "vllm_events": "5557"}, "tcp://HOST:PORT or ipc://PATH"),
        ({"vllm_url": URL, "vllm_events": "tcp://*:99999"}, "tcp://HOST:PORT or ipc://PATH"),
        ({"vllm_url": URL, "vllm_api_key": "a\nb"}, "printable ASCII"),
        ({"vllm_events": "tcp://*:5557"}, "--vllm-events"),
        ({"vllm_url": URL, "kv_blocks": 8}, "--kv-blocks cannot be used with --vllm-url"),
        ({"vllm_url": URL, "exact": True}, "--exact cannot be used with --vllm-url"),
        ({"vllm_url": URL, "kv_host_bytes": "1GiB"}, "--kv-host-bytes cannot be used"),
    ],
)
def test_a_worker_and_up_refuse_the_same(options, cause):
    with pytest.raises(ValidationError, match=cause):
        WorkerSettings(tenants="t", internal_token="x" * 16, **options)
    with pytest.raises(ValidationError, match=cause):
        LocalOptions(**options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"vllm_url": [URL, f"{URL}/v1"]}, "--vllm-url: each server needs one of its own"),
        ({"vllm_url": [URL, "b:1"], "vllm_events": ["ipc://e"]}, "once for each --vllm-url"),
        ({"vllm_url": URL, "model": ["x", "y"]}, "write MODEL=URL, where MODEL is one of x, y"),
        ({"vllm_url": URL, "workers": 2}, "each --vllm-url gets one worker"),
    ],
)
def test_up_says_which_server_it_cannot_place(options, cause):
    with pytest.raises(ValidationError, match=cause):
        LocalOptions(**options)


def test_up_takes_a_native_model_beside_one_in_vllm():
    options = LocalOptions(model=["x", "y"], vllm_url=f"y={URL}", kv_blocks="x=8", threads=1)
    assert [[s.vllm_url for s in group.servers] for group in options.groups()] == [[], [URL]]


def test_a_worker_and_up_take_a_store_and_a_protection_time_beside_vllm():
    given = {"vllm_url": URL, "kv_store": "s3://bucket", "protection_seconds": 9}
    worker = WorkerSettings(tenants="t", internal_token="x" * 16, **given)
    for options in (worker, LocalOptions(**given)):
        assert (options.kv_store, options.protection_seconds) == ("s3://bucket", 9)


def test_what_counts_as_loopback():
    local = [URL, "http://localhost:1", "http://[::1]:1", "tcp://127.0.0.1:1", "ipc:///run/e"]
    exposed = ["tcp://*:5557", "tcp://0.0.0.0:1", "http://gpu-box:8000", "http://192.0.2.1"]
    assert [*filter(is_local, local + exposed)] == local
