"""`prefixgate-vllm serve`: the options that it takes and refuses, and its proof of the hooks."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import tomllib

import httpx
import psutil
import pytest

from prefixgate_worker.vllm_plugin import protocol as p
from tests.support.system import B, eventually, tokens
from tests.support.vllm.real import Vllm
from tests.support.vllm.releases import PYTHON, ROOT, environment

pytestmark = pytest.mark.slow

PROMPT = tokens(2 * B + 1, 0)
CONNECTOR = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
REFUSED = [
    ["--kv-transfer-config", json.dumps(CONNECTOR)],
]
ALSO_REFUSED = [
    ["--data-parallel-size", "2"],
    ["--no-enable-prefix-caching"],
    ["--kv-offloading-size", "1"],
    ["--api-server-count", "2"],
    ["--enable-sleep-mode"],
    ["--scheduling-policy", "priority"],
    ["--scheduler-cls", "some.Scheduler"],
    ["--grpc"],
    ["--no-enable-chunked-prefill"],
]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


async def refusal(vllm):
    """Starts a server that must fail, and returns its log."""
    with pytest.raises(ChildProcessError, match=r"ended with [1-9]") as caught:
        async with asyncio.timeout(90), vllm.running():
            pass
    return str(caught.value)


async def check_serves(start, vllm):
    system = await start(**vllm.settings, model=vllm.model)
    answers = [await system.client().generate(token_ids=PROMPT, max_tokens=1) for _ in range(2)]
    assert [each.usage.cached_tokens for each in answers] == [0, 2 * B]
    assert await system.client().purge() == 2 * B
    return system


@pytest.mark.parametrize("flags", [*REFUSED, *map(long, ALSO_REFUSED)], ids=lambda flags: flags[0])
async def test_an_option_that_breaks_a_guarantee_is_refused_before_a_model_loads(release, flags):
    log = await refusal(Vllm("/no/such/model", *flags, release=release))
    assert log.splitlines()[-1].startswith(f"prefixgate-vllm: {flags[0]} cannot be used here: ")
    assert "Traceback" not in log


async def test_such_an_option_is_refused_in_a_config_file_too(release, tmp_path):
    (config := tmp_path / "vllm.yaml").write_text("scheduling-policy: priority")
    log = await refusal(Vllm("/no/such/model", "--config", config, release=release))
    assert "--scheduling-policy cannot be used here" in log


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("renames_the_cut", "Scheduler._clip_prefill_chunk_end is missing"),
        ("ignores_the_cut", "a cap on a prompt's tokens in a step has no effect"),
        ("skips_zeroing", "a purge leaves KV in the blocks"),
        long("never_calls_the_cut", "its engine has ended"),
        long("keeps_the_kv_elsewhere", "the plug-in does not see the KV in every rank"),
        long("renames_the_kv", "kv_caches"),
        long("fails_in_a_purge", "its engine has ended"),
    ],
)
async def test_a_release_on_which_a_hook_fails_is_refused_by_name(
    tiny_model, release, change, cause
):
    vllm = Vllm(tiny_model, release=release)
    vllm.main = f"tests.support.vllm.cpu.changes:{change}"
    [line] = [each for each in (await refusal(vllm)).splitlines() if "prefixgate-vllm: " in each]
    assert f"does not work on vLLM {release}" in line and cause in line


async def test_an_operators_own_options_work_beside_the_plugin(start_vllm, start, tmp_path):
    (config := tmp_path / "vllm.yaml").write_text("max-model-len: 777\nreasoning-parser: granite")
    middleware = "tests.support.vllm.cpu.middleware.stamp"
    vllm = await start_vllm("--config", config, "--middleware", middleware)
    async with httpx.AsyncClient(trust_env=False) as http:
        reply = await http.get(vllm.url + p.PATH)
    assert (reply.json()["context_tokens"], reply.headers["x-operator"]) == (777, "yes")

    system = await check_serves(start, vllm)
    assert await vllm.memory.nonzero_bytes() == [0]  # through a --worker-extension-cls
    form = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": 42}}}
    answer = await system.client().generate("<think>", response_format=form, temperature=0)
    assert json.loads(answer.text) == 42


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def console_script(folder):
    """Writes `prefixgate-vllm` as an installer does, from the project's entry point."""
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    module, name = scripts["prefixgate-vllm"].split(":")
    text = f"from {module} import {name}\nif __name__ == '__main__':\n    exit({name}())\n"
    (script := folder / "prefixgate-vllm").write_text(text)
    return [script]


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("how", "num_ranks", "ending", "status"),
    [("script", 1, signal.SIGTERM, 0), ("module", 2, signal.SIGKILL, -signal.SIGKILL)],
)
async def test_the_command_spawns_processes_that_serve_and_end_with_it(
    tiny_model, release, start, tmp_path, how, num_ranks, ending, status
):
    vllm = Vllm(tiny_model, "--tensor-parallel-size", num_ranks)
    entry = console_script(tmp_path) if how == "script" else ["-m", "prefixgate_worker.vllm_plugin"]
    variables = environment(release) | {"VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    command = [PYTHON, *entry, *vllm.argv[1:]]
    with subprocess.Popen(command, env=variables, cwd=tmp_path, start_new_session=True) as server:

        async def is_up():
            assert server.poll() is None
            await asyncio.sleep(0.5)
            with contextlib.suppress(httpx.TransportError):
                return await vllm.fetch(p.PATH)

        try:
            assert json.loads(await eventually(is_up, 500))["num_ranks"] == num_ranks
            await check_serves(start, vllm)
            children = psutil.Process(server.pid).children(recursive=True)
            server.send_signal(ending)
            assert await asyncio.to_thread(server.wait, 60) == status
            await eventually(lambda: not any(map(is_alive, children)), 30)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
