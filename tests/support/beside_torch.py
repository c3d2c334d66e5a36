"""Installs all that the tests need but torch and Triton, for a Python that has its own.

    python -m tests.support.beside_torch FOLDER

That Python's environment does not change. The packages go to FOLDER, for use on PYTHONPATH.
"""

import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

_ROOT = Path(__file__).parents[2]
_LEFT_OUT = ("prefixgate", "torch", "triton")


def requirements():
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    listed = {each for group in groups for each in group}
    return sorted(each for each in listed if re.match(r"[\w.-]+", each)[0] not in _LEFT_OUT)


def install(folder):
    shutil.rmtree(folder, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-compile", "--target", folder]
    subprocess.run([*pip, "--constraint", _ROOT / "constraints.txt", *requirements()], check=True)
    # Only for its version. The clone's own code comes first on the path.
    subprocess.run([*pip, "--no-deps", _ROOT], check=True)


if __name__ == "__main__":
    install(sys.argv[1])
