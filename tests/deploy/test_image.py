"""The Dockerfile's targets without torch, built by buildah on a Debian base that is made here."""

import asyncio
import contextlib
import os
import shutil
import subprocess

import httpx
import pytest

from prefixgate import AsyncClient, Error
from prefixgate_cli.common.options import variable
from prefixgate_cli.local.private_redis import wait_until_listening
from tests.deploy import vllm_pod
from tests.deploy.chart import run
from tests.deploy.cluster import wait_until
from tests.support.images import Buildah
from tests.support.needs import ROOT
from tests.support.ports import free_port
from tests.support.system import eventually, key_of, write_tenants

pytestmark = [
    pytest.mark.slow,
    pytest.mark.long,
    pytest.mark.timeout(900),
    pytest.mark.skipif(os.geteuid() != 0, reason="building without a container engine needs root"),
]


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Yields a function that builds a target. Its result gives the command line of a container."""
    folder = tmp_path_factory.mktemp("image")
    buildah = Buildah(folder)
    base = buildah.make_base(PIP_COMPILE=0)

    def build(target):
        options = ["--pull-never", "--build-arg", f"BASE={base}", "--target", target]
        buildah("build", *options, "--tag", target, ROOT)
        container = buildah("from", "--pull-never", target)
        template = "{{range .OCIv1.Config.Entrypoint}}{{.}} {{end}}"
        entrypoint = buildah("inspect", "--format", template, container).split()

        def command(*arguments, options=(), entrypoint=entrypoint):
            run_in = ["run", "--isolation=chroot", *options, container, "--"]
            return [*map(str, [*buildah.argv, *run_in, *entrypoint, *arguments])]

        return command

    yield build
    buildah("rm", "--all")
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def image(build):
    return build("slim")


def test_it_runs_as_an_ordinary_user_without_torch(image):
    assert run(*image("-u", entrypoint=["id"])).strip() == "10001"
    assert "cache-service" in run(*image("--help"))
    refused = subprocess.run(image("worker"), capture_output=True, text=True)
    assert refused.returncode and "prefixgate[worker]" in refused.stderr
    installed = run(*image("list", entrypoint=["pip"]))
    assert "transformers" in installed and "obstore" in installed and "torch" not in installed
    owners = run(*image("-c", "%u %a", "/state", "/store", entrypoint=["stat"]))
    assert owners.splitlines() == ["10001 700"] * 2


def test_it_checks_a_workers_options_as_the_charts_hook_asks(image, tmp_path):
    write_tenants(tmp_path / "tenants.yaml", {"a": {}})
    run("chmod", "-R", "a+rX", tmp_path)
    flags = ["--tenants=/mnt/tenants.yaml", f"--internal-token={'x' * 32}", "--device=cuda"]
    command = image("check", "worker", "--strict", *flags, options=[f"--volume={tmp_path}:/mnt:ro"])
    assert "valid" in run(*command)


def test_it_has_the_database_driver_with_a_libpq_of_its_own(image):
    script = "import alembic, psycopg, sqlalchemy; print(psycopg.pq.__impl__)"
    assert run(*image("-c", script, entrypoint=["python"])).strip() == "binary"


async def test_its_gateway_and_cache_service_serve_a_hit(
    image, group, start, redis_url, tiny_model, tmp_path
):
    cache_port, grpc_port = free_port(), free_port()
    cache = f"127.0.0.1:{cache_port}"
    system = await start(gateways=0, cache_services=0, cache_addresses=cache)
    shutil.copytree(tiny_model, tmp_path / "model")
    shutil.copy(system.tenants_file, tmp_path)
    run("chmod", "-R", "a+rX", tmp_path)

    def spawn(name, **settings):
        settings |= {"host": "127.0.0.1", "metrics_port": free_port()}
        settings |= {"internal_token": system.settings["internal_token"]}
        options = [f"--env={variable(key)}={value}" for key, value in settings.items()]
        argv = image(name, options=[*options, f"--volume={tmp_path}:/mnt:ro"])
        return asyncio.to_thread(
            wait_until_listening, group.spawn(name, argv), settings["grpc_port"]
        )

    await spawn("cache-service", grpc_port=cache_port, redis_url=redis_url)
    await spawn(
        "gateway",
        grpc_port=grpc_port,
        http_port=free_port(),
        model="/mnt/model",
        model_name=system.workers[0].settings.model_name,
        tenants="/mnt/tenants.yaml",
        secret=system.settings["secret"],
        cache_addresses=cache,
        worker_addresses=system.workers[0].address,
    )
    async with AsyncClient(f"127.0.0.1:{grpc_port}", key_of("a")) as client:

        async def has_planned_hit():
            with contextlib.suppress(Error):
                await client.generate(
                    messages=[{"role": "user", "content": "Hello" * 9}], max_tokens=1
                )
            return system.engine.stats.reused_blocks["planned"]

        await eventually(has_planned_hit, 60)


def test_the_vllm_worker_starts_without_torch_or_a_compiler(build, group, tiny_model, tmp_path):
    image = build("worker-vllm")
    installed = run(*image("list", entrypoint=["pip"]))
    assert all(name in installed for name in ("llguidance", "obstore", "cryptography"))
    assert "torch" not in installed
    assert run(*image("-c", "id -u; command -v cc gcc; true", entrypoint=["sh"])) == "10001\n"

    copier = vllm_pod.worker()["spec"]["initContainers"][0]
    (plugin := tmp_path / "plugin").mkdir()
    plugin.chmod(0o777)  # as an emptyDir is
    volume = f"--volume={plugin}:{copier['volumeMounts'][0]['mountPath']}"
    run(*image(*copier["args"], options=[volume], entrypoint=copier["command"]))
    assert (plugin / "prefixgate_worker/vllm_plugin/launcher.py").exists()

    shutil.copytree(tiny_model, tmp_path / "model")
    write_tenants(tmp_path / "tenants.yaml", {"a": {}})
    run("chmod", "-R", "a+rX", tmp_path)
    settings = {
        "host": "127.0.0.1",
        "grpc_port": free_port(),
        "metrics_port": free_port(),
        "internal_token": "x" * 32,
        "model": "/mnt/model",
        "tenants": "/mnt/tenants.yaml",
        "cache_addresses": f"127.0.0.1:{free_port()}",
    }
    options = [f"--env={variable(key)}={value}" for key, value in settings.items()]
    options.append(f"--volume={tmp_path}:/mnt:ro")
    url = f"http://127.0.0.1:{free_port()}"
    worker = group.spawn("worker", image("worker", "--vllm-url", url, options=options))

    def is_waiting():
        assert worker.is_alive, worker.exit_reason()
        return any("waiting for vLLM" in line for line in list(worker.output))

    wait_until(is_waiting)
    metrics = f"http://127.0.0.1:{settings['metrics_port']}"
    with httpx.Client(base_url=metrics, trust_env=False) as probe:
        assert probe.get("/healthz").is_success and not probe.get("/readyz").is_success
