"""Virtual environments for tests that install something."""

import os
import subprocess
import sys

from tests.support.needs import ROOT


def environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, cwd=None, check=True, **variables):
    """Runs a command that cannot see the checkout."""
    env = environment() | variables
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, check=False)
    assert not (check and result.returncode), result.stdout + result.stderr
    return result


def create(folder):
    call(sys.executable, "-m", "venv", "--clear", "--without-pip", folder)
    return folder


def pip(folder, *arguments):
    call(sys.executable, "-m", "pip", "--python", folder / "bin/python", *arguments)


def install(folder, *requirements):
    """Compiling every module would take most of the time, and few are ever imported."""
    pip(folder, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *requirements)
