"""A signal ends a container's first process at any stage of its start.

Each test holds the process in one stage for good, so only the signal can end it.
"""

import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import tomllib

import psutil
import pytest

from tests.support.needs import ROOT, missing, program
from tests.support.ports import free_port
from tests.support.system import eventually, write_tenants
from tests.support.vllm.real import Vllm
from tests.support.vllm.releases import INSTALLED, PYTHON, environment

pytestmark = pytest.mark.slow

SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
BOTH = pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda n: n.name)
HUB_MODEL = "no-such/model"


class Container:
    """Runs one of the package's commands as process 1 of a PID namespace."""

    def __init__(self, group, script, arguments, variables, python=sys.executable):
        # vLLM finds the processes that it must kill in /proc.
        unshare = [program("unshare"), "--map-root-user", "--pid", "--fork", "--mount-proc"]
        if subprocess.run([*unshare, "true"], capture_output=True).returncode:
            pytest.skip("this machine does not allow PID namespaces")
        module, name = SCRIPTS[script].split(":")
        entry = group.folder / script  # As an installer writes it.
        entry.write_text(f"from {module} import {name}\nif __name__ == '__main__':\n    {name}()\n")
        argv = [*unshare, python, entry, *arguments]
        self._child = group.spawn(script, [*map(str, argv)], os.environ | variables)

    async def reaches(self, stage):
        def is_there():
            assert self._child.is_alive, self._child.exit_reason()
            return stage.is_reached()

        await eventually(is_there, 240)

    async def stop(self, number=signal.SIGTERM):
        """Sends the signal from outside the namespace, and returns the exit status."""
        [first] = psutil.Process(self._child.process.pid).children()
        first.send_signal(number)
        await eventually(lambda: not self._child.is_alive, 60)
        return self._child.process.returncode


class SilentServer:
    """A port that takes connections, and never answers."""

    def __init__(self, listener):
        self._listener = listener
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"

    def is_reached(self):
        return bool(select.select([self._listener], [], [], 0)[0])


class Trap:
    """Stands in for a module or a compiler, and never returns."""

    def __init__(self, folder):
        self._folder, self._mark = folder, folder / "reached"
        self._code = f"open({str(self._mark)!r}, 'w').close(); __import__('time').sleep(3600)"

    def module(self, name):
        """Returns the variables under which the import of `name` never ends."""
        (self._folder / f"{name}.py").write_text(self._code)
        return {"PYTHONPATH": str(self._folder)}

    def compiler(self):
        return {"CC": shlex.join([sys.executable, "-c", self._code])}

    def is_reached(self):
        return self._mark.exists()


@pytest.fixture
def silent():
    with socket.create_server(("127.0.0.1", free_port())) as listener:
        yield SilentServer(listener)


@pytest.fixture
def trap(tmp_path):
    (folder := tmp_path / "trap").mkdir()
    return Trap(folder)


@pytest.fixture
def service(group, tmp_path, tiny_model):
    """`service(name, *flags, **variables)` starts a service whose peers do not exist."""
    write_tenants(tmp_path / "tenants.yaml", {"a": {}})

    def service(name, *flags, model=tiny_model, **variables):
        own = {
            "gateway": {"HTTP_PORT": free_port(), "SECRET": "y" * 16, "STATE_DIR": tmp_path},
            "worker": {},
            "cache-service": {"REDIS_URL": f"redis://127.0.0.1:{free_port()}"},
        }[name]
        settings = own | {
            "TENANTS": tmp_path / "tenants.yaml",
            "INTERNAL_TOKEN": "x" * 16,
            "MODEL": model,
            "GRPC_PORT": free_port(),
            "METRICS_PORT": free_port(),
            "CACHE_ADDRESSES": f"127.0.0.1:{free_port()}",
            "WORKER_ADDRESSES": f"127.0.0.1:{free_port()}",
        }
        variables |= {f"PREFIXGATE_{key}": str(value) for key, value in settings.items()}
        return Container(group, "prefixgate", [name, *flags], variables)

    return service


