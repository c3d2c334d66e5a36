"""`prefixgate up --kv-store` beside `--vllm-url`."""

import asyncio
import contextlib

import pytest

from prefixgate import AsyncClient
from prefixgate_cli.local.system import LocalOptions, LocalSystem
from prefixgate_cli.tenants.editor import add_tenant
from tests.support.cli import run_process
from tests.support.ports import PICKS_OWN_PORTS
from tests.support.system import tokens

pytestmark = [pytest.mark.slow, PICKS_OWN_PORTS]

FREE_PORTS = dict.fromkeys(["grpc_port", "http_port", "metrics_port"], 0)
WHOLE = 256
PROMPT = tokens(WHOLE + 1, 0)


@pytest.fixture
def up(tmp_path):
    """`async with up(**options) as client` runs a system with the test's store and tenant."""
    key = add_tenant(tmp_path / "tenants.yaml", "a")
    kept = {"tenants": tmp_path / "tenants.yaml", "state_dir": tmp_path / "state"}
    kept |= {"kv_store": str(tmp_path / "store"), "kv_store_wait_seconds": 30}

    @contextlib.asynccontextmanager
    async def up(**given):
        options = LocalOptions(**kept, **FREE_PORTS, protection_seconds=60, **given)
        with await asyncio.to_thread(LocalSystem, options) as system:
            await asyncio.to_thread(system.start)
            async with AsyncClient(system.address, key) as client:
                yield client
            await asyncio.to_thread(system.drain)

    return up


def objects(tmp_path):
    return [path for path in tmp_path.glob("store/objects/**/*") if path.is_file()]


async def test_with_the_plugin_a_restart_loads_from_the_store_and_a_purge_empties_it(
    up, start_vllm, tiny_model, tmp_path
):
    given = {"model": tiny_model, "vllm_url": (await start_vllm()).url}
    async with up(**given) as client:
        await client.generate(token_ids=PROMPT, max_tokens=1)
    assert objects(tmp_path)
    async with up(**given) as client:
        answer = await client.generate(token_ids=PROMPT, max_tokens=1)
        assert answer.usage.loaded_tokens == WHOLE
        await client.purge()
        assert not objects(tmp_path)


async def test_beside_a_stock_vllm_the_store_stays_with_the_native_model(
    up, stock_vllm, tiny_model, agent_model, tmp_path
):
    models = {"model": [str(tiny_model), str(agent_model)], "model_free": True}
    async with up(**models, vllm_url=f"{tiny_model}={stock_vllm.url}") as client:
        for model in models["model"]:
            await client.generate(token_ids=PROMPT, max_tokens=1, model=model)
    assert objects(tmp_path)


async def test_with_only_a_stock_vllm_up_ends_with_the_remedy(stock_vllm, tiny_model, tmp_path):
    command = ["up", "--model", tiny_model, "--vllm-url", stock_vllm.url, "--kv-store", tmp_path]
    command += [f"--{name.replace('_', '-')}=0" for name in FREE_PORTS]
    result = await asyncio.to_thread(run_process, *command)
    said = " ".join(result.stderr.split())
    assert result.returncode == 1 and "worker-1 did not start: --kv-store needs the plug-in" in said
    assert "start that server with `prefixgate-vllm serve`" in said
