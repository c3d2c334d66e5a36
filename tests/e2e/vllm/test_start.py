"""What a worker demands of vLLM, at its start and when vLLM comes back."""

import asyncio
import json

import psutil
import pytest
from structlog.testing import capture_logs

from prefixgate import AsyncClient, Error
from prefixgate.internal.config.errors import ConfigError
from prefixgate_cli.local.system import LocalOptions, LocalSystem
from prefixgate_cli.tenants.editor import add_tenant
from prefixgate_worker.vllm.stock import tracking
from tests.support.cli import run_process
from tests.support.ports import PICKS_OWN_PORTS, free_port
from tests.support.system import eventually, tokens
from tests.support.vllm.stand_in import BLOCK

pytestmark = pytest.mark.slow

PROMPT = tokens(2 * BLOCK + 1, 0)


def page(path, change):
    return lambda vllm: vllm.pages.update({path: change(vllm.pages[path])})


def attribute(name, value):
    return lambda vllm: setattr(vllm, name, value)


FAULTS = {
    "serves other, not /": page(
        "/v1/models", lambda _: json.dumps({"data": [{"id": "alias", "root": "other"}]})
    ),
    "answers /v1/models in an unknown form": page("/v1/models", lambda _: "<html>"),
    "answers /metrics with status 404": lambda vllm: vllm.pages.pop("/metrics"),
    "without --disable-log-stats": page("/metrics", lambda _: ""),
    "--data-parallel-size": page(
        "/metrics", lambda text: text + "\n" + text.replace('engine="0"', 'engine="1"')
    ),
    "with --enable-prefix-caching": page(
        "/metrics", lambda text: text.replace('caching="True"', 'caching="False"')
    ),
    "with --enable-prompt-tokens-details": attribute("counts_cached", False),
    "ignores cache_salt": attribute("takes_salts", False),
    "has another tokenizer": page("/tokenize", lambda _: '{"tokens": [100, 101]}'),
    "give that as --vllm-api-key": attribute("api_key", "its-key"),
    "with --kv-events-config": attribute("loses_events", True),
}


@pytest.mark.parametrize("cause", FAULTS)
async def test_a_server_that_could_not_serve_rightly_is_refused_by_name(
    stand_in, start, monkeypatch, cause
):
    monkeypatch.setattr(tracking, "PROBE_SECONDS", 0.01)
    FAULTS[cause](vllm := await stand_in())
    with pytest.raises(ConfigError, match=cause):
        await start(**vllm.settings, block_size=BLOCK, gateways=0, cache_services=0)


async def test_the_worker_takes_vllms_sizes_and_a_gateway_with_another_says_so(stand_in, start):
    vllm = await stand_in(num_gpu_blocks=101)
    vllm.api_key = "its-key"
    system = await start(**vllm.settings, vllm_api_key="its-key", gateways=0)
    await system.add("gateways")

    async def listed():
        [worker] = (await system.admin("ListWorkers")).workers
        return "incompatible" in str(worker.problem) and worker

    worker = await eventually(listed)
    assert "block size 32, not 16" in str(worker.problem) and "--block-size" in str(worker.problem)
    assert worker.total_blocks == 100
    with pytest.raises(ConfigError, match="has blocks of 32 tokens, not 64"):
        await system.add("workers", block_size=64)


@pytest.mark.parametrize("how", ["path", "every interface", "a port that vLLM has"])
async def test_events_arrive_when_vllm_is_the_one_that_binds(
    stand_in, start, tmp_path_factory, how
):
    port = free_port()
    path = f"ipc://{tmp_path_factory.mktemp('e')}/s"
    vllm = await stand_in(events=path if how == "path" else f"tcp://127.0.0.1:{port}", binds=True)
    endpoint = f"tcp://*:{port}" if how == "every interface" else vllm.events
    with capture_logs() as logs:
        system = await start(vllm_url=vllm.url, vllm_events=endpoint, block_size=BLOCK)
    await system.client().generate(token_ids=PROMPT, max_tokens=1)
    assert (await system.client().cache_status()).held_tokens == 2 * BLOCK
    assert any("not on loopback" in log["event"] for log in logs) == ("*" in endpoint)


async def test_it_waits_for_vllm_and_checks_the_one_that_comes_back(stand_in, start):
    vllm = await stand_in()
    await vllm.kill()
    starting = asyncio.create_task(start(**vllm.settings, block_size=BLOCK))
    await asyncio.sleep(0.5)
    assert not starting.done()
    await vllm.start()
    system = await starting

    await vllm.kill()
    await system.serving(0)
    with pytest.raises(Error, match="vLLM is away"):
        await system.client().generate(token_ids=PROMPT)
    vllm.takes_salts = False
    await vllm.start()
    worker = system.workers.pop()
    await asyncio.wait([worker._task], timeout=10)
    with pytest.raises(ConfigError, match="ignores cache_salt"):
        await worker.stop()


@PICKS_OWN_PORTS
async def test_up_takes_the_block_size_from_vllm_and_its_workers_have_no_torch(
    stand_in, tiny_model
):
    servers = [await stand_in(), await stand_in()]
    options = LocalOptions(
        model=tiny_model,
        vllm_url=[each.url for each in servers],
        vllm_events=[each.events for each in servers],
        purge_without_erasing=True,
        **dict.fromkeys(["grpc_port", "http_port", "metrics_port"], 0),
    )
    with await asyncio.to_thread(LocalSystem, options) as system:
        key = add_tenant(system.tenants, "a")
        await asyncio.to_thread(system.start)
        async with AsyncClient(system.address, key) as client:
            answers = [await client.generate(token_ids=PROMPT, max_tokens=1) for _ in range(2)]
            assert [each.usage.cached_tokens for each in answers] == [0, 2 * BLOCK]
            assert await client.purge() == 2 * BLOCK
        worker = psutil.Process(system.group.children["worker-2"].process.pid)
        assert not [each for each in worker.memory_maps() if "torch" in each.path]


async def test_up_ends_at_once_with_what_is_wrong(stand_in, tiny_model):
    vllm, other = await stand_in(), await stand_in(block_size=64)
    for arguments, cause in [
        (["--block-size", 16], "has blocks of 32 tokens, not 16; leave out --block-size"),
        (["--vllm-url", other.url], "differ in --block-size: 32 at"),
        (["--vllm-url", f"127.0.0.1:{free_port()}"], "does not answer"),
    ]:
        command = ["up", "--model", tiny_model, "--vllm-url", vllm.url, *arguments]
        result = await asyncio.to_thread(run_process, *command)
        assert (result.returncode, cause in " ".join(result.stderr.split())) == (1, True)
