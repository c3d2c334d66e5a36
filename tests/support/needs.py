"""Programs and data that some tests need."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def program(name):
    """Returns its path. If it is missing the test skips, but under CI it fails."""
    search = os.pathsep.join([os.environ["PATH"], str(ROOT / ".tools/conda/bin")])
    path = shutil.which(name, path=search)
    if path is None:
        missing(f"{name} is not installed")
    return path


def missing(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def data_file(name):
    """Returns a public data set's file from the folder PREFIXGATE_TEST_DATA, or skips."""
    folder = os.environ.get("PREFIXGATE_TEST_DATA")
    if not folder or not (Path(folder) / name).is_file():
        pytest.skip(f"PREFIXGATE_TEST_DATA does not hold {name}")
    return Path(folder) / name
