"""A reader types the quick start's commands, and those of the guide to tenants and billing."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import ROOT
from tests.support.ports import PICKS_OWN_PORTS, free_port

pytestmark = [pytest.mark.slow, PICKS_OWN_PORTS]

QUICK_START = (ROOT / "docs/quickstart.md").read_text()
# Its numbered steps, without the rules that follow them.
BILLING = (ROOT / "docs/tenants-and-billing.md").read_text().partition("\n## Plans\n")[0]

# The reader waits for the greeting of `up`, or for its end. Its output goes to the file `greeting`.
_UP = re.compile(r"^(prefixgate up .*) &$", re.MULTILINE)
_AWAITED_UP = r"""rm -f greeting
\1 > greeting &
until grep -qs 'is serving' greeting; do kill -0 $!; sleep 0.1; done"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def follow(page, tmp_path, real_model):
    """Saves the page's files and runs its commands. They must print what the page shows."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for name, text in re.findall(r"Save this as `(.*?)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        (tmp_path / name).write_text(text)
    steps = [
        "exec 2>&1; trap 'kill $! 2> /dev/null && wait $!' EXIT",
        *(block for block in blocks(page, "sh") if "make install" not in block),
        "wait $!",
    ]
    grpc_port, http_port = free_port(), free_port()
    env = {k: v for k, v in os.environ.items() if not k.startswith("PREFIXGATE_")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "no_proxy": "127.0.0.1",
        "PREFIXGATE_MODEL": str(real_model),
        "PREFIXGATE_MODEL_FREE": "true",
        "PREFIXGATE_GRPC_PORT": str(grpc_port),
        "PREFIXGATE_HTTP_PORT": str(http_port),
        "PREFIXGATE_METRICS_PORT": "0",
        "PREFIXGATE_ADDRESS": f"127.0.0.1:{grpc_port}",
        "PREFIXGATE_BASE_URL": f"http://127.0.0.1:{http_port}/v1",
    }
    script = _UP.sub(_AWAITED_UP, "\n".join(steps))
    result = subprocess.run(
        ["bash", "-e", "-c", script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    printed = result.stdout
    assert result.returncode == 0, printed
    [log] = tmp_path.glob("*.log")
    assert "Traceback" not in printed + log.read_text()

    shown, position = blocks(page, "text"), 0
    assert shown
    for output in shown:  # in order, with `...` for what varies
        pattern = re.compile(
            ".*".join(map(re.escape, output.replace("YYYY-MM", "...").split("...")))
        )
        found = pattern.search(printed, position)
        assert found, f"{output}\nis not in\n{printed}"
        position = found.end()
    return printed


def test_the_quick_start(tmp_path, real_model):
    assert re.search(r"acme f[0-9a-f]{16}", follow(QUICK_START, tmp_path, real_model))


def test_the_guide_from_three_plans_to_an_invoice(tmp_path, real_model):
    follow(BILLING, tmp_path, real_model)
    [line] = csv.DictReader((tmp_path / "invoices.csv").read_text().splitlines())
    assert (line["tenant"], line["model"], line["cost"]) == ("riverside", "small", "0.000656")
