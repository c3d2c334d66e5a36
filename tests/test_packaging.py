"""The installed product, away from the checkout."""

import os
import sys
import tomllib
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support import venvs
from tests.support.needs import ROOT
from tests.support.ports import PICKS_OWN_PORTS
from tests.support.venvs import call

pytestmark = [pytest.mark.timeout(1800), PICKS_OWN_PORTS]

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECIDE_ANSWERS = ["jinja2", "tokenizers", "torch", "transformers"]


def pins():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    return dict(line.split("==") for line in lines if not line.startswith("#"))


@pytest.mark.parametrize("name", DECIDE_ANSWERS)
def test_a_floor_is_the_version_that_ci_installs(name):
    listed = [Requirement(r) for extra in PROJECT["optional-dependencies"].values() for r in extra]
    assert {str(each.specifier) for each in listed if each.name == name} == {f">={pins()[name]}"}


@pytest.mark.skipif(not os.environ.get("CI"), reason="elsewhere, later versions are welcome")
def test_ci_runs_the_floors():
    assert {name: Version(version(name)).public for name in DECIDE_ANSWERS} == pins()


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


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_with_all_extras_runs_the_demo(tmp_path, shared_venv, wheel, source):
    git_url = ROOT.as_uri().replace("file://", "git+file://localhost")  # Older pips need a host.
    url = wheel.as_uri() if source == "wheel" else git_url
    command = shared_venv / "bin/prefixgate"
    venvs.pip(shared_venv, "uninstall", "--yes", "prefixgate")
    assert not command.exists()
    venvs.install(shared_venv, f"prefixgate[all] @ {url}")
    rows = [line.split() for line in call(command, "demo", cwd=tmp_path).stdout.splitlines()]
    hits = {row[0]: row[3] for row in rows if row[1:2] == ["acme"]}
    assert hits["cold"] == "0" and int(hits["warm"]) > 600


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
