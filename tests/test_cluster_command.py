"""`make test-cluster` on a machine that cannot run it."""

import os
import sys

import pytest

from tests.cluster import requirements
from tests.cluster.__main__ import main


@pytest.mark.parametrize(
    ("flags", "ci", "status"), [([], "", 1), (["--or-skip"], "", 0), (["--or-skip"], "true", 1)]
)
def test_it_says_why_and_fails_unless_it_may_skip(monkeypatch, capsys, flags, ci, status):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(sys, "argv", ["cluster", *flags])
    monkeypatch.setenv("CI", ci)
    assert main() == status
    assert "needs Linux and root" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="other systems are refused first")
def test_a_missing_program_is_named_by_its_package(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setattr(requirements, "PATH", "/nowhere")
    reasons = list(requirements.unmet())
    assert any("apt-get install" in each and " containerd " in each for each in reasons)
    assert any("micromamba" in each and " kubernetes-node " in each for each in reasons)
