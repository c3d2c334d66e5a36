"""`up` and `demo`, as real processes."""

import asyncio
import contextlib
import json
import os
import re
import shlex
import signal
import socket
import subprocess

import psutil
import pytest

from prefixgate import AsyncClient
from prefixgate_cli.local.demo import DemoOptions
from prefixgate_cli.local.options import LocalOptions
from prefixgate_cli.local.private_redis import find_server
from tests.support.checkpoints import CHAT_TEMPLATE, make_checkpoint
from tests.support.cli import COMMAND, run, run_process
from tests.support.load import ask
from tests.support.models import twin
from tests.support.ports import PICKS_OWN_PORTS
from tests.support.stores import PROMPT, WHOLE
from tests.support.system import eventually
from tests.support.templates import copy_with

FREE_PORTS = ["--grpc-port", "0", "--http-port", "0", "--metrics-port", "0"]

pytestmark = PICKS_OWN_PORTS


@contextlib.contextmanager
def up(tmp_path, *arguments):
    """Yields the process, and the arguments of the command that it suggests."""
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            [*COMMAND, "up", "--model-free", *FREE_PORTS, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, "TMPDIR": str(tmp_path)},
        )
    with process:
        try:
            words = shlex.split(next(line for line in process.stdout if " generate " in line))
            yield process, words[words.index("generate") :]
        finally:
            process.kill()


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.parametrize(
    "number",
    [
        signal.SIGINT,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
        pytest.param(signal.SIGKILL, marks=pytest.mark.slow),
    ],
    ids=lambda s: s.name,
)
async def test_its_suggested_command_hits_and_it_leaves_nothing_behind(
    tmp_path, real_model, number
):
    with up(tmp_path, "--model", real_model, "--workers", 2) as (process, suggested):
        usages = [run(*suggested, "--max-tokens", 2).stderr for _ in range(2)]
        assert [re.search(r"cached_tokens=(\d+)", u)[1] for u in usages] == ["0", "32"]
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) == 6  # Redis, a cache service, two workers, a gateway, the janitor
        assert list(tmp_path.glob("prefixgate-*"))

        process.send_signal(number)
        assert process.wait(30) == (-number if number == signal.SIGKILL else 0)
        await eventually(lambda: not any(map(is_running, children)))
    assert not list(tmp_path.glob("prefixgate-*"))
    log = (tmp_path / "log").read_text()
    assert "loading" in log and "rivers" not in log and suggested[-2] not in log
    records = [json.loads(line) for line in log.splitlines() if line.startswith("{")]
    assert [r["tenant"] for r in records if r["event"] == "generate"] == ["dev", "dev"]


@pytest.mark.slow
def test_it_serves_several_models_and_shows_what_is_wrong_with_a_template(tmp_path, tiny_model):
    (dated := tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}" + CHAT_TEMPLATE)
    large = twin(tiny_model, tmp_path / "my models, large")
    arguments = ["--model", tiny_model, "--model", large, "--model-name", f"{large}=large"]
    arguments += ["--workers", "large=2", "--model-alias", "best=large"]
    arguments += ["--block-size", "", "--block-size", 8, "--chat-template", f"large={dated}"]
    with up(tmp_path, *arguments) as (process, suggested):
        choices = [[], ["--model", "large"], ["--model", "best"], ["--model", tiny_model]]
        usages = [run(*suggested, "--max-tokens", 2, *choice).stderr for choice in choices]
        assert [re.search(r"cached_tokens=(\d+)", u)[1] for u in usages] == ["0", "0", "48", "32"]
        workers = [c for c in psutil.Process(process.pid).children() if "worker" in c.cmdline()]
        assert [c.environ()["PREFIXGATE_COLOCATED_DEVICES"].count(",") for c in workers] == [2] * 3
    log = (tmp_path / "log").read_text()
    assert log.count("warning: large: the chat template prints the current date") == 1


@pytest.mark.slow
def test_without_a_template_its_suggestion_hits_and_an_unused_option_is_shown(tmp_path, tiny_model):
    bare = copy_with(tiny_model, tmp_path / "bare")
    arguments = ["--model", bare, "--model-name", "bare", "--template-option", "thinkng=1"]
    with up(tmp_path, *arguments) as (_, suggested):
        usages = [run(*suggested, "--max-tokens", 2).stderr for _ in range(2)]
    assert [re.search(r"cached_tokens=(\d+)", u)[1] != "0" for u in usages] == [False, True]
    assert "warning: bare: --template-option thinkng: " in (tmp_path / "log").read_text()


