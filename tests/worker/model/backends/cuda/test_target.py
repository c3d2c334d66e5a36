"""What `make test-gpu` runs, on a pretend card, so that its own code works on a real one."""

import os
import subprocess
import sys

import pytest

from tests.support.needs import ROOT
from tests.support.ports import PICKS_OWN_PORTS

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]


@PICKS_OWN_PORTS
def test_the_benchmark_prints_its_tables(machine, capsys):
    """The services run in processes of their own, and so on the CPU."""
    from benchmarks.model.gpu import sizes
    from benchmarks.model.gpu.__main__ import main

    with pytest.raises(SystemExit):  # Its status tells of the speed, which means nothing here.
        main(sizes.TINY)
    output = capsys.readouterr().out
    tables = [each.splitlines() for each in output.split("\n\n") if each.startswith("| ")]
    assert [len(rows) - 2 for rows in tables] == [12, 5, 7]
    assert all(len({row.count("|") for row in rows}) == 1 for rows in tables)
    assert machine.replays and "`--exact` changes these times by" in output


def test_the_gpu_tests_pass_with_no_download():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--pretend-cuda"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert "skipped" not in result.stdout.splitlines()[-1]
