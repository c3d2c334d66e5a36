"""The installed product, away from the checkout."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import distributions, version

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import venvs
from tests.support.needs import ROOT, missing
from tests.support.ports import PICKS_OWN_PORTS, free_port
from tests.support.venvs import call
from tests.support.vllm import releases

pytestmark = [pytest.mark.timeout(1800), PICKS_OWN_PORTS]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECIDE_ANSWERS = ["jinja2", "tokenizers", "torch", "transformers"]
# What each release's CUDA build requires. The CPU build, which CI runs, does not say.
TRITON_OF_TORCH = {"2.13.0": "3.7.1"}


def pins():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


def specifiers(name):
    listed = [Requirement(r) for extra in PROJECT["optional-dependencies"].values() for r in extra]
    return {each.specifier for each in listed if each.name == name}


@pytest.mark.parametrize("name", DECIDE_ANSWERS)
def test_a_floor_is_the_version_that_ci_installs(name):
    assert specifiers(name) == {SpecifierSet(f">={pins()[name]}")}


def test_the_tests_have_the_triton_that_a_gpu_worker_gets_with_torch():
    assert pins()["triton"] == TRITON_OF_TORCH[pins()["torch"]]


def test_every_image_installs_the_pinned_versions():
    installs = re.findall(r"pip install .*", (ROOT / "Dockerfile").read_text())
    assert installs and all("--constraint /src/constraints.txt" in each for each in installs)


def test_the_chart_and_the_manuals_images_have_the_packages_version():
    chart = yaml.safe_load((ROOT / "deploy/helm/prefixgate/Chart.yaml").read_text())
    tags = re.findall(r"\$REGISTRY/[\w-]+:(\S+)", (ROOT / "docs/kubernetes.md").read_text())
    assert {chart["version"], chart["appVersion"]} == set(tags) == {PROJECT["version"]}


@pytest.mark.skipif(not os.environ.get("CI"), reason="elsewhere, later versions are welcome")
def test_ci_runs_the_floors():
    assert {name: Version(version(name)).public for name in pins()} == pins()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    call(sys.executable, "-m", "build", "--wheel", "--outdir", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def shared_venv(tmp_path_factory, wheel):
    """Has what the wheel asks for and no more, which is quickest to get as `make install` does."""
    venv = venvs.create(tmp_path_factory.mktemp("venv"))
    venvs.install(venv, "--no-deps", "torch")
    uv = [sys.executable, "-m", "uv", "pip", "install", "--python", venv / "bin/python"]
    call(*uv, f"prefixgate[all] @ {wheel.as_uri()}", check=False)  # If it fails, pip does it all.
    return venv


@contextlib.contextmanager
def serving(command, folder, admin_key, *more):
    """Runs `up` as the guide does, and yields what its reader would export."""
    port = free_port()
    flags = ["--tenants=tenants.yaml", "--state-dir=state x", f"--grpc-port={port}", *more]
    argv = [command, "up", *flags, "--http-port=0", "--metrics-port=0", "--log-level=error"]
    with subprocess.Popen(argv, cwd=folder, env=venvs.environment(), stdout=subprocess.PIPE) as up:
        try:
            assert up.stdout.readline().startswith(b"prefixgate is serving")
            yield {"PREFIXGATE_ADDRESS": f"127.0.0.1:{port}", "PREFIXGATE_API_KEY": admin_key}
        finally:
            up.terminate()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_install_with_all_extras_runs_the_demo_and_the_guide_to_billing(
    tmp_path, shared_venv, wheel, source
):
    git_url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pips need a host.
    url = wheel.as_uri() if source == "wheel" else git_url
    command = shared_venv / "bin/prefixgate"
    venvs.pip(shared_venv, "uninstall", "--yes", "prefixgate")
    assert not command.exists()
    venvs.install(shared_venv, f"prefixgate[all] @ {url}")
    rows = [line.split() for line in call(command, "demo", cwd=tmp_path).stdout.splitlines()]
    hits = {row[0]: row[3] for row in rows if row[1:2] == ["acme"]}
    assert hits["cold"] == "0" and int(hits["warm"]) > 600

    admin_key = call(command, "admin-key", "add", "--tenants", "tenants.yaml", cwd=tmp_path).stdout
    with serving(command, tmp_path, admin_key) as variables:
        example = shared_venv / "bin/python", ROOT / "examples/billing.py"
        invoice = call(*example, cwd=tmp_path, **variables).stdout
    with serving(command, tmp_path, admin_key, "--model-free") as variables:
        rows = json.loads(call(command, "usage", "--json", cwd=tmp_path, **variables).stdout)
        assert "riverside" in call(command, "tenant", "list", cwd=tmp_path, **variables).stdout
    total = {name: sum(row[name] for row in rows) for name in rows[0] if name.endswith("tokens")}
    cached, billed = total["cached_tokens"], [int(n) for n in re.findall(r"(\d+) tokens", invoice)]
    assert billed == [total["prompt_tokens"] - cached, cached, total["completion_tokens"]]
    assert cached >= 32


@pytest.mark.slow
def test_without_extras_the_client_works_on_its_floors_and_a_service_says_what_to_install(
    tmp_path, wheel
):
    venv = venvs.create(tmp_path / "venv")
    venvs.install(venv, wheel)
    if sys.version_info < (3, 13):  # Not all of them have later wheels.
        venvs.install(venv, *(each.replace(">=", "==") for each in PROJECT["dependencies"]))
    program = "import importlib.util, prefixgate; assert not importlib.util.find_spec('torch')"
    call("venv/bin/python", "-c", f"{program}; prefixgate.Client().close()", cwd=tmp_path)
    assert call("venv/bin/prefixgate", "tenant", "add", "a", "--tenants", "t", cwd=tmp_path).stdout
    for command, extra in [("demo", "all"), ("worker", "worker"), ("gateway", "gateway")]:
        result = call("venv/bin/prefixgate", command, cwd=tmp_path, check=False)
        assert result.returncode == 1 and f"pip install '.[{extra}]'" in result.stderr


@pytest.mark.slow
def test_the_plugins_extra_changes_no_package_of_vllms_and_gives_the_launcher(tmp_path, wheel):
    if not releases.INSTALLED.exists():
        missing("vLLM is not installed: run make install-vllm")
    home, report = releases.HOME / "env", tmp_path / "report.json"
    wanted = f"prefixgate[vllm-plugin] @ {wheel.as_uri()}"
    venvs.pip(home, "install", "--dry-run", "--report", report, wanted)
    planned = json.loads(report.read_text())["install"]
    added = {canonicalize_name(each["metadata"]["name"]) for each in planned}
    found = distributions(path=[*map(str, home.glob("lib/python*/site-packages"))])
    present = {canonicalize_name(each.name) for each in found}
    assert "torch" in present and not added & present
    assert added == {"prefixgate", "ruamel-yaml"}

    venvs.pip(home, "install", "--no-deps", "--no-compile", "--target", tmp_path / "site", wheel)
    path = os.pathsep.join(map(str, [tmp_path / "site", releases.HOME / releases.NEWEST, ROOT]))
    variables = releases.environment() | {"PYTHONPATH": path}
    usage = call(tmp_path / "site/bin/prefixgate-vllm", "serve", "--help=port", **variables).stdout
    assert "--port" in usage
