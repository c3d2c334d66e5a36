"""The chart's commands for the plug-in, run as rendered beside a real vLLM."""

import asyncio
import json
import os
import re
import shutil
import sys
from pathlib import Path

import httpx
import pytest

from tests.deploy.chart import expand, run
from tests.deploy.cluster import wait_until
from tests.deploy.vllm_pod import by_name, worker
from tests.support.needs import ROOT, missing
from tests.support.system import tokens
from tests.support.vllm.real import Vllm
from tests.support.vllm.releases import HOME, INSTALLED, NEWEST, PYTHON, environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def prepare(container, volumes, python, image_variables):
    """Returns a container's command line and variables, with its volumes as folders of `volumes`.

    `python` and `image_variables` stand for the container's image.
    """
    folders = {each["mountPath"]: str(volumes / each["name"]) for each in container["volumeMounts"]}
    for folder in folders.values():
        Path(folder).mkdir(exist_ok=True)

    def local(word):
        return re.sub("|".join(folders), lambda match: folders[match[0]], expand(word, {}))

    given = {each["name"]: expand(each["value"], {}) for each in container.get("env", [])}
    variables = {name: folders.get(value, value) for name, value in given.items()}
    variables["PATH"] = f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"
    return [*map(local, container["command"] + container["args"])], image_variables | variables


def copy_plugin(pod, volumes):
    """Runs the init container, and returns the folder that it fills."""
    copier = by_name(pod["spec"]["initContainers"])["copy-plugin"]
    argv, variables = prepare(copier, volumes, sys.executable, dict(os.environ))
    run(shutil.which(argv[0], path=variables["PATH"]), *argv[1:], env=variables, cwd=volumes)
    return volumes / "vllm-plugin"


def test_the_copy_has_two_packages_and_nothing_compiled_and_can_be_made_again(tmp_path):
    for _ in range(2):  # The kubelet runs init containers again when it rebuilds a pod's sandbox.
        folder = copy_plugin(worker(), tmp_path)
    assert {path.name for path in folder.iterdir()} == {"prefixgate", "prefixgate_worker"}
    suffixes = {path.suffix for path in folder.rglob("*") if path.is_file()}
    assert ".py" in suffixes and suffixes <= {".py", ".pyi", ".typed", ".c", ".h"}


async def test_vllm_runs_the_copied_plugin_and_a_worker_purges_through_it(
    start, group, tiny_model, tmp_path
):
    """vLLM is found through the operator's PYTHONPATH, and the plug-in only through the copy."""
    if not INSTALLED.exists():
        missing("vLLM is not installed: run make install-vllm")
    path = {"name": "PYTHONPATH", "value": f"{HOME / NEWEST}{os.pathsep}{ROOT}"}
    values = "model.id=/models/tiny,model.existingClaim=checkpoints"
    pod = worker("--set", values, "--set-json", f"worker.vllm.extraEnv={json.dumps([path])}")
    model = shutil.copytree(tiny_model, tmp_path / "models/tiny")
    copy_plugin(pod, tmp_path)

    sidecar = by_name(pod["spec"]["initContainers"])["vllm"]
    argv, variables = prepare(sidecar, tmp_path, PYTHON, environment())
    assert variables["PYTHONPATH"] == path["value"]
    on_cpu = Vllm(model)  # Its flags come last, so its free port replaces the chart's.
    server = group.spawn("vllm", [*argv, *map(str, on_cpu.flags)], variables)

    def is_healthy():
        assert server.is_alive, "\n".join(server.output)
        try:
            return httpx.get(f"{on_cpu.url}/health", trust_env=False).is_success
        except httpx.TransportError:
            return False

    await asyncio.to_thread(wait_until, is_healthy, 400)
    system = await start(model=model, vllm_url=on_cpu.url, block_size=16)
    client, prompt = system.client(), tokens(2 * 16 + 1, 0)

    async def cached_tokens():
        return (await client.generate(token_ids=prompt, max_tokens=1)).usage.cached_tokens

    assert [await cached_tokens(), await cached_tokens()] == [0, 32]
    assert await client.purge() == 32  # Through a stock vLLM, a purge fails.
    assert await cached_tokens() == 0
