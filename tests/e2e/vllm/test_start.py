"""What a worker demands of vLLM, at its start and when vLLM comes back."""

import asyncio

import psutil
import pytest
from structlog.testing import capture_logs

from prefixgate import AsyncClient, Error
from prefixgate.internal.config.errors import ConfigError
from prefixgate_cli.local.system import LocalOptions, LocalSystem
from prefixgate_cli.tenants.editor import add_tenant
from prefixgate_worker.vllm.stock import tracking
from tests.support.checkpoints import make_checkpoint
from tests.support.cli import run_process
from tests.support.ports import PICKS_OWN_PORTS, free_port
from tests.support.system import B, eventually, tokens

pytestmark = pytest.mark.slow

PROMPT = tokens(4 * B + 1, 0)
LARGE_BLOCKS = ("--block-size", "32")
ALONE = {"gateways": 0, "cache_services": 0}

WRONG_FLAGS = {
    "without --disable-log-stats": ["--disable-log-stats"],
    "with --enable-prefix-caching": ["--no-enable-prefix-caching"],
    "with --enable-prompt-tokens-details": ["--no-enable-prompt-tokens-details"],
    "with --kv-events-config": ["--kv-events-config", '{"enable_kv_cache_events": false}'],
}
# No flag gives these on one CPU.
WRONG_PAGES = {
    "answers /v1/models in an unknown form": ("/v1/models", lambda _: "<html>"),
    "answers /metrics with status 404": ("/metrics", lambda _: None),
    "--data-parallel-size": ("/metrics", lambda text: text + text.replace('e="0"', 'e="1"')),
    "has another tokenizer": ("/tokenize", lambda _: '{"tokens": [100, 101]}'),
}


@pytest.mark.parametrize("cause", WRONG_FLAGS)
async def test_a_server_with_a_wrong_flag_is_refused_by_name(start_vllm, start, monkeypatch, cause):
    monkeypatch.setattr(tracking, "PROBE_SECONDS", 0.01)
    vllm = await start_vllm(*WRONG_FLAGS[cause], plugin=False)
    with pytest.raises(ConfigError, match=cause):
        await start(**vllm.settings, **ALONE)


@pytest.mark.parametrize("cause", WRONG_PAGES)
async def test_a_server_with_a_wrong_answer_is_refused_by_name(vllm_proxy, start, cause):
    vllm = await vllm_proxy()
    vllm.pages.update([WRONG_PAGES[cause]])
    with pytest.raises(ConfigError, match=cause):
        await start(**vllm.settings, **ALONE)


async def test_a_server_with_another_model_is_refused(stock_vllm, start, tmp_path):
    other = make_checkpoint(tmp_path)
    with pytest.raises(ConfigError, match=f"serves {stock_vllm.model}, not {other}"):
        await start(**stock_vllm.settings, model=other, **ALONE)


async def test_the_worker_takes_vllms_sizes_and_a_gateway_with_another_says_so(start_vllm, start):
    flags = ("--num-gpu-blocks-override", "101", "--max-model-len", "1024", "--api-key", "its-key")
    vllm = await start_vllm(*LARGE_BLOCKS, *flags, plugin=False)
    with pytest.raises(ConfigError, match="give that as --vllm-api-key"):
        await start(**vllm.settings, **ALONE)
    system = await start(**vllm.settings, vllm_api_key="its-key", gateways=0)
    await system.add("gateways")

    async def listed():
        if not (workers := (await system.admin("ListWorkers")).workers):
            return None  # The new gateway has yet to find it.
        [worker] = workers
        return "incompatible" in str(worker.problem) and worker

    worker = await eventually(listed)
    assert "block size 32, not 16" in str(worker.problem) and "--block-size" in str(worker.problem)
    assert worker.total_blocks == 100
    with pytest.raises(ConfigError, match="has blocks of 32 tokens, not 64"):
        await system.add("workers", block_size=64)


@pytest.mark.parametrize("how", ["path", "every interface", "a port that is taken"])
async def test_events_arrive_when_vllm_is_the_one_that_binds(stock_vllm, vllm_proxy, start, how):
    """The proxy binds a port in vLLM's place, since vLLM would do so only on every interface."""
    vllm = stock_vllm
    if how != "path":
        vllm = await vllm_proxy()
        vllm.publisher.disconnect(vllm.events)
        vllm.publisher.bind(vllm.events)
    endpoint = vllm.events.replace("127.0.0.1", "*") if how == "every interface" else vllm.events
    with capture_logs() as logs:
        system = await start(vllm_url=vllm.url, vllm_events=endpoint)
    await system.client().generate(token_ids=PROMPT, max_tokens=1)
    assert (await system.client().cache_status()).held_tokens == 4 * B
    assert any("not on loopback" in log["event"] for log in logs) == ("*" in endpoint)


async def test_it_waits_for_vllm_and_checks_the_one_that_comes_back(vllm_proxy, start):
    vllm = await vllm_proxy()
    await vllm.kill()
    starting = asyncio.create_task(start(**vllm.settings))
    await asyncio.sleep(0.5)
    assert not starting.done()
    await vllm.start()
    system = await starting

    await vllm.kill()
    await system.serving(0)
    with pytest.raises(Error, match="vLLM is away"):
        await system.client().generate(token_ids=PROMPT)
    vllm.drops_salts = True
    await vllm.start()
    worker = system.workers.pop()
    await asyncio.wait([worker._task], timeout=10)
    with pytest.raises(ConfigError, match="ignores cache_salt"):
        await worker.stop()


@PICKS_OWN_PORTS
async def test_up_takes_the_block_size_from_vllm_and_its_workers_have_no_torch(
    start_vllm, tiny_model
):
    servers = [await start_vllm(*LARGE_BLOCKS, plugin=False) for _ in range(2)]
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
            assert [each.usage.cached_tokens for each in answers] == [0, 4 * B]
            assert await client.purge() == 4 * B
        worker = psutil.Process(system.group.children["worker-2"].process.pid)
        assert not [each for each in worker.memory_maps() if "torch" in each.path]


async def test_up_ends_at_once_with_what_is_wrong(stock_vllm, start_vllm, tiny_model):
    vllm, other = await start_vllm(*LARGE_BLOCKS, plugin=False), stock_vllm
    for arguments, cause in [
        (["--block-size", 16], "has blocks of 32 tokens, not 16; leave out --block-size"),
        (["--vllm-url", other.url], "differ in --block-size: 32 at"),
        (["--vllm-url", f"127.0.0.1:{free_port()}"], "does not answer"),
    ]:
        command = ["up", "--model", tiny_model, "--vllm-url", vllm.url, *arguments]
        result = await asyncio.to_thread(run_process, *command)
        assert (result.returncode, cause in " ".join(result.stderr.split())) == (1, True)