def _silent_hub(silent, folder):
    hub = {"HF_ENDPOINT": f"http://{silent.address}", "HF_HOME": str(folder), "HF_HUB_OFFLINE": "0"}
    return hub | {"no_proxy": "*", "NO_PROXY": "*", "HF_HUB_ETAG_TIMEOUT": "3600"}


@BOTH
@pytest.mark.parametrize("name", ["gateway", "cache-service", "worker"])
async def test_a_service_stops_in_its_first_import(service, trap, name, number):
    container = service(name, **trap.module("typer"))
    await container.reaches(trap)
    assert await container.stop(number) == 0


async def test_another_command_stops_too_but_does_not_claim_success(group, trap):
    container = Container(group, "prefixgate", ["check", "gateway"], trap.module("typer"))
    await container.reaches(trap)
    assert await container.stop() == 128 + signal.SIGTERM


@BOTH
async def test_a_worker_stops_while_an_import_blocks_its_event_loop(service, trap, number):
    container = service("worker", f"--vllm-url=127.0.0.1:{free_port()}", **trap.module("zmq"))
    await container.reaches(trap)
    assert await container.stop(number) == 0


async def test_a_worker_stops_while_its_models_thread_loads(service, trap):
    container = service("worker", "--device=cpu", **trap.module("torch"))
    await container.reaches(trap)
    assert await container.stop() == 0


@pytest.mark.long
async def test_a_worker_stops_while_it_compiles_its_kernels(service, trap):
    container = service("worker", "--device=cpu", **trap.compiler())
    await container.reaches(trap)
    assert await container.stop() == 0


@pytest.mark.parametrize("name", ["gateway", pytest.param("worker", marks=pytest.mark.long)])
async def test_a_service_stops_in_a_download(service, silent, tmp_path, name):
    container = service(name, model=HUB_MODEL, **_silent_hub(silent, tmp_path))
    await container.reaches(silent)
    assert await container.stop() == 0


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("gateway", ["--database-url=postgresql://user@{address}/name"]),
        ("cache-service", ["--redis-url=redis://{address}", "--kv-store={folder}/store"]),
        ("worker", ["--vllm-url={address}"]),
    ],
    ids=["database", "redis", "vllm"],
)
async def test_a_service_stops_while_it_waits_for_a_server(service, silent, tmp_path, name, flags):
    container = service(name, *(f.format(address=silent.address, folder=tmp_path) for f in flags))
    await container.reaches(silent)
    assert await container.stop() == 0


@BOTH
async def test_the_vllm_launcher_stops_in_vllms_imports(group, trap, number):
    container = Container(group, "prefixgate-vllm", ["serve", "model"], trap.module("vllm"))
    await container.reaches(trap)
    assert await container.stop(number) == 0


@pytest.fixture
def launch_vllm(group, release):
    if not INSTALLED.exists():
        missing("vLLM is not installed: run make install-vllm")

    def launch_vllm(model, *flags, **variables):
        arguments, usual = Vllm(model, *flags).argv[1:], environment(release)
        if folder := variables.get("PYTHONPATH"):
            variables["PYTHONPATH"] = os.pathsep.join([folder, usual["PYTHONPATH"]])
        return Container(group, "prefixgate-vllm", arguments, usual | variables, PYTHON)

    return launch_vllm


@pytest.mark.long
async def test_vllm_stops_in_a_download(launch_vllm, silent, tmp_path):
    container = launch_vllm(HUB_MODEL, **_silent_hub(silent, tmp_path))
    await container.reaches(silent)
    assert await container.stop() == 0


@pytest.mark.long
@BOTH
async def test_vllm_stops_while_its_engine_starts(launch_vllm, tiny_model, trap, number):
    flags = ("--worker-extension-cls", "trapped.Extension")
    container = launch_vllm(tiny_model, *flags, **trap.module("trapped"))
    await container.reaches(trap)
    assert await container.stop(number) == 0
