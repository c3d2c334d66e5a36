"""`prefixgate up` from this tree, or from an earlier commit."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from prefixgate_cli.local.processes import free_port

THIS_TREE = Path(__file__).parents[2]
_PACKAGES = ("core", "gateway", "cache_service", "worker", "cli")


class Up(NamedTuple):
    address: str
    pid: int


@contextlib.contextmanager
def tree_at(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=THIS_TREE)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


@contextlib.contextmanager
def up(tree: Path, *flags: str, http_port: int = 0, **variables: str) -> Iterator[Up]:
    """An older tree ignores variables that it lacks."""
    port = free_port()
    command = [sys.executable, "-P", "-m", "prefixgate_cli", "up", "--log-level=error", *flags]
    command += [f"--grpc-port={port}", f"--http-port={http_port}", "--metrics-port=0"]
    path = os.pathsep.join(str(tree / package) for package in _PACKAGES)
    env = os.environ | variables | {"PYTHONPATH": path}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as process:
        try:
            if not (process.stdout and process.stdout.readline()):
                sys.exit(f"prefixgate up did not start in {tree}")
            yield Up(f"127.0.0.1:{port}", process.pid)
        finally:
            process.terminate()