@pytest.mark.slow
async def test_a_service_that_dies_is_restarted(tmp_path, tiny_model):
    with up(tmp_path, "--model", tiny_model) as (process, suggested):
        [worker] = [
            c for c in psutil.Process(process.pid).children() if c.cmdline()[-1] == "worker"
        ]
        worker.kill()
        await eventually(lambda: run(*suggested, "--max-tokens", 2).returncode == 0, 60)
    assert "worker-1 ended with status -9; restarting it" in (tmp_path / "log").read_text()


@pytest.mark.slow
async def test_a_stop_waits_for_the_store_so_that_a_restart_loads_but_a_second_signal_does_not(
    tmp_path, tiny_model, bucket, s3_proxy
):
    arguments = ["--model", tiny_model, "--state-dir", tmp_path / "state", "--kv-store", bucket.url]
    arguments += ["--kv-store-wait-seconds", 5, "--drain-seconds", 600]

    def client_of(suggested):
        return AsyncClient(*(suggested[suggested.index(f) + 1] for f in ("--address", "--api-key")))

    async def stop_in_mid_write(process, client, prompt):
        write = s3_proxy.hold("PUT", "objects/dev")
        await ask(client, prompt)
        process.send_signal(signal.SIGINT)
        await asyncio.wait_for(write.caught.wait(), 10)
        # First the gateway's, and then the worker's.
        await eventually(lambda: (tmp_path / "log").read_text().count('"event": "draining"') == 2)
        return write

    async def started(stack):
        """On a thread, since the store's proxy runs on this event loop."""
        return await asyncio.to_thread(stack.enter_context, up(tmp_path, *arguments))

    with contextlib.ExitStack() as stack:
        process, suggested = await started(stack)
        async with client_of(suggested) as client:
            await (await stop_in_mid_write(process, client, PROMPT)).release()
        assert await asyncio.to_thread(process.wait, 30) == 0

        process, suggested = await started(stack)
        async with client_of(suggested) as client:
            assert (await ask(client, PROMPT)).usage.loaded_tokens == WHOLE
            assert [*tmp_path.glob("state/journal/*/*.lock")]
            await stop_in_mid_write(process, client, PROMPT[::-1])
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait, 5) == 0


@pytest.mark.slow
def test_the_secret_is_kept_out_of_the_store_and_the_demo_takes_no_store(tmp_path):
    with pytest.raises(ValueError, match="--state-dir must not lie in --kv-store"):
        LocalOptions(kv_store=str(tmp_path), state_dir=tmp_path / "state")
    assert "kv_store" not in DemoOptions.model_fields


def test_a_store_without_a_state_folder_is_warned_of(tmp_path):
    (file := tmp_path / "file").touch()
    warning, error = run_process("up", "--kv-store", file).stderr.split("error: ")
    assert "refuses the next start" in warning and error.startswith("--kv-store: cannot use")


@pytest.mark.slow
def test_a_start_that_fails_says_why(tmp_path, tiny_model):
    def error(*arguments):
        result = run_process("up", *FREE_PORTS, "--model", tiny_model, *arguments)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        return result.stderr

    assert "cannot read the tenants file" in error("--tenants", tmp_path / "none", "--model-free")
    assert "does not exist" in error("--model", tmp_path / "none", "--model-free")
    assert "--redis-url cannot be used" in error("--redis-url", "http://x", "--model-free")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "(--http-port): Address already in use" in error(
            "--http-port", taken.getsockname()[1]
        )
    other = make_checkpoint(tmp_path / "other")
    config = json.loads((other / "config.json").read_text())
    config |= {"model_type": "unheard_of", "architectures": ["UnheardOfForCausalLM"]}
    (other / "config.json").write_text(json.dumps(config))
    assert re.search("worker-2 did not start: .*unheard", error("--model", other), re.IGNORECASE)


@pytest.mark.slow
@pytest.mark.parametrize("has_template", [pytest.param(True, marks=pytest.mark.long), False])
def test_the_demo_shows_a_hit_for_the_warm_request_only(tiny_model, tmp_path, has_template):
    bare = copy_with(tiny_model, tmp_path / "bare")
    (bare / "model.safetensors").symlink_to(tiny_model / "model.safetensors")
    result = run_process("demo", "--model", tiny_model if has_template else bare)
    rows = re.findall(
        r"(cold|warm|another tenant|timestamp first) +\w+ +[\d,]+ +([\d,]+) ", result.stdout
    )
    assert [(name, cached != "0") for name, cached in rows] == [
        ("cold", False),
        ("warm", True),
        ("another tenant", False),
        ("timestamp first", False),
    ]


def test_without_a_server_on_path_the_wheels_is_used(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "Valkey" in subprocess.check_output([find_server(), "--version"], text=True)
